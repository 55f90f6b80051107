"""Restarts that cannot hurt, with Kubernetes' own controllers."""

import re
from contextlib import contextmanager

import pytest

from hack.kubelet import MANUAL, STARTS
from hack.processes import wait_for
from tests.cluster.player import ON_CHANGE
from tests.samples import FAST, IMAGE
from tests.tenant import condition, serving_pod, workload

NEW = IMAGE.replace("35", "36")
FILES = "moetune.dev/files"
EVICT = ON_CHANGE | {"method": "Evict"}
WITH_DOWNTIME = ON_CHANGE | {"allowDowntime": True}
GPU = {"resources": {"limits": {"nvidia.com/gpu": 1, "memory": "1Gi"}}}


def server(name="server", replicas=1, starts="slowly", kind="Deployment", job="qwen3", **spec):
    pod = {"nodeSelector": {MANUAL: "true"}, "tolerations": [{"operator": "Exists"}]}
    body = workload(kind, name=name, job=job, **pod)
    body["spec"]["template"]["metadata"]["annotations"] = {STARTS: starts}
    body["spec"] |= {"replicas": replicas} | spec
    return body


def recreated(name, **how):
    return server(name, strategy={"type": "Recreate"}, **how)


def pods_of(cluster, user):
    """Each live pod's app, whether it is ready, and its files."""
    return [
        (
            meta["labels"]["app"],
            pod["status"].get("containerStatuses", [{}])[0].get("ready", False),
            meta.get("annotations", {}).get(FILES),
        )
        for pod in cluster.plane.api.select("Pod", user.namespace, "app")
        if "deletionTimestamp" not in (meta := pod["metadata"])
    ]


def wait_for_pods(cluster, user, count, with_files, seconds=90):
    def are_there():
        pods = pods_of(cluster, user)
        is_whole = len(pods) == count and all(ready for _, ready, _ in pods)
        return is_whole and sum(bool(files) for *_, files in pods) == with_files

    try:
        wait_for("the pods", are_there, seconds)
    except TimeoutError:
        raise AssertionError((pods_of(cluster, user), user.status().get("rollout"))) from None


def at_rest(user, name="qwen3"):
    return user.wait(lambda status: not status.get("rollout", {}).get("restarting"), name)


def wait_for_reason(user, text):
    """Another reason may come first, as while the webhook has not yet seen the status."""
    user.wait(lambda s: any(text in w["reason"] for w in s.get("rollout", {}).get("waiting", ())))


@contextmanager
def counting_ready(cluster, *users):
    """Yield a list that afterwards has the number of ready pods after each change to any pod."""
    api, counts, spaces = cluster.plane.api, [], {user.namespace for user in users}
    (first,) = api.pages("Pod", "", "app")
    yield counts
    last = max(int(pod["metadata"]["resourceVersion"]) for pod in api.select("Pod", "", "app"))
    ready = {pod["metadata"]["uid"]: is_ready(pod, spaces) for pod in first["items"]}
    for event in api.watch("Pod", "", "app", first["metadata"]["resourceVersion"]):
        meta = event["object"]["metadata"]
        ready[meta["uid"]] = event["type"] != "DELETED" and is_ready(event["object"], spaces)
        counts.append(sum(ready.values()))
        if int(meta["resourceVersion"]) >= last:
            return


def is_ready(pod, namespaces):
    is_live = (
        pod["metadata"]["namespace"] in namespaces and "deletionTimestamp" not in pod["metadata"]
    )
    return is_live and pod["status"].get("containerStatuses", [{}])[0].get("ready", False)


def with_gpu(body, **container):
    body["spec"]["template"]["spec"]["containers"][0] |= GPU | container
    return body


def revisions(user):
    return len(user.items("replicasets"))


def test_servers_restart_a_few_at_a_time_though_the_controller_is_killed(cluster, user):
    for number in range(6):
        user.apply(recreated(f"server-{number}"))
    wait_for_pods(cluster, user, 6, 0)
    with counting_ready(cluster, user) as counts:
        user.tuned(rollout=WITH_DOWNTIME | {"maxConcurrent": 2})
        wait_for("a restart", lambda: any(files for *_, files in pods_of(cluster, user)))
        cluster.start("controller")
        wait_for_pods(cluster, user, 6, 6)
    assert (min(counts) >= 4, revisions(user)) == (True, 12)
    assert "waiting" not in at_rest(user)["message"]


