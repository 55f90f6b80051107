import json

import pytest

from hack.kubectl import CommandError
from hack.kubelet import MANUAL
from hack.processes import wait_for
from tests.samples import H100_FILE, H200, H200_FILE, tuning_job
from tests.tenant import condition, serving_pod


def mounted(status):
    return [file["name"] for mount in status.get("mounts", ()) for file in mount["files"]]


def published(user):
    return user.get("configmap", "qwen3-moetune")["data"]


def test_each_device_is_published_as_it_ends_whatever_the_others_do(user):
    user.apply_manual("broken", "quick", "slow")
    user.end("broken", 2, error="No GPU is visible here.")
    quick = user.succeed("quick")
    status = user.wait(lambda s: mounted(s) and s["devices"][0]["phase"] == "Failed")
    assert [device["phase"] for device in status["devices"]] == ["Failed", "Succeeded", "Pending"]
    assert list(published(user).values()) == [quick.files()[H100_FILE]]
    assert condition(status, "Reconciling")["status"] == "True"

    user.succeed("slow", device=H200)
    status = user.wait_until("Stalled")
    assert (status["devicesDone"], mounted(status)) == ("2/3", [H100_FILE, H200_FILE])
    assert status["message"] == "broken: No GPU is visible here."
    assert len(user.bucket()) == 4


def test_an_edit_tunes_again_and_the_last_good_files_stay_until_then(user):
    user.apply_manual("gpu")
    user.succeed("gpu")
    first, files = user.wait_until("Ready")["devices"][0], published(user)

    user.patch("mtj", "qwen3", spec={"tuning": {"tokens": [8]}})
    with pytest.raises(CommandError, match="timed out"):
        user.kubectl("wait", "mtj/qwen3", "--for=condition=Ready", "--timeout=1s")
    user.end("gpu", output='{"format_version": 1, "shapes": [{"file": "../../x"}]}')
    status = user.wait_until("Stalled")
    assert condition(status, "Ready")["reason"] == "ResultRefused"
    assert (published(user), mounted(status)) == (files, [H100_FILE])

    user.patch("mtj", "qwen3", spec={"parallelism": [{"tensor": 2}]})
    user.succeed("gpu")
    status = user.wait_until("Ready")
    assert mounted(status) == [H100_FILE.replace("768", "384")]
    assert status["devices"][0]["run"] != first["run"]
    assert len(user.items("jobs")) == 1
    assert len(user.bucket()) == 4


def test_deleting_removes_all_but_the_buckets_objects(user):
    user.apply_manual("done", "running")
    user.succeed("done")
    user.pod_of("running")
    user.wait(mounted)
    stored = user.bucket()
    user.kubectl("delete", "mtj", "qwen3")
    kinds = "pods,jobs,configmaps,serviceaccounts,roles,rolebindings"
    wait_for("the clean-up", lambda: not user.items(kinds, "-l", "moetune.dev/owner"))
    assert user.bucket() == stored != {}


def test_no_matching_node_is_said_until_one_joins(cluster, user):
    user.apply(tuning_job(devices=[{"name": "b200", "nodeSelector": {"pool": "b200"}}]))
    status = user.wait_until("Stalled")
    assert status["message"] == "b200: No node matches pool=b200."
    cluster.kubelet.add_node("b200", {"pool": "b200", MANUAL: "true"})
    user.succeed("b200")
    assert user.wait_until("Ready")["devicesDone"] == "1/1"


def test_a_job_that_the_api_server_refuses_is_explained(user):
    user.apply_manual("gpu", pod={"labels": {"team": "not a label"}})
    assert "not a label" in user.wait_until("Stalled")["message"]


def test_files_are_published_while_the_bucket_is_down_and_uploaded_later(cluster, user):
    user.apply_manual("gpu")
    cluster.minio.stop()
    try:
        user.succeed("gpu")
        status = user.wait_until("Stalled")
    finally:
        cluster.minio.start()
    assert (condition(status, "Ready")["reason"], mounted(status)) == ("UploadFailed", [H100_FILE])
    assert user.wait_until("Ready")["devices"][0]["address"].startswith("s3://moetune/replays/")
    assert len(user.bucket()) == 2


def test_a_result_that_comes_while_the_operator_is_down_is_taken(cluster, user):
    user.apply_manual("gpu")
    user.pod_of("gpu")
    (job,) = user.items("jobs")
    cluster.stop("controller")
    try:
        user.succeed("gpu")
    finally:
        cluster.start("controller")
    user.wait_until("Ready")
    assert [each["metadata"]["uid"] for each in user.items("jobs")] == [job["metadata"]["uid"]]


def test_the_config_map_comes_back_but_a_strangers_is_left_alone(user):
    user.kubectl("create", "configmap", "qwen3-moetune", "--from-literal=mine=1")
    user.apply_manual("gpu")
    result = user.succeed("gpu")
    status = user.wait_until("Stalled")
    assert "exists and is not this job's" in status["message"]
    assert (published(user), mounted(status)) == ({"mine": "1"}, [])

    def restored():
        found = user.items("configmaps", "--field-selector=metadata.name=qwen3-moetune")
        return found and list(found[0].get("data", {}).values()) == [result.files()[H100_FILE]]

    user.kubectl("delete", "configmap", "qwen3-moetune")
    wait_for("the ConfigMap", restored)
    user.patch("configmap", "qwen3-moetune", data=None, metadata={"labels": None})
    wait_for("the ConfigMap", restored)


def test_the_longest_names_work(user):
    name, device = "j" * 31 + "." + "j" * 31, "d" * 63
    user.apply(tuning_job(name, devices=[{"name": device, "nodeSelector": {MANUAL: "true"}}]))
    assert len(wait_for("the pod", lambda: user.items("pods"))) == 1


def test_the_webhook_warns_and_never_blocks(cluster, user):
    _, warnings = user.admit(serving_pod(job="absent"))
    assert "there is no MoeTuningJob absent" in warnings
    unlabelled, warnings = user.admit(serving_pod(job=None))
    assert ("moetune" in json.dumps(unlabelled), warnings) == (False, "")
    cluster.stop("webhook")
    try:
        pod, _ = user.admit(serving_pod())
    finally:
        cluster.start("webhook")
    assert "env" not in pod["spec"]["containers"][0]
