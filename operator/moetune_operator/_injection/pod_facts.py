"""Reduces a pod to the few facts that moetune needs of it. Their size is bounded."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import PurePosixPath
from typing import Self

from moetune._base.schema import digest
from moetune._formats.arguments import Role
from moetune._formats.engines import ENGINES
from moetune._planning.server_args import OF_A_POD, OF_A_STEP
from moetune_operator._injection.backend_flag import why_no_flag
from moetune_operator._injection.mounts import MOUNT_ROOT, without_mounts
from moetune_operator._kube.nodes import gpu_count
from moetune_operator._kube.workloads import Group, has_gpu
from moetune_operator._resource.model import Model
from moetune_operator._resource.names import (
    ARGS_ANNOTATION,
    FILES_ANNOTATION,
    IGNORE_ANNOTATION,
    MODEL_ANNOTATION,
    Manifest,
)
from moetune_operator._servers.config_maps import ConfigMaps, Surroundings
from moetune_operator._servers.container import MAX_ANNOTATION, Server, read_server
from moetune_operator._servers.model_source import ModelSources, stored_model
from moetune_operator._servers.placement import Placement
from moetune_operator._servers.shell_state import Budget

# Larger pods are left alone, since reading them would delay every other pod's admission.
_MAX_CONTAINERS, _MAX_VOLUMES, _MAX_SPEC_KIB = 32, 256, 256
_MOUNTS = ("volumeMounts", "volumeDevices")
TOO_LARGE = (
    f"the pod has over {_MAX_CONTAINERS} containers, {_MAX_VOLUMES} volumes or mounts, "
    f"or a spec of over {_MAX_SPEC_KIB} KiB."
)
_MAX_ANNOTATION_BYTES = 256 * 1024  # Kubernetes refuses a pod with more, keys included.
_MAX_SECRETS, _MAX_CONFIG_MAPS, _MAX_MOUNTS, _MAX_TEXT = 16, 8, 32, 512
_NOT_OF_A_SERVER = (*OF_A_POD, Role.PHASE, Role.TOKEN_LIMIT, Role.FILE, *OF_A_STEP)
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
    why_no_flag: str | None = "its command cannot be read"
    mount_paths: tuple[str, ...] | None = None  # None if it has too many to keep
    gpus: int = 0  # by its limits
    hub_name: str | None = None  # from the pod's annotation

    @property
    def identity(self) -> str:
        """A digest that is equal for servers that have the same model and flags."""
        args = self.server.args
        return digest(str(self.model), args and args.words(with_model=True), length=12)

    @cached_property
    def layers_id(self) -> str | None:
        """A digest that is equal for servers with the same MoE layers, if all of that is known."""
        args, model = self.server.args, self.model
        if args is None or model is None or args.unknown(*_OF_A_SERVER):
            return None
        return set_up_of(model, args.words(), self.server.variables)

    def under(self, annotations: Mapping[str, str]) -> Self:
        """Return the facts with what the annotations of a pod or its workload say of a server."""
        given = describing(annotations)
        new = replace(self, hub_name=given.get(MODEL_ANNOTATION, "")[:_MAX_TEXT] or self.hub_name)
        if text := given.get(ARGS_ANNOTATION):
            why = "its arguments come from an annotation"
            return replace(new, server=self.server.annotated(text), why_no_flag=why)
        return new

    @cached_property
    def set_up(self) -> str | None:
        """Its `set_up_of`, if all of that is known."""
        args, model = self.server.args, self.model
        if not (args and model and self.layers_id) or args.unknown_of_step():
            return None
        if None in args.variables.values():
            return None
        return set_up_of(model, args.words(with_step=True), self.server.variables)

    @cached_property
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
    def of(
        cls,
        spec: Manifest,
        annotations: Mapping[str, str] | None = None,
        config_maps: ConfigMaps = lambda name: None,
    ) -> Self:
        """Read a pod's spec as it was before moetune mounted anything."""
        if _is_too_large(spec):
            first = spec["containers"][:_MAX_CONTAINERS]
            return cls(tuple(ContainerFacts(*_identity(each)) for each in first), is_too_large=True)
        others = {k: v for k, v in (annotations or {}).items() if k != FILES_ANNOTATION}
        used = sum(len(f"{key}{value}".encode(errors="replace")) for key, value in others.items())
        volumes, budget = {each["name"]: each for each in spec.get("volumes") or ()}, Budget()
        own, around = without_mounts(spec)["containers"], Surroundings(volumes, _a_few(config_maps))
        servers = [read_server(each, budget, around) for each in own]
        stored = stored_model(spec, others)
        containers = (
            ContainerFacts(
                *_identity(each),
                server,
                _conflicts(each, server),
                ModelSources.of(each, volumes, stored),
                has_gpu(each),
                each.get("imagePullPolicy"),
                why_no_flag(each, server, budget),
                _mount_paths(each),
                gpu_count(each.get("resources", {}).get("limits") or {}),
            ).under(others)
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
    def nodes(self) -> int | None:
        """The pods that run its server together. None if that may be several, but is not known."""
        args = self.serving.server.args
        return args.nodes if args else 1

    @property
    def spans_nodes(self) -> bool:
        return self.nodes != 1

    @property
    def serving(self) -> ContainerFacts:
        """The container that is most likely to serve."""
        return max(
            self.containers,
            key=lambda each: (each.server.is_launched, each.has_gpu, bool(each.server.args)),
        )

    def server_id(self, owner: str, group: Group | None) -> str:
        """Return a digest that is equal for pods that a policy takes for the same server.

        It leaves out the image, so that an upgrade keeps its job. A server that cannot be read
        from its pod alone, or that has several pods, is told apart by its owner.
        """
        own, args = self.serving, self.serving.server.args
        if group or not (args and own.layers_id):
            return digest(group.name[:2] if group else owner, length=12)
        phase = filter(None, [args.phase])
        return digest(args.engine, own.layers_id, args.token_limit, *phase, length=12)

    def lands_on(self, selectors: tuple[dict[str, str], ...] | None) -> bool:
        """Return whether its node is sure to match one of the selectors. None matches any node."""
        if selectors is None:
            return True
        labels = self.placement.node_labels
        return any(selector.items() <= labels.items() for selector in selectors)


def is_ignored(annotations: Mapping[str, str]) -> bool:
    return annotations.get(IGNORE_ANNOTATION, "").strip().lower() == "true"


def describing(annotations: Mapping[str, str] | None) -> dict[str, str]:
    """Return the annotations by which a user describes a server."""
    names = ARGS_ANNOTATION, MODEL_ANNOTATION
    given = {name: str((annotations or {}).get(name) or "").strip() for name in names}
    return {name: text[: MAX_ANNOTATION + 1] for name, text in given.items() if text}


def _a_few(config_maps: ConfigMaps) -> ConfigMaps:
    left = iter(range(_MAX_CONFIG_MAPS))
    return cache(lambda name: None if next(left, None) is None else config_maps(name))


def _is_too_large(spec: Manifest) -> bool:
    return (
        len(spec["containers"]) + len(spec.get("initContainers", ())) > _MAX_CONTAINERS
        or len(spec.get("volumes", ())) > _MAX_VOLUMES
        or sum(len(c.get(key) or ()) for c in spec["containers"] for key in _MOUNTS) > _MAX_VOLUMES
        or len(json.dumps(spec)) > _MAX_SPEC_KIB * 1024
    )


def _identity(container: Manifest) -> tuple[str, str]:
    return container["name"][:_MAX_TEXT], container.get("image", "")[:_MAX_TEXT]


def _mount_paths(container: Manifest) -> tuple[str, ...] | None:
    paths = tuple(each["mountPath"][:_MAX_TEXT] for each in container.get("volumeMounts", ()))
    return paths if len(paths) <= _MAX_MOUNTS else None


def _conflicts(container: Manifest, server: Server) -> dict[str, str]:
    paths = [PurePosixPath(each["mountPath"]) for each in container.get("volumeMounts", ())]
    paths += [PurePosixPath(each["devicePath"]) for each in container.get("volumeDevices", ())]
    conflicts = {}
    for name, engine in ENGINES.items():
        ours = PurePosixPath(MOUNT_ROOT, name)
        # A mount inside another, read-only one would keep the container from starting.
        nested = (path for path in paths if path.is_relative_to(ours) or ours.is_relative_to(path))
        if engine.folder_variable in server.blocking:
            conflicts[name] = f"it sets {engine.folder_variable} itself."
        elif path := next(nested, None):
            conflicts[name] = f"it has a mount of its own at {str(path)[:_MAX_TEXT]}."
    return conflicts