def test_the_cluster_has_a_cap_of_its_own(cluster, new_user):
    users = [new_user(), new_user()]
    for user in users:
        for number in range(3):
            user.apply(recreated(f"server-{number}"))
        user.tuned()
        wait_for_pods(cluster, user, 3, 0)
    with counting_ready(cluster, *users) as counts:
        for user in users:
            user.edit(rollout=WITH_DOWNTIME | {"maxConcurrent": 3})
        wait_for("a restart", lambda: any(revisions(user) > 3 for user in users))
        cluster.start("controller")
        for user in users:
            wait_for_pods(cluster, user, 3, 3)
    assert min(counts) >= 3


@pytest.mark.parametrize(
    ("first", "method"),
    [
        (recreated("a", starts="without files"), "Template"),
        (server("a", 2, "without files", "StatefulSet"), "Template"),
        (server("a", 2, "without files"), "Evict"),
    ],
    ids=["recreate", "statefulset", "evict"],
)
def test_a_server_that_does_not_come_back_stops_all_and_is_brought_back(
    cluster, user, first, method
):
    user.apply(first)
    user.apply(server("b", 2, kind=first["kind"]))
    count = first["spec"]["replicas"] + 2
    wait_for_pods(cluster, user, count, 0)
    others = {pod["metadata"]["uid"] for pod in user.items("pods", "-l", "app=b")}
    user.tuned(rollout=WITH_DOWNTIME | {"method": method, "deadline": "2s"})
    status = user.wait_because("RestartFailed")
    assert f"{first['kind']}/a did not come back: its new pod" in status["message"]
    if first["kind"] == "StatefulSet":
        cluster.start("controller")
    wait_for_pods(cluster, user, count, 0)
    status = at_rest(user)
    assert (condition(status, "Stalled")["status"], status["mounts"][0]["files"]) == ("True", [])
    assert {pod["metadata"]["uid"] for pod in user.items("pods", "-l", "app=b")} == others
    template = user.get(first["kind"], "a")["spec"]["template"]
    assert (
        template["metadata"]["annotations"] == first["spec"]["template"]["metadata"]["annotations"]
    )
    if method == "Evict":  # It outlives the job and the controller, but not the user's word.
        user.kubectl("delete", "mtj", "qwen3")
        cluster.start("controller")
        user.apply_manual("gpu")
        message = user.wait_because("RestartFailed")["message"]
        user.kubectl("delete", "configmap", *re.findall(r"moetune-withdrawn-\w+", message))
        assert user.wait_until("Ready")["mounts"][0]["files"]


@pytest.mark.parametrize("kind", ["Deployment", "StatefulSet"])
def test_a_crash_after_readiness_fails_the_restart_before_it_spreads(cluster, user, kind):
    user.apply(server(replicas=3, starts="crashes with files", kind=kind))
    wait_for_pods(cluster, user, 3, 0)
    with counting_ready(cluster, user) as counts:
        user.tuned()
        user.edit(rollout={"policy": "OnChange", "soak": "4s"})
        assert "crashed" in user.wait_because("RestartFailed")["message"]
        wait_for_pods(cluster, user, 3, 0)
    at_rest(user)
    spec = user.get(kind, "server")["spec"]
    assert (min(counts) >= 2, "minReadySeconds" in spec) == (True, False)
    assert spec.get("progressDeadlineSeconds", 600) == 600


def test_on_a_full_node_no_gpu_is_freed_while_another_tenant_waits(cluster, new_user, add_node):
    user, other = new_user(), new_user()
    add_node("full", {}, gpus=2)
    ours, theirs = with_gpu(server(replicas=2)), with_gpu(server(job=None))
    for body in (ours, theirs):
        body["spec"]["template"]["spec"]["nodeSelector"] = {MANUAL: "full"}
    user.apply(ours)
    wait_for_pods(cluster, user, 2, 0)
    other.apply(theirs)
    wait_for("the other pod", lambda: pods_of(cluster, other))
    user.tuned(rollout=EVICT)
    wait_for_reason(user, "a pending pod could take")
    assert pods_of(cluster, other) == [("server", False, None)]
    other.kubectl("delete", "deployment", "server")
    wait_for_pods(cluster, user, 2, 2)


