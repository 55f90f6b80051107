"""Reduces a pod to the few facts that moetune needs of it. Their size is bounded."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Self

from moetune._base.schema import digest
from moetune._formats.arguments import Role
from moetune._formats.engines import ENGINES
from moetune._planning.server_args import OF_A_STEP
from moetune_operator._injection.backend_flag import why_no_flag
from moetune_operator._injection.mounts import MOUNT_ROOT, without_mounts
from moetune_operator._kube.workloads import Group, has_gpu
from moetune_operator._resource.model import Model
from moetune_operator._resource.names import (
    FILES_ANNOTATION,
    IGNORE_ANNOTATION,
    MODEL_ANNOTATION,
    Manifest,
)
from moetune_operator._servers.container import Server, read_server
from moetune_operator._servers.model_source import ModelSources
from moetune_operator._servers.placement import Placement
from moetune_operator._servers.shell_words import Budget

# Larger pods are left alone, since reading them would delay every other pod's admission.
_MAX_CONTAINERS, _MAX_VOLUMES, _MAX_SPEC_KIB = 32, 256, 256
TOO_LARGE = (
    f"the pod has over {_MAX_CONTAINERS} containers, {_MAX_VOLUMES} volumes, "
    f"or a spec of over {_MAX_SPEC_KIB} KiB."
)
_MAX_ANNOTATION_BYTES = 256 * 1024  # Kubernetes refuses a pod with more, keys included.
_MAX_SECRETS, _MAX_MOUNTS, _MAX_TEXT = 16, 32, 512
_NOT_OF_A_SERVER = (Role.PORT, Role.TOKEN_LIMIT, Role.FILE, *OF_A_STEP)
_OF_A_SERVER = tuple(role for role in Role if role not in _NOT_OF_A_SERVER)


def set_up_of(model: Model, flags: Sequence[str], variables: Mapping[str, str]) -> str:
    """Return a digest that is equal for servers which one run of the whole engine stands for."""
    return digest(str(model), model.revision, flags, variables, length=12)


@dataclass(frozen=True)
class ContainerFacts:
    name: str
    image: str
    server: Server = field(default_factory=Server)
    # By engine: what the container has of its own that ours would clash with.
    conflicts: Mapping[str, str] = field(default_factory=dict)
    sources: ModelSources = field(default_factory=ModelSources)
    has_gpu: bool = False
    pull_policy: str | None = None
    hub_name: str | None = None  # from the pod's annotation
    why_no_flag: str | None = "its command cannot be read"
    may_load_plugin: bool = False
    mount_paths: tuple[str, ...] | None = None  # None if it has too many to keep

    @property
    def identity(self) -> str:
        """A digest that is equal for servers that have the same model and flags."""
        args = self.server.args
        return digest(str(self.model), args and args.words(with_model=True), length=12)

    @property
    def layers_id(self) -> str | None:
        """A digest that is equal for servers with the same MoE layers, if all of that is known."""
        args, model = self.server.args, self.model
        if args is None or model is None or args.unknown(*_OF_A_SERVER):
            return None
        return set_up_of(model, args.words(), self.server.variables)

    @property
    def set_up(self) -> str | None:
        """Its `set_up_of`, if all of that is known."""
        args, model = self.server.args, self.model
        if not (args and model and self.layers_id) or args.unknown_of_step():
            return None
        return set_up_of(model, args.words(with_step=True), self.server.variables)

    @property
    def model(self) -> Model | None:
        """Where its model's config can be read, if that can be told."""
        args = self.server.args
        if self.hub_name:
            return self.sources.find(self.hub_name)
        if args is None or args.model is None:
            return None
        return self.sources.find(args.model, args.get(Role.REVISION) or None)


