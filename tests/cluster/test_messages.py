"""What is wrong reaches `kubectl get mtj`, the metrics and the log."""

import json

import pytest

from hack.kubectl import CommandError
from hack.processes import wait_for
from tests.samples import IMAGE


def shown(user, text):
    wait_for(text, lambda: text in user.kubectl("get", "mtj"), 30)


def quota(user, **hard):
    user.apply(
        {
            "apiVersion": "v1",
            "kind": "ResourceQuota",
            "metadata": {"name": "q"},
            "spec": {"hard": hard},
        }
    )
    wait_for("the quota", lambda: user.get("quota", "q")["status"].get("used"))


def test_a_pod_that_fits_nowhere(user):
    user.apply_manual("gpu", pod={"resources": {"requests": {"cpu": 9000}}})
    shown(user, "Insufficient cpu")


def test_an_image_that_cannot_be_pulled_and_then_too_little_memory(cluster, user):
    user.apply_manual("gpu")
    pod = user.pod_of()
    cluster.kubelet.show(pod, "Pending", {"waiting": {"reason": "ImagePullBackOff"}})
    shown(user, f"gpu: The image {IMAGE} cannot be pulled.")
    cluster.kubelet.end(pod, 137, reason="OOMKilled")
    shown(user, "ran out of memory. Raise spec.pod.resources. It will be tried again.")
    user.succeed()
    assert "memory" not in user.wait_until("Ready")["message"]


@pytest.mark.parametrize(
    ("resource", "reason"),
    [("requests.nvidia.com/gpu", "PodRefused"), ("count/jobs.batch", "JobRefused")],
)
def test_a_quota_is_named_until_it_is_lifted(user, resource, reason):
    quota(user, **{resource: "0"})
    user.apply_manual("gpu")
    assert "exceeded quota: q" in user.wait_because(reason, seconds=30)["message"]
    user.kubectl("delete", "quota", "q")
    user.succeed()
    user.wait_until("Ready")
    assert len(user.items("configmaps", "-l", "moetune.dev/task")) == 1


def test_a_job_that_the_api_server_refuses(user):
    user.apply_manual("gpu", pod={"labels": {"team": "not a label"}})
    shown(user, "not a label")


def test_ready_never_passes_on_an_old_generation(cluster, user):
    user.tuned()
    cluster.stop("controller")
    try:
        user.edit(retune="1")
        with pytest.raises(CommandError, match="timed out"):
            user.kubectl("wait", "mtj/qwen3", "--for=condition=Ready", "--timeout=1s")
    finally:
        cluster.start("controller")
    assert user.wait(bool)["message"].startswith("Tuning")


def test_metrics_follow_the_jobs_and_every_log_line_is_json(cluster, user):
    def metric(name, **labels):
        return cluster.metric("controller", f"moetune_{name}", **labels)

    runs = metric("runs_total", origin="tuned")
    user.apply_manual("gpu")
    user.pod_of()
    wait_for("the gauge", lambda: metric("jobs", ready="False", reason="Tuning") == 1)
    assert (metric("gpus_taken"), metric("gpus_cap")) == (1, 4)
    user.succeed()
    wait_for("the gauge", lambda: metric("jobs", ready="True") == 1)
    assert (metric("gpus_taken"), metric("runs_total", origin="tuned")) == (0, runs + 1)
    assert metric("speedup") == 0  # A replay is no measurement.

    logs = [(cluster.folder / f"{part}.log").read_text() for part in ("controller", "webhook")]
    lines = [json.loads(line) for log in logs for line in log.splitlines()]
    ours = [line for line in lines if line.get("namespace") == user.namespace]
    assert f"{user.namespace}/qwen3: publish" in [line["message"] for line in ours]