def test_a_rollout_is_paused_when_another_tenant_comes_to_wait(cluster, new_user, add_node):
    user, other = new_user(), new_user()
    add_node("filled", {}, gpus=2)
    ours, theirs = with_gpu(server(replicas=2, kind="StatefulSet")), with_gpu(server(job=None))
    for body in (ours, theirs):
        body["spec"]["template"]["spec"]["nodeSelector"] = {MANUAL: "filled"}
    user.apply(ours)
    wait_for_pods(cluster, user, 2, 0)
    long_ready = {"type": "Ready", "status": "True", "lastTransitionTime": "2020-01-01T00:00:00Z"}
    for pod in user.items("pods"):  # A StatefulSet would let these soak first.
        cluster.kubelet.set_status(pod, {"conditions": [long_ready]})
    user.tuned(rollout={"policy": "OnChange", "soak": "1h"})
    wait_for_pods(cluster, user, 2, 1)
    other.apply(theirs)
    wait_for_reason(user, "a pending pod could take")
    user.patch("statefulset", "server", spec={"minReadySeconds": 0})  # As if it had soaked.

    def has_looked():
        body = user.get("statefulset", "server")
        return body["status"]["observedGeneration"] == body["metadata"]["generation"]

    wait_for("its controller", has_looked)
    assert sorted(bool(files) for _, ready, files in pods_of(cluster, user) if ready) == [
        False,
        True,
    ]
    other.kubectl("delete", "deployment", "server")
    wait_for_pods(cluster, user, 2, 2)


def test_a_workload_gets_its_own_pace_back_when_its_job_is_deleted(cluster, user):
    def pace():
        spec = user.get("deployment", "server")["spec"]
        return spec.get("minReadySeconds", 0), spec["progressDeadlineSeconds"]

    user.apply(server(replicas=2))
    wait_for_pods(cluster, user, 2, 0)
    user.tuned(rollout={"policy": "OnChange", "soak": "1h"})
    wait_for("the restart", lambda: pace() == (3600, 4200))
    user.kubectl("delete", "mtj", "--all")
    wait_for("its own pace", lambda: pace() == (0, 600))


def test_the_ranks_of_a_stateful_set_are_one_replica(cluster, user):
    user.apply(with_gpu(server(replicas=2, kind="StatefulSet"), args=["--nnodes=2"]))
    wait_for_pods(cluster, user, 2, 0)
    user.tuned(rollout=EVICT)
    wait_for_reason(user, "only one replica")
    user.edit(rollout={"allowDowntime": True})
    wait_for_pods(cluster, user, 2, 2)


def test_the_off_switch_rescues_a_stateful_set_whose_pod_is_not_ready(cluster, user):
    user.tuned(rollout=ON_CHANGE)
    wait_for("the webhook", lambda: FILES in str(user.admit(serving_pod())[0]["metadata"]))
    user.apply(server(replicas=2, starts="without files", kind="StatefulSet"))
    wait_for("its first pod", lambda: any(files for *_, files in pods_of(cluster, user)))
    user.edit(apply={"files": False})
    wait_for_pods(cluster, user, 2, 0)


def test_an_undo_is_never_fought(cluster, user):
    user.apply(server(replicas=2, starts="without files"))
    wait_for_pods(cluster, user, 2, 0)
    user.tuned(rollout=WITH_DOWNTIME)
    wait_for("the restart", lambda: revisions(user) == 2)
    user.kubectl("rollout", "undo", "deployment/server")
    wait_for_pods(cluster, user, 2, 0)
    generation = user.get("deployment", "server")["metadata"]["generation"]
    cluster.start("controller")
    wait_for_reason(user, "It was restarted for these files, which is done only once.")
    assert user.get("deployment", "server")["metadata"]["generation"] == generation


