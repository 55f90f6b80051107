"""Reduces a pod to the few facts that decide which files it gets. Their size is bounded."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Self

from moetune._formats.engines import ENGINES
from moetune_operator._injection.mounts import MOUNT_ROOT, without_mounts
from moetune_operator._injection.server_flags import ServerFlags
from moetune_operator._resource.names import FILES_ANNOTATION, Manifest

# Larger pods are left alone, since reading them would delay every other pod's admission.
_MAX_CONTAINERS, _MAX_VOLUMES, _MAX_SPEC_KIB = 32, 256, 256
TOO_LARGE = (
    f"the pod has over {_MAX_CONTAINERS} containers, {_MAX_VOLUMES} volumes, "
    f"or a spec of over {_MAX_SPEC_KIB} KiB."
)
_MAX_ANNOTATION_BYTES = 256 * 1024  # Kubernetes refuses a pod with more, keys included.
_MAX_LABELS, _MAX_TEXT = 64, 512


@dataclass(frozen=True)
class ContainerFacts:
    name: str
    image: str
    flags: ServerFlags = field(default_factory=ServerFlags)
    # By engine: what the container has of its own that ours would clash with.
    conflicts: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class PodFacts:
    containers: tuple[ContainerFacts, ...]
    is_too_large: bool = False
    node_labels: Mapping[str, str] = field(default_factory=dict)  # that its node must have
    annotation_room: int = _MAX_ANNOTATION_BYTES  # the bytes that are left for ours

    @classmethod
    def of(cls, spec: Manifest, annotations: Mapping[str, str] | None = None) -> Self:
        """Read a pod's spec as it was before moetune mounted anything."""
        if _is_too_large(spec):
            first = spec["containers"][:_MAX_CONTAINERS]
            return cls(tuple(ContainerFacts(*_identity(each)) for each in first), is_too_large=True)
        others = {k: v for k, v in (annotations or {}).items() if k != FILES_ANNOTATION}
        used = sum(len(f"{key}{value}".encode(errors="replace")) for key, value in others.items())
        containers = (
            ContainerFacts(*_identity(each), ServerFlags.of(each), _conflicts(each))
            for each in without_mounts(spec)["containers"]
        )
        return cls(tuple(containers), False, _node_labels(spec), _MAX_ANNOTATION_BYTES - used)

    def lands_on(self, selectors: tuple[dict[str, str], ...] | None) -> bool:
        """Return whether its node is sure to match one of the selectors. None matches any node."""
        return selectors is None or any(s.items() <= self.node_labels.items() for s in selectors)


def _is_too_large(spec: Manifest) -> bool:
    return (
        len(spec["containers"]) + len(spec.get("initContainers", ())) > _MAX_CONTAINERS
        or len(spec.get("volumes", ())) > _MAX_VOLUMES
        or len(json.dumps(spec)) > _MAX_SPEC_KIB * 1024
    )


def _identity(container: Manifest) -> tuple[str, str]:
    return container["name"][:_MAX_TEXT], container.get("image", "")[:_MAX_TEXT]


def _conflicts(container: Manifest) -> dict[str, str]:
    variables = {variable["name"] for variable in container.get("env", ())}
    paths = [PurePosixPath(each["mountPath"]) for each in container.get("volumeMounts", ())]
    paths += [PurePosixPath(each["devicePath"]) for each in container.get("volumeDevices", ())]
    conflicts = {}
    for name, engine in ENGINES.items():
        ours = PurePosixPath(MOUNT_ROOT, name)
        # A mount inside another, read-only one would keep the container from starting.
        nested = (path for path in paths if path.is_relative_to(ours) or ours.is_relative_to(path))
        if engine.folder_variable in variables:
            conflicts[name] = f"it sets {engine.folder_variable} itself."
        elif path := next(nested, None):
            conflicts[name] = f"it has a mount of its own at {str(path)[:_MAX_TEXT]}."
    return conflicts


def _node_labels(spec: Manifest) -> dict[str, str]:
    """Return the labels that the node selector, or every term of the required affinity, fixes."""
    affinity = spec.get("affinity", {}).get("nodeAffinity", {})
    required = affinity.get("requiredDuringSchedulingIgnoredDuringExecution", {})
    terms = [
        {
            (each["key"], each["values"][0])
            for each in term.get("matchExpressions", ())
            if each["operator"] == "In" and len(each.get("values", ())) == 1
        }
        for term in required.get("nodeSelectorTerms") or [{}]
    ]
    labels = [*spec.get("nodeSelector", {}).items(), *sorted(set.intersection(*terms))]
    return {key[:_MAX_TEXT]: value[:_MAX_TEXT] for key, value in labels[:_MAX_LABELS]}
