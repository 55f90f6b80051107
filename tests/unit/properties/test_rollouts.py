"""Whatever users, tenants and faults do in whatever order, moetune takes no server down."""

import json
from datetime import timedelta
from itertools import count

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from moetune_operator._injection.inject import annotated_files
from moetune_operator._jobs.publish.sweep import sweep
from moetune_operator._resource.names import KIND
from moetune_operator._resource.status import timestamp
from tests.fuzzing import seeded
from tests.samples import FAST, H100_FILE
from tests.simulation.servers import EVERYTHING, given, kind_of, proven, serving
from tests.simulation.workloads import is_ready

JOBS = st.sampled_from(["job", "job", "second"])
METHODS = st.sampled_from(["Template", "Evict"])
OUTCOMES = st.sampled_from(["good", "crashes", "hangs", "cannot pull", "wrong outputs", "fails"])
WORKLOADS = st.sampled_from(
    [
        {},
        {"strategy": {"type": "Recreate"}},
        {"kind": "StatefulSet"},
        {"kind": "StatefulSet", "podManagementPolicy": "Parallel"},
    ]
)
MINUTES = st.sampled_from([0, 1, 3, 7])


def parts_of(pod):
    return set(map("=".join, annotated_files(pod).items()))


class Rollouts(RuleBasedStateMachine):
    @initialize(
        workload=WORKLOADS,
        replicas=st.integers(1, 3),
        spare=st.integers(0, 2),
        method=METHODS,
        outcome=st.just("good") | OUTCOMES,
        downtime=st.sampled_from([False, False, False, True]),
    )
    def start(self, workload, replicas, spare, method, outcome, downtime):
        image = {"image": "vllm/vllm-openai:latest"}
        self.cluster = cluster = serving(image, replicas + spare, replicas=replicas, **workload)
        self.rollout = {"policy": "OnChange", "method": method, "soak": "2m", "deadline": "3m"}
        self.rollout["allowDowntime"] = downtime
        self.outcome, self.numbers, self.unused, self.moved = outcome, count(2), set(), ""
        self.tuned = {}  # by a file's text: how its tuning went, and the image's digest
        self.started_with = {}  # by a pod's UID
        self.withdrawn, self.off, self.left, self.is_retuned = set(), set(), set(), False
        cluster.tune, cluster.fault, cluster.check_admitted = self.tune, self.fault, self.admitted
        self.winner, self.tuned_at = FAST, cluster.now
        self.make_job("job", 1)

    def tune(self, work):
        """Until the next retune, each job finds the same files."""
        if self.cluster.now < self.tuned_at:
            return None
        if self.outcome == "fails":
            return "It failed."
        done = proven(self.winner, output_error=2 if self.outcome == "wrong outputs" else 0.1)
        self.tuned[done.files()[H100_FILE]] = self.outcome, self.cluster.digest
        return done

    def origin(self, pod):
        return self.tuned.get(self.cluster.files_in(pod).get(H100_FILE), ("good", None))

    def fault(self, pod):
        outcome = self.origin(pod)[0]
        is_spared = outcome == "good" or (outcome == "cannot pull" and "plugin" not in given(pod))
        return None if is_spared else outcome

    def admitted(self, pod):
        outcome, digest = self.origin(pod)
        assert outcome != "wrong outputs"
        assert digest not in self.left
        # The flag and the plugin's table are the same in each run, and a retune tries them again.
        again = {"flag", "plugin"} if self.is_retuned else set()
        assert set(map(kind_of, parts_of(pod) & self.withdrawn)) <= again
        sources = [
            each.get("configMap", {}).get("name", "") for each in pod["spec"].get("volumes", ())
        ]
        assert not {name.partition("-")[0] for name in sources} & self.off
        self.started_with[pod["metadata"]["uid"]] = self.cluster.files_in(pod)

    def jobs(self):
        return {job["metadata"]["name"]: job for job in self.cluster.api.all(KIND)}

    def edit(self, job, minutes, **spec):
        self.off.discard(job)
        self.cluster.edit(job if job in self.jobs() else min(self.jobs()), **spec)
        self.wait(minutes)

    def new_files(self, outcome):
        self.tuned_at = self.cluster.now + timedelta(minutes=3)
        self.outcome, self.winner = outcome, FAST._replace(group_m=next(self.numbers) + 100)

    @rule(minutes=MINUTES)
    def wait(self, minutes):
        for _ in range(minutes):
            self.take_note()
            self.cluster.wait()

    @rule(job=JOBS, minutes=MINUTES)
    def make_job(self, job, minutes):
        self.off.discard(job)
        self.cluster.delete(KIND, job)
        self.cluster.add_job(job, **EVERYTHING, rollout=self.rollout)
        self.wait(minutes)

    @precondition(lambda self: len(self.jobs()) > 1)
    @rule(job=JOBS)
    def delete_job(self, job):
        self.cluster.delete(KIND, job)

    @rule(job=JOBS, minutes=MINUTES, field=st.sampled_from(["files", "backend", "kernels"]))
    def switch(self, job, minutes, field):
        if job in self.jobs():
            self.edit(
                job, minutes, apply={field: not self.jobs()[job]["spec"]["apply"].get(field, True)}
            )

    @rule(job=JOBS, minutes=MINUTES, policy=st.sampled_from(["Never", "OnChange"]), method=METHODS)
    def edit_rollout(self, job, minutes, policy, method):
        self.edit(job, minutes, rollout={"policy": policy, "method": method})

    @rule(job=JOBS, minutes=MINUTES, outcome=OUTCOMES)
    def retune(self, job, minutes, outcome):
        self.new_files(outcome)
        self.is_retuned = True
        self.edit(job, minutes, retune=str(next(self.numbers)))

    @rule(replicas=st.integers(0, 4), minutes=MINUTES)
    def scale(self, replicas, minutes):
        self.cluster.scale(replicas)
        self.wait(minutes)

    @rule(index=st.integers(0, 3), is_lost=st.booleans(), minutes=MINUTES)
    def crash(self, index, is_lost, minutes):
        for pod in list(filter(is_ready, self.cluster.pods()))[index : index + 1]:
            if is_lost:
                self.cluster.api.delete("Pod", "", pod["metadata"]["name"])
            else:
                self.cluster.crash(pod)
        self.cluster.settle()
        self.wait(minutes)

    @rule(minutes=MINUTES)
    def another_tenant_comes_or_goes(self, minutes):
        is_there = self.cluster.api.get("Pod", "", "rival")
        self.cluster.delete("Pod", "rival") if is_there else self.cluster.add_rival()
        self.wait(minutes)

    @rule(outcome=OUTCOMES, minutes=MINUTES)
    def move_tag(self, outcome, minutes):
        self.wait(1)
        self.new_files(outcome)
        self.cluster.digest = f"sha256:{next(self.numbers)}"
        self.moved = timestamp(self.cluster.now)
        self.wait(1)
        self.crash(0, is_lost=True, minutes=minutes)  # Its successor pulls the new image.

    @rule(writes=st.integers(1, 6))
    def kill_the_controller_soon(self, writes):
        self.cluster.writes_to_live = writes

    @invariant()
    def take_note(self):
        """The operator is at rest, so what it knows now must hold for each later pod."""
        cluster = self.cluster
        self.unused = sweep(cluster.api, [""], self.unused)
        self.off = {
            n for n, job in self.jobs().items() if job["spec"]["apply"].get("files") is False
        }
        for name in cluster.names("withdrawn"):
            (text,) = cluster.api.get("ConfigMap", "", name)["data"].values()
            self.withdrawn |= set(json.loads(text)["parts"])
        later = (p for p in cluster.pods() if p["metadata"]["creationTimestamp"] > self.moved)
        states = (s for pod in later for s in pod.get("status", {}).get("containerStatuses", ()))
        if any(each["imageID"] == f"image@{cluster.digest}" for each in states):
            self.left = {digest for _, digest in self.tuned.values()} - {cluster.digest}
        cluster.new_pod()

    @invariant()
    def no_server_is_taken_down(self):
        assert self.rollout["allowDowntime"] or not self.cluster.outages

    @invariant()
    def a_pod_keeps_its_set_up(self):
        for pod in self.cluster.pods():
            assert self.cluster.files_in(pod) == self.started_with.get(pod["metadata"]["uid"], {})

    @invariant()
    def a_job_claims_only_a_gain_that_pods_get(self):
        has = given(self.cluster.new_pod())
        for status in map(self.cluster.status, self.jobs()):
            assert has or status.condition("Effective").status != "True"


TestRollouts = Rollouts.TestCase
TestRollouts.settings = settings(
    seeded, max_examples=seeded.max_examples // 4, stateful_step_count=20
)