def test_evicting_honours_a_budget_and_leaves_an_undo_its_old_image(cluster, user):
    user.apply(server(replicas=2))
    budget = {"minAvailable": 2, "selector": {"matchLabels": {"app": "server"}}}
    head = {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget"}
    user.apply(head | {"metadata": {"name": "all"}, "spec": budget})
    wait_for_pods(cluster, user, 2, 0)
    user.tuned(engine={}, workloadRef={"name": "server"}, rollout=EVICT)
    wait_for_reason(user, "disruption budget")
    wait_for_pods(cluster, user, 2, 0)

    user.kubectl("delete", "pdb", "all")
    user.kubectl("set", "image", "deployment/server", f"vllm={NEW}")
    user.kubectl("rollout", "status", "deployment/server")
    user.wait(lambda status: status["image"] == NEW)
    with counting_ready(cluster, user) as counts:
        user.succeed(winner=FAST._replace(stages=5))
        wait_for("an eviction", lambda: any(files for *_, files in pods_of(cluster, user)))
        cluster.start("controller")
        wait_for_pods(cluster, user, 2, 2)
    assert (min(counts), revisions(user)) == (1, 2)
    user.kubectl("rollout", "undo", "deployment/server")
    assert (
        user.get("deployment", "server")["spec"]["template"]["spec"]["containers"][0]["image"]
        == IMAGE
    )


def test_any_owner_is_evicted_but_never_an_only_replica(cluster, user):
    user.apply(server("alone"))
    user.apply(server("many", 2, kind="ReplicaSet"))
    wait_for_pods(cluster, user, 3, 0)
    user.tuned(rollout=EVICT)
    wait_for_pods(cluster, user, 3, 2)
    assert at_rest(user)["rollout"]["waiting"] == [
        {
            "workload": "Deployment/alone",
            "reason": "It has only one replica, and would be down meanwhile. "
            "Set rollout.allowDowntime to accept that.",
        }
    ]


def test_nothing_restarts_while_a_new_pod_would_get_no_files(cluster, user):
    user.apply(with_gpu(recreated("server")))
    wait_for_pods(cluster, user, 1, 0)
    user.tuned()
    # The server fills this quota, which must not keep it from being replaced.
    user.kubectl("create", "quota", "full", "--hard=requests.nvidia.com/gpu=1,limits.memory=1Gi")
    cluster.stop("webhook")
    try:
        user.edit(rollout=WITH_DOWNTIME)
        wait_for_reason(user, "as when the webhook is down")
        assert revisions(user) == 1
    finally:
        cluster.start("webhook")
    wait_for_pods(cluster, user, 1, 1)


def test_a_server_whose_images_files_did_not_fit_is_not_restarted(cluster, user):
    new = recreated("new")
    new["spec"]["template"]["spec"]["containers"][0]["image"] = NEW
    user.apply(recreated("old"))
    user.apply(new)
    wait_for_pods(cluster, user, 2, 0)
    user.apply_manual("a", "b", parallelism=[{"tensor": n} for n in (1, 2, 4)])
    for image in (IMAGE, NEW):
        user.edit(engine={"image": image})
        user.succeed_with_large_files("a")
        user.succeed_with_large_files("b")
        status = user.wait_until("Ready")
    assert [mount["images"] for mount in status["mounts"]] == [[NEW]]
    user.edit(rollout=WITH_DOWNTIME | {"maxConcurrent": 2})
    wait_for_pods(cluster, user, 2, 1)
    at_rest(user)
    assert user.get("deployment", "old")["metadata"]["generation"] == 1


def test_the_next_images_pods_start_tuned_and_the_off_switch_takes_them_back(cluster, user):
    user.tuned(engine={"image": IMAGE}, rollout=WITH_DOWNTIME)
    user.apply(server())
    wait_for_pods(cluster, user, 1, 1)
    user.edit(engine={"image": None, "nextImages": [NEW]}, workloadRef={"name": "server"})
    assert user.pod_of(image=NEW)["spec"]["containers"][0]["image"] == NEW
    assert condition(user.status(), "Ready")["status"] == "True"
    ahead = user.succeed(image=NEW, winner=FAST._replace(stages=5))
    user.wait(lambda status: len(status["mounts"]) == 2)
    wait_for("the webhook", lambda: FILES in str(user.admit(serving_pod(NEW))[0]["metadata"]))

    user.kubectl("set", "image", "deployment/server", f"vllm={NEW}")
    user.kubectl("rollout", "status", "deployment/server")
    status = user.wait(lambda status: status["image"] == NEW and status["devicesDone"] == "1/1")
    assert (status["devices"][0]["run"], revisions(user)) == (ahead.run, 2)
    wait_for_pods(cluster, user, 1, 1)

    user.edit(apply={"files": False})
    wait_for_pods(cluster, user, 1, 0)
    assert (condition(at_rest(user), "Effective")["reason"], revisions(user)) == ("NotApplied", 3)
