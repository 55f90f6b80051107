"""Tells whether a new pod would find GPUs, from what the cluster's pods hold and wait for."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from moetune_operator._kube.nodes import Node, gpu_count
from moetune_operator._kube.workloads import owner_name
from moetune_operator._resource.names import Manifest
from moetune_operator._servers.placement import Placement


@dataclass(frozen=True)
class GpuRequest:
    gpus: int
    node: str = ""
    placement: Placement | None = None  # only of a pending pod
    owner: tuple[str, str] | None = None  # likewise, with its namespace

    @classmethod
    def of(cls, pod: Manifest) -> Self | None:
        """Return None for a pod that has ended, is being deleted or asks for no GPU."""
        metadata, spec = pod["metadata"], pod["spec"]
        resources = [each.get("resources", {}) for each in spec["containers"]]
        # A claim does not show how many devices it stands for.
        gpus = sum(gpu_count(each.get("limits", {})) or "claims" in each for each in resources)
        has_ended = pod.get("status", {}).get("phase") in ("Succeeded", "Failed")
        if not gpus or has_ended or "deletionTimestamp" in metadata:
            return None
        if node := spec.get("nodeName"):
            return cls(gpus, node)
        return cls(gpus, "", Placement.of(spec), (metadata["namespace"], owner_name(pod)))


class Room:
    def __init__(self, requests: Mapping[str, GpuRequest], nodes: Mapping[str, Node]) -> None:
        """`requests` are by the pod's UID, by which the methods take pods too."""
        self._requests, self._nodes = requests, nodes

    def is_contested(self, name: str, pods: list[str], owner: tuple[str, str]) -> bool:
        """Return whether another owner's pending pod could take these pods' GPUs on a node."""
        node, freed = self._nodes.get(name), sum(map(self._gpus, pods))
        if node is None or not freed:
            return False
        most = max(node.gpus - self._taken[name], 0) + freed
        return any(
            each.owner != owner and each.gpus <= most and each.placement.fits(node)
            for each in self._requests.values()
            if each.placement
        )

    def has_spare(self, pod: str, placement: Placement) -> bool:
        """Return whether one more pod like this one would find GPUs."""
        return any(
            node.gpus - self._taken[name] >= self._gpus(pod) and self.takes(name, placement)
            for name, node in self._nodes.items()
        )

    def takes(self, name: str, placement: Placement) -> bool:
        node = self._nodes.get(name)
        return node is None or (not node.is_cordoned and placement.fits(node))

    def _gpus(self, pod: str) -> int:
        return request.gpus if (request := self._requests.get(pod)) else 0

    @cached_property
    def _taken(self) -> Counter[str]:
        taken = Counter[str]()
        for each in self._requests.values():
            taken[each.node] += each.gpus
        return taken
