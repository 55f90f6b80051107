"""Finds a cluster's GPU types from its nodes' labels."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from moetune._schema import digest
from moetune_operator._names import GPU_RESOURCE, Manifest, slug
from moetune_operator._spec import Device

# The most exact first. An instance type has one GPU type, though several may share it.
GPU_LABELS = (
    "nvidia.com/gpu.product",
    "cloud.google.com/gke-accelerator",
    "karpenter.k8s.aws/instance-gpu-name",
    "eks.amazonaws.com/instance-gpu-name",
    "node.kubernetes.io/instance-type",
)


@dataclass(frozen=True)
class Node:
    labels: Mapping[str, str]
    has_gpu: bool

    @classmethod
    def of(cls, body: Manifest) -> "Node":
        gpus = body.get("status", {}).get("allocatable", {}).get(GPU_RESOURCE, "0")
        return cls(dict(body["metadata"].get("labels", {})), str(gpus) != "0")

    def matches(self, device: Device) -> bool:
        return device.node_selector.items() <= self.labels.items()


def discover(nodes: Iterable[Node]) -> list[Device]:
    found = set()
    for node in nodes:
        label = next((label for label in GPU_LABELS if node.labels.get(label)), None)
        # A slice of a GPU has the whole card's name, and its timings would mislead.
        if node.has_gpu and label and not _is_slice(node.labels[label]):
            found.add((label, node.labels[label]))
    devices: dict[str, Device] = {}
    for label, value in sorted(found):
        name = slug(value, 54)
        if name in devices:
            name += "-" + digest(label, value, length=8)
        devices[name] = Device(name=name, node_selector={label: value})
    return sorted(devices.values(), key=lambda device: device.name)


def _is_slice(product: str) -> bool:
    return product.endswith("-SHARED") or "-MIG-" in product
