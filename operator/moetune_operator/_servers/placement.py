"""Tells which nodes a server's pod can land on."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from moetune._base.schema import digest
from moetune_operator._kube.nodes import Node
from moetune_operator._resource.names import GPU_RESOURCES, Manifest
from moetune_operator._resource.selector import satisfies

_MAX_CHARACTERS = 8192  # of each part. A larger one is left out, as if it allowed any node.


@dataclass(frozen=True)
class Placement:
    selector: Mapping[str, str] = field(default_factory=dict)
    terms: tuple[list[Manifest], ...] = ()  # of the required affinity, of which one must hold
    tolerations: tuple[Manifest, ...] = ({"operator": "Exists"},)
    resources: frozenset[str] = frozenset()  # the GPU resources that it asks for

    @classmethod
    def of(cls, spec: Manifest) -> Self:
        affinity = (spec.get("affinity") or {}).get("nodeAffinity", {})
        required = affinity.get("requiredDuringSchedulingIgnoredDuringExecution", {})
        terms = required.get("nodeSelectorTerms", ())
        parts = {
            "selector": spec.get("nodeSelector") or {},
            "terms": tuple(term.get("matchExpressions", []) for term in terms),
            "tolerations": tuple(spec.get("tolerations") or ()),
        }
        limits = (each.get("resources", {}).get("limits", ()) for each in spec["containers"])
        resources = frozenset(name for each in limits for name in each if name in GPU_RESOURCES)
        small: Manifest = {k: v for k, v in parts.items() if len(json.dumps(v)) <= _MAX_CHARACTERS}
        return cls(**small, resources=resources)

    @property
    def node_labels(self) -> dict[str, str]:
        """The labels that the selector, or every term of the affinity, fixes."""
        fixed = [
            {
                (each["key"], each["values"][0])
                for each in term
                if each["operator"] == "In" and len(each.get("values", ())) == 1
            }
            for term in self.terms or ([],)
        ]
        return {**self.selector, **dict(sorted(set.intersection(*fixed)))}

    @property
    def identity(self) -> str:
        """A digest that a pod shares with its template, whatever tolerations Kubernetes adds."""
        own = [
            each
            for each in self.tolerations
            if not each.get("key", "").startswith(("node.kubernetes.io/", *GPU_RESOURCES))
        ]
        terms = [term for term in self.terms if term] if all(self.terms) else []
        return digest(self.selector, terms, own, sorted(self.resources), length=12)

    def fits(self, node: Node) -> bool:
        # Kubernetes may itself tolerate the taint of a resource that the pod asks for.
        taints = (taint for taint in node.taints if not taint.is_for_gpus)
        return (
            self.selector.items() <= node.labels.items()
            and any(all(satisfies(node.labels, e) for e in term) for term in self.terms or ([],))
            and all(taint.is_tolerated(self.tolerations) for taint in taints)
            and (not self.resources or node.resource is None or node.resource in self.resources)
        )

    def allows(self, labels: Mapping[str, str]) -> bool:
        """Return whether it may fit a node of which only these labels are known."""
        return all(labels.get(key, value) == value for key, value in self.selector.items()) and any(
            all(satisfies(labels, each) for each in term if each["key"] in labels)
            for term in self.terms or ([],)
        )
