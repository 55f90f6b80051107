"""Which GPUs tuning takes, and when it yields them. The scheduler is real, and the GPUs are not."""

from hack.kubelet import MANUAL
from hack.processes import wait_for
from tests.cluster.player import manual, mounted
from tests.samples import H100_FILE, H200, H200_FILE, tuning_job
from tests.tenant import condition, serving_pod


def started(status):
    return [device["name"] for device in status["devices"] if "job" in device]


def test_the_cap_holds_over_a_restart_and_another_namespace_is_admitted_next(cluster, new_user):
    greedy, modest = new_user(), new_user()
    greedy.apply_manual(*"abcdef")
    running = started(greedy.wait(lambda status: len(started(status)) == 4))
    modest.apply_manual("gpu")
    assert modest.wait(bool)["message"] == "Tuning: gpu queued."
    cluster.start("controller")
    wait_for("the queue", lambda: cluster.metric("controller", "moetune_runs_waiting") == 3)
    assert len(greedy.items("jobs")) + len(modest.items("jobs")) == 4
    greedy.succeed(running[0])
    assert modest.pod_of()
    assert len(greedy.items("jobs")) == 4


def test_a_server_takes_the_gpu_from_tuning_which_then_goes_on(user, add_node):
    add_node("one", {}, gpus=1)
    user.apply(tuning_job(devices=[manual("gpu", "one")]))
    tuner = user.pod_of()
    assert (tuner["spec"]["priority"], tuner["spec"]["preemptionPolicy"]) == (-5, "Never")
    server = serving_pod(job=None, resources={"limits": {"nvidia.com/gpu": 1}})
    server["spec"] |= {"nodeSelector": {MANUAL: "one"}, "tolerations": [{"operator": "Exists"}]}
    user.apply(server)
    wait_for("the server", lambda: user.get("pod", "server")["spec"].get("nodeName"))
    assert "Insufficient nvidia.com/gpu" in user.wait_because("Unschedulable")["message"]
    user.kubectl("delete", "pod", "server")
    user.succeed()
    assert user.wait_until("Ready")["devices"][0]["job"] == tuner["metadata"]["labels"]["job-name"]


def test_suspending_frees_the_gpu_and_keeps_the_files_and_the_checkpoint(user):
    result = user.tuned()
    user.edit(retune="1")
    user.report(user.pod_of(), checkpoint="half")
    user.edit(suspend=True)
    status = user.wait_because("Suspended")
    assert [condition(status, kind)["status"] for kind in ("Reconciling", "Stalled")] == [
        "False"
    ] * 2
    wait_for("the pod to go", lambda: not user.items("jobs,pods"))
    assert user.published() == [result.files()[H100_FILE]]
    user.edit(suspend=False)
    report = user.pod_of()["metadata"]["labels"]["job-name"]
    assert user.get("configmap", report)["data"] == {"checkpoint": "half"}


def test_labels_reach_the_job_and_kueue_may_hold_it(user):
    queue = {"kueue.x-k8s.io/queue-name": "batch"}
    user.apply_manual("gpu", pod={"labels": queue})
    assert queue.items() <= user.pod_of()["metadata"]["labels"].items()
    (job,) = user.items("jobs", "-l", "kueue.x-k8s.io/queue-name=batch")
    user.patch("job", job["metadata"]["name"], spec={"suspend": True})  # as Kueue does
    assert "Kueue" in user.wait_because("NotAdmitted")["message"]
    user.patch("job", job["metadata"]["name"], spec={"suspend": False})
    user.succeed()
    assert user.wait_until("Ready")["devices"][0]["job"] == job["metadata"]["name"]


def test_a_type_that_joins_is_tuned_and_stays_when_its_pool_is_empty(cluster, user, add_node):
    add_node("nvidia", {"cloud.google.com/gke-accelerator": "b200"})
    user.apply(tuning_job())
    user.succeed("b200")
    add_node("amd", {"amd.com/gpu.product-name": "MI300X"}, resource="amd.com/gpu")
    add_node("sliced", {"nvidia.com/gpu.product": "A100-MIG-1g.5gb"})
    pod = user.pod_of("mi300x")
    assert (
        pod["spec"]["nodeName"],
        pod["spec"]["containers"][0]["resources"]["limits"]["amd.com/gpu"],
    ) == ("amd", "1")
    user.succeed("mi300x", device=H200)
    user.wait(lambda status: len(mounted(status)) == 2 and "leftOut" in status)
    assert "a100-mig-1g-5gb is left out: its GPUs are MIG" in user.status()["message"]
    cluster.kubectl("delete", "nodes", "amd", "sliced")
    status = user.wait(lambda status: "leftOut" not in status)
    assert (user.device("mi300x")["phase"], mounted(status)) == (
        "Succeeded",
        [H100_FILE, H200_FILE],
    )


def test_no_matching_node_is_said_until_one_joins(user, add_node):
    user.apply(tuning_job(devices=[{"name": "b200", "nodeSelector": {"pool": "b200"}}]))
    assert user.wait_until("Stalled")["message"] == "b200: No node matches pool=b200."
    user.pod_of("b200", placed=False)  # which an autoscaler would add a node for
    add_node("b200", {"pool": "b200"})
    user.succeed("b200")
    assert user.wait_until("Ready")["devicesDone"] == "1/1"
