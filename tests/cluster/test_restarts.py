"""Restarts that cannot hurt, with Kubernetes' own controllers."""

import threading
from contextlib import contextmanager

import pytest

from hack.kubelet import MANUAL, STARTS
from hack.processes import wait_for
from tests.samples import FAST, IMAGE
from tests.tenant import condition, serving_pod, workload

NEW = IMAGE.replace("35", "36")
FILES = "moetune.dev/files"
EVICT = {"policy": "OnChange", "method": "Evict"}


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


def reason_of(user):
    status = user.wait(lambda status: status.get("rollout", {}).get("waiting"))
    return status["rollout"]["waiting"][0]["reason"]


@contextmanager
def counting_ready(cluster, *users):
    """Yield a set that gets every number of ready pods which is seen."""
    counts, stop = set(), threading.Event()

    def watch():
        while not stop.wait(0.1):
            counts.add(sum(ready for user in users for _, ready, _ in pods_of(cluster, user)))

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield counts
    finally:
        stop.set()
        thread.join()


def revisions(user):
    return len(user.items("replicasets"))


def test_servers_restart_a_few_at_a_time_though_the_controller_is_killed(cluster, user):
    for number in range(6):
        user.apply(recreated(f"server-{number}"))
    wait_for_pods(cluster, user, 6, 0)
    with counting_ready(cluster, user) as counts:
        user.tuned(rollout={"policy": "OnChange", "maxConcurrent": 2})
        wait_for("a restart", lambda: any(files for *_, files in pods_of(cluster, user)))
        cluster.start("controller")
        wait_for_pods(cluster, user, 6, 6)
    assert (min(counts), revisions(user)) == (4, 12)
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
            user.edit(rollout={"policy": "OnChange", "maxConcurrent": 3})
        wait_for("a restart", lambda: min(counts, default=6) < 6)
        cluster.start("controller")
        for user in users:
            wait_for_pods(cluster, user, 3, 3)
    assert min(counts) == 3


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
    user.tuned(rollout={"policy": "OnChange", "method": method, "deadline": "10s"})
    status = user.wait_because("RestartFailed")
    assert (
        f"{first['kind']}/a did not come back in time. What changed is withdrawn"
        in status["message"]
    )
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


def test_an_undo_is_never_fought(cluster, user):
    user.apply(server(replicas=2, starts="without files"))
    wait_for_pods(cluster, user, 2, 0)
    user.tuned(rollout={"policy": "OnChange"})
    wait_for("the restart", lambda: revisions(user) == 2)
    user.kubectl("rollout", "undo", "deployment/server")
    wait_for_pods(cluster, user, 2, 0)
    generation = user.get("deployment", "server")["metadata"]["generation"]
    cluster.start("controller")
    assert reason_of(user) == "It was restarted for these files, which is done only once."
    assert user.get("deployment", "server")["metadata"]["generation"] == generation


def test_evicting_honours_a_budget_and_leaves_an_undo_its_old_image(cluster, user):
    user.apply(server(replicas=2))
    budget = {"minAvailable": 2, "selector": {"matchLabels": {"app": "server"}}}
    head = {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget"}
    user.apply(head | {"metadata": {"name": "all"}, "spec": budget})
    wait_for_pods(cluster, user, 2, 0)
    user.tuned(engine={}, workloadRef={"name": "server"}, rollout=EVICT)
    assert "disruption budget" in reason_of(user)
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
            "reason": "It has only one ready replica, which is never evicted.",
        }
    ]


def test_nothing_restarts_while_a_new_pod_would_get_no_files(cluster, user):
    body = recreated("server")
    gpu = {"resources": {"limits": {"nvidia.com/gpu": 1, "memory": "1Gi"}}}
    body["spec"]["template"]["spec"]["containers"][0] |= gpu
    user.apply(body)
    wait_for_pods(cluster, user, 1, 0)
    user.tuned()
    # The server fills this quota, which must not keep it from being replaced.
    user.kubectl("create", "quota", "full", "--hard=requests.nvidia.com/gpu=1,limits.memory=1Gi")
    cluster.stop("webhook")
    try:
        user.edit(rollout={"policy": "OnChange"})
        assert "as when the webhook is down" in reason_of(user)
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
    user.edit(rollout={"policy": "OnChange", "maxConcurrent": 2})
    wait_for_pods(cluster, user, 2, 1)
    at_rest(user)
    assert user.get("deployment", "old")["metadata"]["generation"] == 1


def test_the_next_images_pods_start_tuned_and_the_off_switch_takes_them_back(cluster, user):
    user.tuned(engine={"image": IMAGE}, rollout={"policy": "OnChange"})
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
