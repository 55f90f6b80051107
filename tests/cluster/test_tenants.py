"""Nothing that one tenant writes, and no slow bucket or second controller, harms the others."""

import signal

from hack.control_plane import NAMESPACE
from hack.processes import wait_for
from tests.cluster.player import manual, mounted
from tests.samples import FAST, H100_FILE, H200, H200_FILE, tuning_job
from tests.tenant import condition, serving_pod


def suspended_job(name, labels):
    template = {"spec": serving_pod()["spec"]}
    metadata, spec = {"name": name, "labels": labels}, {"suspend": True, "template": template}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}


def config_map(name, labels, **data):
    metadata = {"name": name, "labels": labels}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}


def test_objects_with_our_labels_and_any_values_stop_nobody(cluster, new_user):
    odd, other = new_user(), new_user()
    for number, value in enumerate(["", "A_b", "x" * 63]):
        odd.apply(suspended_job(f"job-{number}", {"moetune.dev/task": value}))
        odd.apply(config_map(f"owner-{number}", {"moetune.dev/owner": value}))
        odd.apply(
            config_map(f"task-{number}", {"moetune.dev/owner": "", "moetune.dev/task": value})
        )
    log = cluster.folder / "controller.log"
    logged = len(log.read_text())
    cluster.start("controller")
    other.tuned()
    assert odd.namespace not in log.read_text()[logged:]
    assert len(odd.items("jobs")) == 3
    odd.kubectl("delete", "jobs", "--all")


def test_a_job_with_a_flood_of_config_maps_says_so_and_recovers(user):
    user.tuned()
    for number in range(17):
        flood = config_map(
            f"flood-{number}", {"moetune.dev/owner": "qwen3", "flood": ""}, a="x" * 10**6
        )
        user.apply(flood, "--server-side")
    status = user.wait_because("TooManyObjects")
    assert ("over 16 MiB" in status["message"], mounted(status)) == (True, [H100_FILE])
    user.kubectl("delete", "configmaps", "-l", "flood")
    user.wait_until("Ready")


def test_a_pod_is_admitted_however_large_it_is(user):
    user.tuned()
    wait_for("the webhook", lambda: user.admit(serving_pod())[1] == "")
    full, crowded = serving_pod(), serving_pod(args=["--enable-lora"])
    full["metadata"]["annotations"] = {"a": "x" * (2**18 - 10)}
    (server,) = crowded["spec"]["containers"]
    crowded["spec"]["containers"] = [server | {"name": f"c{n}"} for n in range(400)]
    for pod, why in ((full, "annotations leave no room"), (crowded, "over 32 containers")):
        done = user.apply(pod, "--server-side", "--dry-run=server", "-o", "json")
        assert (why in done.stderr, "VLLM_TUNED" in done.stdout) == (True, False)


def test_a_pod_is_admitted_where_two_gpu_types_share_a_files_name(user, add_node):
    add_node("nvl", {})
    devices = [manual("sxm"), manual("nvl", "nvl")]
    user.apply(tuning_job(devices=devices))
    user.succeed("sxm", device=H200)
    nvl = user.succeed("nvl", device="NVIDIA H200 NVL", winner=FAST._replace(stages=5))
    assert condition(user.wait_until("Ready"), "Effective")["reason"] == "SharedFileName"
    wait_for("the webhook", lambda: "share the name" in user.admit(serving_pod())[1])
    pod = serving_pod()
    pod["spec"]["nodeSelector"] = devices[1]["nodeSelector"]

    def items():
        volumes = user.admit(pod)[0]["spec"]["volumes"]
        return [item for volume in volumes for item in volume.get("configMap", {}).get("items", ())]

    (item,) = wait_for("the second file", items)
    data = user.get("configmap", "qwen3-moetune")["data"]
    assert (item["path"], data[item["key"]]) == (H200_FILE, nvl.files()[H200_FILE])


def test_a_bucket_that_hangs_holds_back_no_start_and_no_publishing(cluster, new_user):
    users = [new_user() for _ in range(4)]  # more than there are reconcile workers
    with cluster.minio.process.paused():
        for user in users:
            user.apply_manual("gpu")
        results = [user.succeed() for user in users]
        for user, result in zip(users, results, strict=True):
            assert "address" not in user.wait(mounted)["devices"][0]
            assert user.published() == [result.files()[H100_FILE]]
    for user in users:
        assert user.wait_until("Ready")["devices"][0]["address"]
        assert len(user.bucket()) == 2


def test_a_second_controller_waits_and_takes_over_when_the_first_stops_answering(cluster, user):
    def holder():
        return cluster.plane.api.get("Lease", NAMESPACE, "moetune")["spec"]["holderIdentity"]

    def apply_and_count(names):
        for name in names:
            user.apply_manual("gpu", name=name, tuning={"tokens": [ord(name)]})
        for name in names:
            user.wait(bool, name)
        wait_for("the Jobs", lambda: len(user.items("jobs")) >= 4)
        return len(user.items("jobs"))

    first, leader = cluster.running["controller"], holder()
    second = cluster.spawn("controller", "standby")
    try:
        assert apply_and_count("abcdef") == 4
        assert (holder(), cluster.metric("standby", "moetune_pod_jobs_started_total")) == (
            leader,
            0,
        )
        with first.paused():
            wait_for("the takeover", lambda: holder() != leader)
            assert apply_and_count("gh") == 4
        assert first.popen.wait(60) == 1
        second.popen.send_signal(signal.SIGTERM)
        second.popen.wait(60)
        assert (holder(), len(user.items("jobs"))) == ("", 4)
    finally:
        second.stop()
        cluster.start("controller")
