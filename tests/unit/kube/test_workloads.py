import pytest

from moetune import MoetuneError
from moetune_operator._kube.workloads import owner_of, serving_image

PROXY, VLLM = {"name": "proxy", "image": "envoy"}, {"name": "main", "image": "vllm/x:1"}
OWN = {"name": "own", "image": "mine:1", "resources": {"limits": {"amd.com/gpu": 1}}}


def deployment(*containers, **pod):
    return {"spec": {"template": {"spec": {"containers": containers} | pod}}}


@pytest.mark.parametrize(
    ("containers", "name", "image"),
    [
        ([PROXY], None, "envoy"),
        ([PROXY, VLLM], None, "vllm/x:1"),
        ([VLLM, OWN], None, "mine:1"),
        ([VLLM, OWN], "main", "vllm/x:1"),
    ],
)
def test_the_container_that_serves(containers, name, image):
    assert serving_image(deployment(*containers), name) == image


def test_it_does_not_guess_between_two():
    with pytest.raises(MoetuneError, match="container to one of proxy, other"):
        serving_image(deployment(PROXY, {"name": "other", "image": "x"}), None)


@pytest.mark.parametrize(
    ("kind", "labels", "workload"),
    [
        ("ReplicaSet", {"pod-template-hash": "5d"}, ("Deployment", "a-b")),
        ("ReplicaSet", {}, None),
        ("DaemonSet", {}, ("DaemonSet", "a-b-5d")),
        ("StatefulSet", {"leaderworkerset.sigs.k8s.io/name": "a"}, ("LeaderWorkerSet", "a")),
        ("RayCluster", {}, None),
    ],
)
def test_a_pods_workload(kind, labels, workload):
    metadata = {"labels": labels, "ownerReferences": [{"kind": kind, "name": "a-b-5d"}]}
    assert owner_of({"metadata": metadata}) == workload
