"""Several policies that select the same servers."""

import copy
from unittest.mock import Mock
from uuid import uuid4

import pytest

from moetune_operator._jobs.observe.serving_pods import ServingPod
from moetune_operator._policies import reconcile
from moetune_operator._policies.assessment import Assessment
from moetune_operator._policies.jobs import OwnedJob
from moetune_operator._policies.survey import SurveyResult
from moetune_operator._resource.job import TuningJob
from moetune_operator._resource.spec import Spec
from moetune_operator._runtime.settings import Settings
from moetune_operator._tasks.requests import RequestRegistry
from tests.tenant import serving_pod
from tests.world import NVIDIA

CANARY = {"podSelector": {"matchLabels": {"app": "b"}}, "template": {"apply": {"kernels": True}}}


def pod(app, model="acme/moe", **container):
    body = serving_pod(job=None, args=[model], resources={"limits": {NVIDIA: 1}}, **container)
    body["metadata"] |= {"name": app, "creationTimestamp": "2026", "labels": {"app": app}}
    return ServingPod.of(body)


class Cluster:
    def __init__(self, *pods):
        self.pods, self.jobs, self.statuses = pods, {}, {}
        self._reconciler = reconcile.PolicyReconciler(
            self, RequestRegistry(Mock(), Mock()), Settings(), Mock()
        )

    def get(self, kind, namespace, name):
        return copy.deepcopy(self.jobs.get(name))

    def create(self, body):
        self.replace(body | {"metadata": body["metadata"] | {"uid": str(uuid4()), "generation": 1}})

    def replace(self, body):
        self.jobs[body["metadata"]["name"]] = body

    def delete(self, kind, namespace, name, uid):
        del self.jobs[name]

    def write_status(self, body, status):
        self.statuses[body["metadata"]["name"]] = status
        return body

    def apply(self, **policies):
        """Return the jobs by their policies, which are given the oldest first."""
        bodies = [
            {"metadata": {"name": n, "uid": n, "generation": 1}, "spec": {"mode": "Serve"} | spec}
            for n, spec in policies.items()
        ]
        owned = {("ml", name): OwnedJob.of(job) for name, job in self.jobs.items()}
        pods = {"ml": [(each, None) for each in self.pods]}
        self._reconciler.reconcile(bodies, reconcile.Cluster(pods, [], {}, owned))
        return {TuningJob.of(job).policy: job for job in self.jobs.values()}


@pytest.fixture(autouse=True)
def _all_tunable(monkeypatch):
    monkeypatch.setattr(reconcile, "survey", lambda *args: SurveyResult(Assessment(True)))


def test_of_equals_the_oldest_holds_a_server_and_the_other_says_so():
    cluster = Cluster(pod("b"))
    assert list(cluster.apply(fleet={}, canary=CANARY)) == ["fleet"]
    status = cluster.statuses["canary"]
    assert status["message"] == "Servers: 1 found, 0 tunable, 1 held by another policy."
    assert status["servers"][0]["policy"] == "fleet"
    assert "set a priority above 0" in status["servers"][0]["reason"]


def test_a_server_keeps_its_job_as_it_moves_between_policies():
    cluster = Cluster(pod("b"))
    uid = cluster.apply(fleet={})["fleet"]["metadata"]["uid"]
    job = cluster.apply(fleet={}, canary=CANARY | {"priority": 1})["canary"]
    assert (job["metadata"]["uid"], job["spec"]["apply"]) == (uid, {"kernels": True})
    owners = [(each["name"], "controller" in each) for each in job["metadata"]["ownerReferences"]]
    assert owners == [("canary", True), ("fleet", False)]
    job = cluster.apply(fleet={})["fleet"]
    assert (job["metadata"]["uid"], job["spec"]["apply"]) == (uid, {})


def test_a_canary_takes_only_its_own_pods_of_a_server():
    cluster = Cluster(pod("a"), pod("b"))
    uid = cluster.apply(fleet={})["fleet"]["metadata"]["uid"]
    for _ in range(2):
        jobs = cluster.apply(fleet={}, canary=CANARY | {"priority": 1})
    ranks = {policy: job["spec"].get("rank") for policy, job in jobs.items()}
    assert (ranks, jobs["fleet"]["metadata"]["uid"]) == ({"canary": None, "fleet": 1}, uid)
    rows = {(*r["workloads"], r.get("policy")) for r in cluster.statuses["fleet"]["servers"]}
    assert rows == {("Pod/a", None), ("Pod/b", "canary")}
    (job,) = cluster.apply(fleet={}).values()
    assert (job["metadata"]["uid"], "rank" in job["spec"]) == (uid, False)


def test_each_next_image_goes_to_the_servers_that_run_its_repository():
    pods = pod("a", image="vllm/vllm-openai:v1"), pod("b", "acme/other", image="acme/vllm:1")
    images = ["docker.io/vllm/vllm-openai:v2", "lmsysorg/sglang:v2"]
    cluster = Cluster(*pods)
    cluster.apply(fleet={"template": {"engine": {"nextImages": images}}})
    specs = [Spec.model_validate(job["spec"]) for job in cluster.jobs.values()]
    assert sorted(spec.engine.next_images for spec in specs) == [(), (images[0],)]
    cluster.apply(fleet={})
    assert not any("engine" in job["spec"] for job in cluster.jobs.values())


def test_a_row_counts_the_workloads_that_it_does_not_name():
    cluster = Cluster(*(pod(f"a{n}") for n in range(11)))
    cluster.apply(fleet={})
    (row,) = cluster.statuses["fleet"]["servers"]
    assert (len(row["workloads"]), row["moreWorkloads"]) == (8, 3)
