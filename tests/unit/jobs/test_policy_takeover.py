"""A controller that takes over a policy's status from another."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from moetune_operator._jobs.observe.serving_pods import ServingPod
from moetune_operator._kube.nodes import Node
from moetune_operator._policies import reconcile
from moetune_operator._runtime.settings import Settings
from moetune_operator._tasks.requests import RequestRegistry
from tests.tenant import serving_pod
from tests.world import NVIDIA, PRODUCT

POLICY = {
    "metadata": {"name": "all", "uid": "uid", "generation": 1},
    "status": {"observedGeneration": 1},
}


@pytest.mark.parametrize("standby_seconds", [0, 3600])
def test_it_keeps_the_status_for_five_minutes_while_no_task_answers(monkeypatch, standby_seconds):
    now = 1000
    monkeypatch.setattr(reconcile, "time", SimpleNamespace(monotonic=lambda: now))
    pod = serving_pod(job=None, args=["acme/moe"], resources={"limits": {NVIDIA: 1}})
    pod["metadata"] |= {"uid": "pod", "creationTimestamp": "2026-01-01T00:00:00Z"}
    nodes = [Node({PRODUCT: "H100"}, NVIDIA)]
    cluster = reconcile.Cluster({"ml": [(ServingPod.of(pod), None)]}, nodes, {}, {})
    api = Mock()
    policies = reconcile.PolicyReconciler(api, RequestRegistry(Mock(), Mock()), Settings(), Mock())

    now += standby_seconds
    assert policies.reconcile([POLICY], cluster).again_in == 300
    api.write_status.assert_not_called()

    now += 300
    policies.reconcile([POLICY], cluster)
    (row,) = api.write_status.call_args.args[1]["servers"]
    assert row["model"] == "acme/moe"