@dataclass(frozen=True)
class PodFacts:
    containers: tuple[ContainerFacts, ...]
    is_too_large: bool = False
    placement: Placement = field(default_factory=Placement)
    annotation_room: int = _MAX_ANNOTATION_BYTES  # the bytes that are left for ours
    pull_secrets: tuple[str, ...] = ()
    runtime_class: str | None = None

    @classmethod
    def of(cls, spec: Manifest, annotations: Mapping[str, str] | None = None) -> Self:
        """Read a pod's spec as it was before moetune mounted anything."""
        if _is_too_large(spec):
            first = spec["containers"][:_MAX_CONTAINERS]
            return cls(tuple(ContainerFacts(*_identity(each)) for each in first), is_too_large=True)
        others = {k: v for k, v in (annotations or {}).items() if k != FILES_ANNOTATION}
        used = sum(len(f"{key}{value}".encode(errors="replace")) for key, value in others.items())
        volumes, budget = {each["name"]: each for each in spec.get("volumes") or ()}, Budget()
        own = without_mounts(spec)["containers"]
        servers = [read_server(each, others, budget) for each in own]
        containers = (
            ContainerFacts(
                *_identity(each),
                server,
                _conflicts(each),
                ModelSources.of(each, volumes),
                has_gpu(each),
                each.get("imagePullPolicy"),
                others.get(MODEL_ANNOTATION, "").strip()[:_MAX_TEXT] or None,
                why_no_flag(each, server, others, budget),
                _may_load_plugin(each),
                _mount_paths(each),
            )
            for each, server in zip(own, servers, strict=True)
        )
        secrets = {each.get("name", "")[:_MAX_TEXT] for each in spec.get("imagePullSecrets") or ()}
        return cls(
            tuple(containers),
            placement=Placement.of(spec),
            annotation_room=_MAX_ANNOTATION_BYTES - used,
            pull_secrets=tuple(sorted(secrets - {""}))[:_MAX_SECRETS],
            runtime_class=spec.get("runtimeClassName"),
        )

    @property
    def serving(self) -> ContainerFacts:
        """The container that is most likely to serve."""
        return max(
            self.containers,
            key=lambda each: (each.server.is_launched, each.has_gpu, bool(each.server.args)),
        )

    def server_id(self, owner: str, group: Group | None) -> str:
        """Return a digest that is equal for pods that a policy takes for the same server.

        It leaves out the image, so that an upgrade keeps its job. A server whose spec does not
        tell all, or that has several pods, is told apart by its owner.
        """
        own, args = self.serving, self.serving.server.args
        if group or not (args and own.layers_id):
            return digest(group.name[:2] if group else owner, length=12)
        return digest(args.engine, own.layers_id, args.token_limit, length=12)

    def lands_on(self, selectors: tuple[dict[str, str], ...] | None) -> bool:
        """Return whether its node is sure to match one of the selectors. None matches any node."""
        if selectors is None:
            return True
        labels = self.placement.node_labels
        return any(selector.items() <= labels.items() for selector in selectors)


def is_ignored(annotations: Mapping[str, str]) -> bool:
    return annotations.get(IGNORE_ANNOTATION, "").strip().lower() == "true"


def _is_too_large(spec: Manifest) -> bool:
    return (
        len(spec["containers"]) + len(spec.get("initContainers", ())) > _MAX_CONTAINERS
        or len(spec.get("volumes", ())) > _MAX_VOLUMES
        or len(json.dumps(spec)) > _MAX_SPEC_KIB * 1024
    )


def _identity(container: Manifest) -> tuple[str, str]:
    return container["name"][:_MAX_TEXT], container.get("image", "")[:_MAX_TEXT]


def _may_load_plugin(container: Manifest) -> bool:
    lists = (each for each in container.get("env", ()) if each["name"] == "VLLM_PLUGINS")
    return all("moetune" in each.get("value", "").split(",") for each in lists)


def _mount_paths(container: Manifest) -> tuple[str, ...] | None:
    paths = tuple(each["mountPath"][:_MAX_TEXT] for each in container.get("volumeMounts", ()))
    return paths if len(paths) <= _MAX_MOUNTS else None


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
