"""Keeps the cluster's nodes in memory, and tells how much each change matters."""

from collections import Counter
from enum import Enum, auto

from moetune_operator._kube.nodes import Node


class NodeChange(Enum):
    NONE = auto()
    CAPACITY = auto()  # One more or one fewer of a known kind, which matters to waiting jobs only.
    KINDS = auto()  # A kind of node appeared or disappeared, which matters to every job.


class NodeCache:
    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self._kinds: Counter[object] = Counter()

    def set(self, name: str, node: Node | None) -> NodeChange:
        """Store a node, or remove it if `node` is None."""
        if (old := self.nodes.pop(name, None)) is not None:
            self._kinds[old.kind] -= 1
        if node is not None:
            self.nodes[name] = node
            self._kinds[node.kind] += 1
        if node == old:
            return NodeChange.NONE
        appeared = node and self._kinds[node.kind] == 1 and (not old or old.kind != node.kind)
        disappeared = old and not self._kinds[old.kind]
        return NodeChange.KINDS if appeared or disappeared else NodeChange.CAPACITY
