import pytest

from moetune_operator._kube.nodes import GPU_LABELS, Node, discover
from moetune_operator._runtime.settings import Settings
from tests.samples import H200
from tests.world import NVIDIA, PRODUCT, World

GKE, SLICED = "cloud.google.com/gke-accelerator", "cloud.google.com/gke-gpu-sharing-strategy"


def node(labels, offers=NVIDIA, taints=()):
    status = {"allocatable": {"amd.com/gpu": "0", offers: "8"}}
    return Node.of({"metadata": {"labels": labels}, "spec": {"taints": taints}, "status": status})


@pytest.mark.parametrize("label", [*GPU_LABELS, "node.kubernetes.io/instance-type"])
def test_each_known_label_names_a_type(label):
    (device,), _ = discover([node({label: "Big_GPU"}), node({label: "Big_GPU"})])
    assert (device.name, device.node_selector) == ("big-gpu", {label: "Big_GPU"})


def test_the_most_exact_label_counts_and_equal_names_are_kept_apart():
    devices, left_out = discover(
        [
            node({PRODUCT: "L4", GKE: "nvidia-l4", "nvidia.com/gpu.sharing-strategy": "none"}),
            node(
                {GKE: "l4"},
                taints=[{"key": "node.kubernetes.io/not-ready", "effect": "NoSchedule"}],
            ),
            node({"node.kubernetes.io/instance-type": "m5"}, offers="cpu"),
        ]
    )
    assert [device.node_selector for device in devices] == [{GKE: "l4"}, {PRODUCT: "L4"}]
    assert (len({device.name for device in devices}), left_out) == (2, [])


@pytest.mark.parametrize(
    ("odd", "why"),
    [
        (node({PRODUCT: "A100-MIG-1g.5gb"}), "MIG or time-sliced"),
        (node({PRODUCT: "T4-SHARED"}), "gpu.product=T4-SHARED"),
        (node({PRODUCT: "T4", "nvidia.com/gpu.replicas": "4"}), "gpu.replicas=4"),
        (node({GKE: "t4", SLICED: "time-sharing"}), "time-sharing"),
        (node({GKE: "a100", "cloud.google.com/gke-gpu-partition-size": "1g.5gb"}), "1g.5gb"),
        (node({PRODUCT: "A100"}, offers="nvidia.com/mig-1g.5gb"), "offer no nvidia.com/gpu"),
        (node({PRODUCT: "A"}, taints=[{"key": "k", "value": "v", "effect": "NoExecute"}]), "k=v"),
    ],
)
def test_a_type_is_left_out_with_the_reason(odd, why):
    world = World(nodes={"odd": odd})
    assert (world.condition("Stalled"), world.jobs) == (("True", "NoGpuNode"), {})
    assert why in world.status.message
    world.nodes["whole"] = node({PRODUCT: "H100"})
    world.settle()
    world.succeed()
    assert world.condition("Ready")[0] == "True"
    assert why in world.status.message
    assert why in world.status.left_out[0].reason


def test_a_cluster_without_gpus_is_said():
    assert World(nodes={}).status.message.startswith("No GPU node was found")


def test_a_jobs_toleration_brings_a_tainted_type_in():
    tainted = node({PRODUCT: "A"}, taints=[{"key": "k", "value": "v", "effect": "NoSchedule"}])
    assert World(nodes={"a": tainted}, pod={"tolerations": [{"key": "k", "value": "v"}]}).is_tuning


def test_sliced_nodes_are_avoided_unless_they_are_allowed():
    nodes, device = (
        {"a": node({GKE: "t4", SLICED: "mps"})},
        {"name": "t4", "nodeSelector": {GKE: "t4"}},
    )
    assert World(nodes=nodes, devices=[device]).condition("Stalled") == ("True", "SlicedGpu")
    assert "affinity" not in World(nodes=nodes, devices=[device | {"allowSliced": True}]).pod
    affinity = World(nodes=nodes | {"b": node({GKE: "t4"})}).pod["affinity"]["nodeAffinity"]
    (term,) = affinity["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    assert term == {"matchExpressions": [{"key": SLICED, "operator": "NotIn", "values": ["mps"]}]}


def test_a_type_of_the_chart_is_tuned_without_a_node():
    amd = {"name": "mi300", "nodeSelector": {"amd.com/gpu.product-name": "MI300X"}}
    world = World(Settings(gpu_types=[amd]), nodes={})
    assert world.condition("Ready") == ("False", "NoMatchingNode")
    assert world.pod["containers"][0]["resources"]["limits"] == {"amd.com/gpu": 1}
    world.nodes["a"] = node(amd["nodeSelector"], offers="amd.com/gpu")
    world.settle()
    assert [device.name for device in world.status.devices] == ["mi300"]


def test_a_pool_that_scales_to_zero_keeps_its_job_and_files_but_gets_no_new_work():
    world = World()
    running, world.nodes = world.job, {}
    world.settle()
    assert world.job is running
    world.succeed()
    assert world.condition("Ready")[0] == "True"
    world.nodes["b"] = node({PRODUCT: "H200"})
    world.settle()
    world.succeed(device=H200)
    assert world.status.devices_done == "2/2"
    world.edit(engine={"image": "vllm:0.0.1"})
    assert [device.name for device in world.status.devices] == ["h200"]
    world.nodes = {}
    world.edit(engine={"image": "vllm:0.0.2"})
    assert world.pod["nodeSelector"] == {PRODUCT: "H200"}  # The only pool is woken.
