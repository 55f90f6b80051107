"""A restart begins only if the server can come back, and ends only when it has."""

from dataclasses import replace
from datetime import timedelta
from itertools import pairwise
from unittest.mock import patch

import pytest

from moetune_operator._injection.inject import annotated_files
from moetune_operator._jobs.observe.serving_pods import ServingPod
from moetune_operator._jobs.rollout import orphans
from moetune_operator._kube import progress
from moetune_operator._resource.names import KIND
from tests.simulation.cluster import Cluster

METHODS = pytest.mark.parametrize("method", ["Template", "Evict"])
KINDS = pytest.mark.parametrize("kind", ["Deployment", "StatefulSet"])
RECREATE = {"strategy": {"type": "Recreate"}}
RANK = {"args": ["acme/moe", "--nnodes=2"]}


def on_change(method="Template", **more):
    return {"policy": "OnChange", "method": method, "deadline": "10m"} | more


def with_files(fault):
    return lambda pod: fault if annotated_files(pod) else None


def reasons(cluster):
    return " ".join(each.reason for each in cluster.rollout().waiting)


@METHODS
@KINDS
def test_each_new_pod_soaks_before_the_next_is_replaced(method, kind):
    cluster = Cluster()
    cluster.deploy(replicas=3, kind=kind, minReadySeconds=7)
    cluster.add_job(rollout=on_change(method))
    cluster.wait(17)
    assert cluster.rollout().restarting
    cluster.wait(3)
    gaps = [(later - sooner).seconds for (sooner, _), (later, _) in pairwise(cluster.replaced)]
    assert (gaps, cluster.counts(), cluster.outages) == ([360, 360], (3, 3), [])
    assert (cluster.rollout().restarting, cluster.workload()["spec"]["minReadySeconds"]) == ((), 7)


@METHODS
@KINDS
@pytest.mark.parametrize(("fault", "why"), [("crashes", "crashed"), ("hangs", "within 10m")])
def test_a_new_pod_that_fails_costs_one_replica_until_it_is_replaced(method, kind, fault, why):
    cluster = Cluster()
    cluster.fault = with_files(fault)
    cluster.deploy(replicas=3, kind=kind)
    cluster.deploy("b")
    before = cluster.workload()["spec"]
    cluster.add_job(rollout=on_change(method))
    for _ in range(15):
        cluster.wait()
        assert cluster.counts()[0] >= 2
    assert (cluster.reason(), why in cluster.status().message) == ("RestartFailed", True)
    assert (cluster.counts(), cluster.counts("b"), cluster.rollout().restarting) == (
        (3, 0),
        (2, 0),
        (),
    )
    after = cluster.workload()["spec"]
    assert (after.get("minReadySeconds", 0), after["template"]["spec"]) == (
        0,
        before["template"]["spec"],
    )
    assert not after["template"]["metadata"].get("annotations")


def test_a_parallel_stateful_set_keeps_its_good_pod_when_the_last_one_crashes():
    cluster = Cluster()
    cluster.deploy(kind="StatefulSet", podManagementPolicy="Parallel")
    cluster.fault = lambda pod: pod["metadata"]["name"] == "a-0" and with_files("crashes")(pod)
    cluster.add_job(rollout=on_change())
    cluster.wait(16)
    assert (cluster.reason(), cluster.counts()[0], cluster.outages) == ("RestartFailed", 2, [])


@METHODS
def test_no_gpu_is_freed_while_a_pending_pod_could_take_it(method):
    cluster = Cluster(gpus=4)
    cluster.deploy(replicas=4)
    cluster.add_rival()
    cluster.add_rival("too-large", gpus=8)
    cluster.add_rival("elsewhere", nodeSelector={"pool": "other"})
    cluster.add_job(rollout=on_change(method, soak="0s"))
    cluster.wait(2)
    assert (cluster.counts(), "a pending pod could take" in reasons(cluster)) == ((4, 0), True)
    cluster.delete("Pod", "rival")
    cluster.wait(5)
    assert cluster.counts() == (4, 4)


def test_a_pod_that_comes_to_wait_during_the_last_dry_run_keeps_the_gpu_from_being_freed():
    def add_rival(pod):
        if pod["metadata"]["name"] == "moetune-dry-run" and cluster.rollout().restarting:
            with patch.object(cluster, "settle"):
                cluster.add_rival()

    cluster = Cluster(gpus=4)
    cluster.deploy(replicas=4)
    cluster.check_admitted = add_rival
    cluster.add_job(rollout=on_change("Evict"))
    assert (cluster.replaced, "a pending pod could take" in reasons(cluster)) == ([], True)


