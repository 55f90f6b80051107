import pytest

from hack.kubelet import MANUAL
from hack.local_cluster import local_cluster
from hack.processes import wait_for
from tests.cluster.player import TRUSTED, Player


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    values = {"sharing": {"trustedImages": [TRUSTED.partition(":")[0]]}}
    with local_cluster(tmp_path_factory.mktemp("cluster"), values) as cluster:
        for product in ("NVIDIA-H100-80GB-HBM3", "NVIDIA-H200"):
            cluster.kubelet.add_node(product.lower(), {"nvidia.com/gpu.product": product})
        # With no GPU label, so that only a job that names it lands here.
        cluster.kubelet.add_node("manual", {MANUAL: "true"}, gpus=64)
        yield cluster


@pytest.fixture
def new_user(cluster):
    yield lambda: Player(cluster)
    cluster.kubectl("delete", "mtj,deployments,statefulsets", "-A", "-l", "!app.kubernetes.io/name")
    wait_for("the GPUs to be freed", lambda: not cluster.metric("controller", "moetune_gpus_taken"))


@pytest.fixture
def user(new_user):
    return new_user()


@pytest.fixture
def add_node(cluster):
    """For nodes that leave when the test ends."""
    names = []

    def add(name, labels, **how):
        names.append(name)
        cluster.kubelet.add_node(name, labels | {MANUAL: name}, **how)

    yield add
    cluster.kubectl("delete", "nodes", *names, "--ignore-not-found")
