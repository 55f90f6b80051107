"""Finds a cluster's GPU types from its nodes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from moetune._base.schema import digest
from moetune_operator._resource.names import GPU_RESOURCES, GpuResource, Manifest, slug
from moetune_operator._resource.spec import Device
from moetune_operator._resource.status import LeftOut

# The labels that name a node's GPU type, the most exact first.
GPU_LABELS = (
    "nvidia.com/gpu.product",
    "amd.com/gpu.product-name",
    "cloud.google.com/gke-accelerator",
    "karpenter.k8s.aws/instance-gpu-name",
    "eks.amazonaws.com/instance-gpu-name",
)
_INSTANCE_TYPE = "node.kubernetes.io/instance-type"  # has one GPU type, which others may share
# Labels that tell of MIG or time-slicing, with the values that mean a whole GPU.
_SLICING = {
    "nvidia.com/gpu.sharing-strategy": ("none",),
    "nvidia.com/gpu.replicas": ("0", "1"),
    "cloud.google.com/gke-gpu-sharing-strategy": (),
    "cloud.google.com/gke-gpu-partition-size": (),
}
# These come and go with a node's life, and say nothing of who may use it.
_PASSING_TAINTS = (
    *("node.kubernetes.io/", "node.cloudprovider.kubernetes.io/", "node.cilium.io/"),
    *("karpenter.sh/", "ToBeDeletedByClusterAutoscaler"),
)
Label = tuple[str, str]


class Taint(NamedTuple):
    key: str
    value: str
    effect: str

    @property
    def is_for_gpus(self) -> bool:
        return self.key in GPU_RESOURCES

    def is_tolerated(self, tolerations: Iterable[Manifest]) -> bool:
        return any(
            each.get("key", "") in ("", self.key)
            and each.get("effect", "") in ("", self.effect)
            and (each.get("operator") == "Exists" or each.get("value", "") == self.value)
            for each in tolerations
        )


@dataclass(frozen=True)
class Node:
    labels: Mapping[str, str]
    resource: GpuResource | None = None
    taints: tuple[Taint, ...] = ()
    gpus: int = 0
    is_cordoned: bool = False

    @classmethod
    def of(cls, body: Manifest) -> "Node":
        offers = body.get("status", {}).get("allocatable", {})
        taints = (
            Taint(taint["key"], taint.get("value", ""), taint["effect"])
            for taint in body.get("spec", {}).get("taints", ())
            if taint["effect"] != "PreferNoSchedule"
            and not taint["key"].startswith(_PASSING_TAINTS)
        )
        resource = next((name for name in GPU_RESOURCES if str(offers.get(name, 0)) != "0"), None)
        labels, is_cordoned = (
            body["metadata"].get("labels", {}),
            body.get("spec", {}).get("unschedulable", False),
        )
        return cls(dict(labels), resource, tuple(taints), gpu_count(offers), is_cordoned)

    @property
    def gpu_type(self) -> Label | None:
        keys = (*GPU_LABELS, _INSTANCE_TYPE) if self.resource else GPU_LABELS
        return next(((key, self.labels[key]) for key in keys if self.labels.get(key)), None)

    @property
    def gpu_name(self) -> str:
        """About what its GPUs call themselves, if NVIDIA's label tells that."""
        product = self.labels.get(GPU_LABELS[0], "")
        return product.removesuffix("-SHARED").partition("-MIG-")[0].replace("-", " ")

    @property
    def slicing(self) -> Label | None:
        """The label that shows that the node's GPUs are divided, if they are."""
        product = self.labels.get(GPU_LABELS[0], "")
        if product.endswith("-SHARED") or "-MIG-" in product:
            return GPU_LABELS[0], product
        found = ((key, self.labels[key]) for key in _SLICING if self.labels.get(key))
        return next(((key, value) for key, value in found if value not in _SLICING[key]), None)

    @property
    def kind(self) -> object:
        """The part of a node that `discover` depends on."""
        return self.gpu_type, self.resource, self.slicing, self.taints

    def matches(self, device: Device) -> bool:
        return device.node_selector.items() <= self.labels.items()

    def skip_reason(self, tolerations: Sequence[Manifest]) -> str | None:
        if self.slicing:
            return sliced(self.slicing)
        if self.resource is None:
            return f"its nodes offer no {' or '.join(GPU_RESOURCES)}"
        if taint := next((t for t in self.taints if not t.is_tolerated(tolerations)), None):
            text = f"{taint.key}={taint.value}".rstrip("=")
            return f"its nodes have the taint {text}, which is not in pod.tolerations"
        return None


def gpu_count(amounts: Manifest) -> int:
    # Kubernetes writes a whole number of GPUs in digits alone, or 1000 as 1k.
    texts = (str(amounts.get(name, 0)).replace("k", "000")[:6] for name in GPU_RESOURCES)
    return sum(int(text) for text in texts if text.isdecimal())


def sliced(label: Label) -> str:
    return f"its GPUs are MIG or time-sliced ({'='.join(label)}), so timings would mislead"


def discover(
    nodes: Iterable[Node], tolerations: Sequence[Manifest] = (), taken: Iterable[Device] = ()
) -> tuple[list[Device], list[LeftOut]]:
    """Return the GPU types to tune and those to leave out, apart from the `taken` ones."""
    known = list(taken)
    skip_reasons: dict[Label, set[str | None]] = {}
    for node in nodes:
        if (label := node.gpu_type) and not any(map(node.matches, known)):
            skip_reasons.setdefault(label, set()).add(node.skip_reason(tolerations))
    names = {device.name for device in known}
    devices, left_out = [], []
    for (key, value), reasons in sorted(skip_reasons.items(), key=lambda item: item[0]):
        name = slug(value, 54)
        if name in names:
            name += "-" + digest(key, value, length=8)
        names.add(name)
        if None in reasons:
            devices.append(Device(name=name, node_selector={key: value}))
        else:
            left_out.append(LeftOut(name=name, reason=min(filter(None, reasons))))
    return sorted(devices, key=lambda device: device.name), left_out


def resource_of(device: Device, nodes: Iterable[Node]) -> GpuResource:
    offered = {node.resource for node in nodes if node.resource and node.matches(device)}
    is_amd = any("amd.com/" in key for key in device.node_selector)
    return device.resource or max(offered, default=GPU_RESOURCES[is_amd])


def slices_among(device: Device, nodes: Iterable[Node]) -> list[Label]:
    """Return the labels of the device's sliced nodes, which its tuning pod must avoid."""
    labels = (node.slicing for node in nodes if node.matches(device))
    return [] if device.allow_sliced else sorted(set(filter(None, labels)))
