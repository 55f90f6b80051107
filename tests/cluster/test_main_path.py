"""The real tuner, started by the operator's Jobs and replaying recordings."""

import json

import pytest

from hack.kubelet import project
from hack.paths import ROOT
from hack.processes import wait_for
from moetune import Result
from moetune_operator._kubectl.survey import in_manifests
from tests.hub import TOKEN
from tests.samples import (
    DENSE,
    H100_FILE,
    H100_RECORDING,
    H200_FILE,
    H200_RECORDING,
    QWEN,
    tuning_job,
)
from tests.tenant import condition, serving_pod

H200_ONLY = [{"name": "h200", "nodeSelector": {"nvidia.com/gpu.product": "NVIDIA-H200"}}]


def test_from_apply_to_a_pods_files_on_every_gpu_type(cluster, user, hub, tmp_path):
    recordings = {"nvidia-h100-80gb-hbm3": H100_RECORDING, "nvidia-h200": H200_RECORDING}
    cluster.add_recordings(user.namespace, recordings)
    user.kubectl("create", "secret", "generic", "hub", f"--from-literal=token={TOKEN}")
    model = {"name": "acme/gated", "tokenSecretRef": {"name": "hub"}}
    user.apply(tuning_job(model=model, pod={"env": [{"name": "HF_ENDPOINT", "value": hub}]}))
    user.kubectl("wait", "mtj/qwen3", "--for=condition=Ready", "--timeout=300s")

    status = user.status()
    assert [device["name"] for device in status["devices"]] == list(recordings)
    assert condition(status, "Effective")["reason"] == "Replay"
    stored, files = user.bucket(), {}
    for device, name in zip(status["devices"], (H100_FILE, H200_FILE), strict=True):
        folder = device["address"].removeprefix("s3://moetune/")
        result = Result.model_validate_json(stored[folder + "result.json"])
        files[name] = stored[folder + name].decode()
        assert result.files() == {name: files[name]}
        assert (device["files"], device["run"], device["replay"]) == ([name], result.run, True)
        assert device["speedup"]["mean"] == round(result.speedup, 3) > 1

    header, row = user.kubectl("get", "mtj").splitlines()
    assert (
        " ".join(header.split())
        == "NAME MODEL DEVICES GAIN NEEDS READY EFFECTIVE STALE-PODS AGE MESSAGE"
    )
    gain = user.status()["gain"].removesuffix(" (replay)")
    assert row.split()[:7] == ["qwen3", "acme/gated", "2/2", gain, "(replay)", "True", "Unknown"]
    assert " SPEEDUP " in user.kubectl("get", "mtj", "-o", "wide")

    def reasons():
        events = user.items("events", "--field-selector=involvedObject.kind=MoeTuningJob")
        found = [event["reason"] for event in events]
        return found if "Tuned" in found else None

    assert wait_for("the last event", reasons).count("Succeeded") == 2

    pod, warnings = user.admit(serving_pod())
    (volume,) = [volume for volume in pod["spec"]["volumes"] if "configMap" in volume]
    project(cluster.kubectl, user.namespace, volume, tmp_path / "mount")
    assert warnings == ""
    assert {path.name: path.read_text() for path in (tmp_path / "mount").iterdir()} == files


@pytest.mark.parametrize(
    ("spec", "config", "message"),
    [
        ({"model": {"name": "acme/typo"}}, None, "Unknown model acme/typo"),
        ({}, DENSE, "Cannot tune config.json in the ConfigMap model: it is a dense model"),
        ({"parallelism": [{"tensor": 5}]}, QWEN, "TP 5 does not divide"),
        (
            {"model": {"configMapRef": {"name": "x"}}},
            None,
            "There is no config.json in the ConfigMap x",
        ),
    ],
    ids=["unknown", "dense", "tp", "no-config-map"],
)
def test_a_bad_model_is_named_and_holds_no_gpu(user, hub, spec, config, message):
    model = {"model": user.add_model(config)} if config else {}
    user.apply(tuning_job(**model, **spec, pod={"env": [{"name": "HF_ENDPOINT", "value": hub}]}))
    status = user.wait_until("Stalled")
    assert status["message"].startswith(message)
    assert condition(status, "Ready")["reason"] == "PlanFailed"
    (pod,) = user.items("pods")
    assert "nvidia.com/gpu" not in json.dumps(pod["spec"])


def test_the_tuners_own_message_reaches_the_status_without_retries(user):
    user.apply(tuning_job(devices=H200_ONLY))
    assert user.wait_until("Stalled")["message"].startswith("h200: There is no recording of E=128")
    assert len(user.items("pods")) == 1


def test_the_examples_are_accepted_and_belong_together(user):
    done = user.kubectl("apply", "--dry-run=server", "-o", "json", "-f", ROOT / "examples")
    deployment, job, policy = json.loads(done)["items"]
    assert policy["kind"] == "MoeTuningPolicy"
    assert job["spec"]["workloadRef"]["name"] == deployment["metadata"]["name"]
    (server,) = in_manifests([deployment])
    assert (server["tp"], server["unknown"]) == (4, [])


def test_an_evicted_pods_successor_resumes_from_the_report(cluster, user):
    cluster.add_recordings(user.namespace, {"h200": H200_RECORDING})
    tuning = {"effort": "exhaustive", "tokens": [512, 1024, 2048, 4096]}  # long enough to be cut
    user.apply(tuning_job(devices=H200_ONLY, tuning=tuning))
    name = user.wait(lambda status: status["devices"][0]["progress"] >= 10)["devices"][0]["job"]
    assert "checkpoint" in user.get("configmap", name)["data"]
    (first,) = (pod["metadata"]["name"] for pod in user.items("pods"))
    eviction = json.dumps(
        {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": first}}
    )
    path = f"/api/v1/namespaces/{user.namespace}/pods/{first}/eviction"
    cluster.kubectl.run("kubectl", "create", "--raw", path, "-f", "-", stdin=eviction)
    user.wait_until("Ready", seconds=180)
    (pod,) = user.items("pods")
    log = cluster.folder / "pods" / pod["metadata"]["name"] / "tuner.log"
    assert "resuming after" in log.read_text()