@METHODS
@KINDS
def test_a_pod_that_comes_to_wait_in_mid_restart_holds_it_up_until_it_goes(method, kind):
    cluster = Cluster(gpus=4)
    cluster.deploy(replicas=4, kind=kind)
    cluster.add_job(rollout=on_change(method))
    cluster.add_rival()
    cluster.wait(8)
    cluster.now += timedelta(hours=5)
    cluster.wait()
    assert (cluster.counts()[0], "a pending pod could take" in reasons(cluster)) == (4, True)
    cluster.delete("Pod", "rival")
    cluster.wait(19)
    gaps = [(later - sooner).seconds for (sooner, _), (later, _) in pairwise(cluster.replaced)]
    assert (cluster.counts(), gaps[1:], cluster.rollout().restarting) == ((4, 4), [360, 360], ())
    assert not cluster.workload()["metadata"].get("annotations")


@KINDS
def test_a_workload_gets_its_own_pace_back_once_its_job_is_deleted(kind):
    cluster = Cluster(gpus=4)
    cluster.deploy(replicas=4, kind=kind, minReadySeconds=7)
    cluster.add_job(rollout=on_change())
    cluster.add_rival()

    def after_sweep(may_resume):
        orphans.restore(cluster.api, [""], may_resume=may_resume)
        body = cluster.workload()
        is_paused = body["spec"].get("paused") or progress.why_template_is_unused(body)
        return body["spec"]["minReadySeconds"], bool(is_paused), bool(body["metadata"]["labels"])

    assert after_sweep(True) == (300, True, True)
    cluster.delete(KIND, "job")
    assert (after_sweep(False), after_sweep(True)) == ((300, True, True), (7, False, False))


def test_a_held_workload_is_resumed_when_its_owner_changes_its_template():
    cluster = Cluster(gpus=4)
    cluster.deploy(replicas=4)
    cluster.add_job(rollout=on_change())
    cluster.add_rival()
    assert cluster.workload()["spec"]["paused"]
    template = {"metadata": {"annotations": {"theirs": "1"}}}
    cluster.api.patch("Deployment", "", "a", {"spec": {"template": template}})
    cluster.settle()
    spec = cluster.workload()["spec"]
    assert (spec["paused"], spec["minReadySeconds"], cluster.rollout().restarting) == (False, 0, ())


def test_a_pod_on_a_cordoned_node_stays_until_another_has_room():
    cluster = Cluster()
    cluster.deploy()
    node = cluster.nodes["a"]
    cluster.nodes["a"] = replace(node, is_cordoned=True)
    cluster.add_job(rollout=on_change("Evict", soak="0s"))
    assert (cluster.counts(), "no other has room" in reasons(cluster)) == ((2, 0), True)
    cluster.nodes["b"] = node
    cluster.wait(3)
    assert cluster.counts() == (2, 2)


@pytest.mark.parametrize(
    ("workload", "method", "cure"),
    [
        (RECREATE, "Template", "method to Evict"),
        (RECREATE | {"replicas": 1}, "Template", "allowDowntime"),
        ({"replicas": 1, "kind": "StatefulSet"}, "Template", "allowDowntime"),
        ({"replicas": 1}, "Evict", "allowDowntime"),
        ({"kind": "StatefulSet", "container": RANK}, "Template", "allowDowntime"),
        ({"kind": "StatefulSet", "container": RANK}, "Evict", "allowDowntime"),
    ],
)
def test_a_server_goes_down_only_if_that_is_allowed(workload, method, cure):
    cluster = Cluster()
    cluster.deploy(**workload)
    pods = len(cluster.pods())
    cluster.add_job(rollout=on_change(method))
    assert (cluster.replaced, cure in reasons(cluster)) == ([], True)
    cluster.edit(
        rollout={"allowDowntime": True, "method": "Evict" if "container" in workload else method}
    )
    assert len(cluster.replaced) == pods
    cluster.wait(8)
    assert (cluster.counts(), cluster.rollout().restarting) == ((pods, pods), ())


@pytest.mark.parametrize(
    ("kind", "replicas", "rolling", "loses_all"),
    [
        ("Deployment", 1, {}, False),
        ("Deployment", 1, {"maxSurge": 0}, True),
        ("Deployment", 2, {"maxUnavailable": "99%"}, False),
        ("Deployment", 3, {"maxUnavailable": "100%"}, True),
        ("StatefulSet", 2, {"maxUnavailable": 2}, True),
        ("DaemonSet", 2, {"maxUnavailable": "51%"}, True),
        ("DaemonSet", 1, {"maxUnavailable": 0, "maxSurge": 1}, False),
        ("LeaderWorkerSet", 1, {"maxSurge": 1}, True),
        ("LeaderWorkerSet", 2, {}, False),
    ],
)
def test_each_strategy_is_counted_as_its_controller_does(kind, replicas, rolling, loses_all):
    spec = {"replicas": replicas, "strategy": {"rollingUpdate": rolling}}
    body = {"kind": kind, "spec": spec, "status": {"desiredNumberScheduled": replicas}}
    assert progress.may_lose_all(body) == loses_all


def test_a_surge_pod_without_a_gpu_withdraws_nothing_and_waits_for_one():
    cluster = Cluster(gpus=2)
    cluster.deploy()
    cluster.add_job(rollout=on_change())
    cluster.wait(17)
    assert (cluster.reason(), cluster.counts(), len(cluster.pods())) == ("Tuned", (2, 0), 2)
    assert "waits for a spare one" in reasons(cluster)
    cluster.nodes["b"] = cluster.nodes["a"]
    cluster.wait(13)
    assert cluster.counts() == (2, 2)


@METHODS
@pytest.mark.parametrize("replicas", [1, 9])
def test_scaling_in_mid_restart_withdraws_nothing(method, replicas):
    cluster = Cluster(gpus=4)
    cluster.deploy(replicas=3)
    cluster.add_job(rollout=on_change(method))
    cluster.wait(2)
    cluster.scale(replicas)
    cluster.wait(40)
    assert (cluster.reason(), cluster.rollout().restarting) == ("Tuned", ())


@METHODS
def test_a_scale_to_zero_is_no_success(method):
    cluster = Cluster()
    cluster.fault = with_files("crashes")
    cluster.deploy()
    cluster.deploy("b")
    cluster.add_job(rollout=on_change(method))
    cluster.scale(0)
    cluster.wait(2)
    assert (cluster.rollout().restarted, cluster.counts("b")) == ({}, (2, 0))
    cluster.scale(2)
    cluster.wait(5)
    assert (cluster.reason(), cluster.counts()) == ("RestartFailed", (2, 0))


def test_a_replica_that_never_runs_holds_up_the_others_and_blames_nothing():
    cluster = Cluster()
    cluster.deploy()
    cluster.deploy("b")
    cluster.add_job()
    cluster.schedule = lambda pod: None
    cluster.edit(rollout=on_change("Evict"))
    cluster.now += timedelta(hours=5)
    cluster.wait()
    assert (cluster.reason(), cluster.counts("b")) == ("Tuned", (2, 0))
    assert "needs you" in reasons(cluster)


@METHODS
@pytest.mark.parametrize("policy", ["OrderedReady", "Parallel"])
def test_the_off_switch_rescues_a_stateful_set_whose_pod_is_not_ready(method, policy):
    cluster = Cluster()
    cluster.add_job(rollout=on_change(method, soak="1m"))
    cluster.deploy(kind="StatefulSet", podManagementPolicy=policy)
    cluster.fault = lambda pod: pod["metadata"]["name"] == "a-0" and with_files("crashes")(pod)
    cluster.wait(2)
    assert cluster.counts() == (1, 2)
    cluster.edit(apply={"files": False})
    cluster.wait(8)
    assert (cluster.counts(), cluster.outages) == ((2, 0), [])


def test_the_off_switch_works_a_second_time():
    cluster = Cluster()
    cluster.add_job(rollout=on_change(soak="0s"))
    for _ in range(2):
        cluster.edit(apply={"files": True})
        cluster.deploy(replicas=0)
        cluster.scale(0)
        cluster.scale(2)
        cluster.wait(2)
        assert cluster.counts() == (2, 2)
        cluster.edit(apply={"files": False})
        cluster.wait(4)
        assert cluster.counts() == (2, 0)


def test_the_replicas_of_a_stateful_set_with_claims_of_their_own_are_one_server():
    def server_id(name, claim):
        server = {"name": "vllm", "image": "vllm/vllm-openai", "args": ["/models/moe"]}
        server["volumeMounts"] = [{"name": "weights", "mountPath": "/models"}]
        volumes = [{"name": "weights", "persistentVolumeClaim": {"claimName": claim}}]
        owners = [{"kind": "StatefulSet", "name": "a"}]
        metadata = {"name": name, "creationTimestamp": "", "ownerReferences": owners}
        pod = {"metadata": metadata, "spec": {"containers": [server], "volumes": volumes}}
        return ServingPod.of(pod).server_id

    first = server_id("a-0", "weights-a-0")
    assert first == server_id("a-11", "weights-a-11") != server_id("a-1", "other-1")
