"""Fills in what a job does not set from the server that it follows. It has no side effects."""

import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import ValidationError

from moetune._base.errors import MoetuneError
from moetune._base.schema import explain
from moetune._formats.arguments import Role
from moetune._formats.engine import Feature
from moetune._formats.engines import ENGINES
from moetune._kernel.serving import Overrides
from moetune._planning.server_args import ServerArgs
from moetune_operator._injection.inject import annotations_of
from moetune_operator._injection.pod_facts import ContainerFacts, PodFacts, describing, set_up_of
from moetune_operator._jobs.observe.serving_pods import ServingPod
from moetune_operator._kube.nodes import Node
from moetune_operator._kube.workloads import Workload, as_created, serving_image, templates
from moetune_operator._resource.names import ARGS_ANNOTATION, MODEL_ANNOTATION, Manifest
from moetune_operator._resource.spec import Spec
from moetune_operator._resource.status import TunedFor
from moetune_operator._runtime.settings import Settings
from moetune_operator._servers.config_maps import ConfigMaps
from moetune_operator._servers.container import Server
from moetune_operator._servers.model_source import ModelSources
from moetune_operator._servers.placement import Placement
from moetune_operator._tasks.pod_specs import gpu_tolerations

_MAX_LAYOUTS = 8


class UnknownServerError(MoetuneError):
    """The server does not show enough of itself to be tuned."""


@dataclass(frozen=True)
class Followed:
    """A server's pods, or its pod templates."""

    pods: Sequence[PodFacts]
    containers: Sequence[ContainerFacts]  # that serve. The first gives the model and the image.


@dataclass(frozen=True)
class Target:
    """The spec to tune, with what the server adds to it."""

    spec: Spec
    pull_secrets: tuple[str, ...] = ()
    new_digest: str | None = None
    layouts: tuple[ServerArgs, ...] = ()  # for each of the spec's parallelisms, if they are known
    variables: Mapping[str, str] = field(default_factory=dict)
    placements: tuple[Placement, ...] = ()
    sources: ModelSources = field(default_factory=ModelSources)  # in which to find a draft model

    @property
    def set_ups(self) -> tuple[str, ...]:
        model, layouts = self.spec.model, self.layouts
        flags = (each.for_tuner() for each in layouts)
        return tuple(dict.fromkeys(set_up_of(model, f, self.variables) for f in flags if model))

    @property
    def token_limit(self) -> int | None:
        limits = [each.token_limit for each in self.layouts]
        return max(filter(None, limits)) if limits and all(limits) else None

    def with_image(self, image: str) -> "Target":
        """Return the target as it will be once its servers run another image."""
        engine = self.spec.engine.model_copy(update={"image": image, "aliases": ()})
        spec = self.spec.model_copy(update={"engine": engine, "pin": {}})
        return replace(self, spec=spec, new_digest=None)

    @property
    def tuned_for(self) -> TunedFor | None:
        args = tuple(map(_text_of, self.layouts))
        return TunedFor(args=args, variables=dict(self.variables) or None) if args else None


def _text_of(args: ServerArgs) -> str:
    return shlex.join(args.words(with_model=True, with_step=True))


def follow_workload(
    body: Manifest, container: str | None, pods: Sequence[ServingPod], config_maps: ConfigMaps
) -> Followed:
    """Read a workload's pod templates, the leader's first. Its `pods` add what their logs say."""
    image = serving_image(body, container)
    notes = describing(annotations_of(body))
    facts = [
        PodFacts.of(as_created(each["spec"], body), annotations_of(each) | notes, config_maps)
        for each in templates(body).values()
    ]
    named = [c for pod in facts for c in pod.containers if container in (None, c.name)]
    serving = [each for each in named if each.image == image] or [ContainerFacts("", image)]
    own = max(serving, key=lambda each: each.server.is_launched)
    workload: Workload = body["kind"], body["metadata"]["name"]
    for pod in sorted(pods, key=lambda pod: pod.created, reverse=True):
        every = filter(None, [*pod.facts.containers, pod.configured])
        same = any((c.image, c.server) == (image, own.server) for c in every)
        if pod.workload == workload and same and (args := pod.logged_args):
            return Followed(facts, [replace(own, server=own.server.filled_from(args))])
    return Followed(facts, [own])


def follow_pods(pods: Sequence[ServingPod]) -> Followed:
    """Read the commonest server among the pods, in each of its layouts."""
    by_age = sorted(pods, key=lambda pod: (pod.created, pod.name))
    servers = [pod for pod in by_age if pod.serving.server.args] or by_age
    if not servers:
        raise UnknownServerError("No pod with a GPU matches podSelector.")
    tunable = [pod for pod in servers if not pod.serving.server.is_batched] or servers
    readable = [pod for pod in tunable if pod.serving.model] or tunable
    ((commonest, _),) = Counter(_kind(pod.serving) for pod in readable).most_common(1)
    alike = [pod for pod in reversed(readable) if _kind(pod.serving) == commonest]
    return Followed([pod.facts for pod in alike], [pod.serving for pod in alike])


def _kind(container: ContainerFacts) -> object:
    """Return a value that is equal for servers that one tuning can be for."""
    args = container.server.args
    flags = args and (args.engine, args.overrides(), args.moe_backend, args.adapters())
    return str(container.model), flags, args and str(args.layer_flags.model_dump(exclude={"draft"}))


def resolve(
    spec: Spec,
    followed: Followed | None,
    nodes: Sequence[Node],
    before: TunedFor | None,
    settings: Settings,
) -> Target:
    """Return the target. A field that the job sets wins over the server's."""
    containers = list(followed.containers if followed else [ContainerFacts("", spec.engine.image)])
    if spec.engine.args:
        args = ServerArgs.of_command(spec.engine.args, spec.engine.name)
        args = args if args.model or not (own := containers[0].server.args) else _named(args, own)
        server = Server(args.with_variables(containers[0].server.variables), is_launched=True)
        containers = [replace(containers[0], server=server)]
    main, layouts = containers[0], _layouts(spec, containers, before)
    if spec.model is None:
        has_layout = bool(layouts) or "parallelism" in spec.model_fields_set
        check_known(main, has_layout=has_layout, has_job=not spec.server)
    changes = {"engine": _engine(spec, main), "model": spec.model or main.model}
    changes |= _from_layouts(spec, layouts) if layouts else {}
    changes |= {"pod": _pod(spec, followed, nodes, settings)} if followed else {}
    try:
        resolved = Spec.model_validate(dict(spec) | changes)
    except ValidationError as error:
        raise UnknownServerError(f"The server cannot be tuned: {explain(error)}.") from None
    if resolved.options.verify and not layouts:
        layouts = _described(resolved)
    if resolved.serving.moe_backend != "auto":
        backend = {Role.MOE_BACKEND: resolved.serving.moe_backend}
        layouts = [each.with_values(backend) for each in layouts]
    pods = followed.pods if followed else ()
    return Target(
        resolved,
        tuple(sorted({name for pod in pods for name in pod.pull_secrets})),
        layouts=tuple(layouts),
        variables=main.server.variables,
        placements=tuple(pod.placement for pod in pods),
        sources=main.sources,
    )


def _described(spec: Spec) -> list[ServerArgs]:
    """Return the arguments of the servers that a job's own fields describe."""
    if spec.model is None or spec.model.shape:
        return []
    types = {Role.DTYPE: spec.serving.dtype, Role.QUANTIZATION: spec.serving.quantization}
    args = ServerArgs(spec.engine.name).with_values({r: t for r, t in types.items() if t != "auto"})
    return [args.with_parallelism(each) for each in spec.parallelism]


def _named(args: ServerArgs, like: ServerArgs) -> ServerArgs:
    return args.with_values({Role.MODEL: like.model}) if like.model else args


def _layouts(
    spec: Spec, containers: Sequence[ContainerFacts], before: TunedFor | None
) -> list[ServerArgs]:
    every = [args for each in containers if (args := each.server.args)]
    if not (spec.tuning.verify or spec.apply.backend or spec.apply.plugin):
        every = [args.without(Role.STEP) for args in every]  # A change of these needs no tuning.
    if "parallelism" in spec.model_fields_set and containers[0].server.is_launched:
        return [every[0].with_parallelism(each) for each in spec.parallelism]
    by_words = {
        each.words(with_model=True, with_step=True): each for each in every if each.parallelism()
    }
    layouts = [by_words[words] for words in sorted(by_words)][:_MAX_LAYOUTS]
    if layouts and before and spec.pod_selector and not spec.workload_ref:
        # While a layout's pods are gone or being replaced, its files are kept.
        earlier = [ServerArgs.parse(layouts[0].engine, shlex.split(text)) for text in before.args]
        return earlier if set(map(_text_of, layouts)) < set(before.args) else layouts
    return layouts


def check_known(main: ContainerFacts, *, has_layout: bool, has_job: bool) -> None:
    """`has_job` says that the user has written a job, and so can set its fields."""
    args = main.server.args
    cure = f"Give its workload the annotation {ARGS_ANNOTATION}"
    cure += ", or set spec.engine.args." if has_job else "."
    if not has_layout:
        known = args is not None and main.server.is_launched and args.is_complete
        what = args.unknown()[0] if args and known and args.unknown() else "arguments"
        raise UnknownServerError(f"The server's {what} cannot be told. {cure}")
    if main.model is None:
        where = (
            f"is at {args.model}, which is on no claim" if args and args.model else "is not named"
        )
        raise UnknownServerError(
            f"The server's model {where}. Give its workload the annotation {MODEL_ANNOTATION} "
            f"with its hub name{', or set spec.model' * has_job}."
        )


def _engine(spec: Spec, main: ContainerFacts) -> Manifest:
    own = spec.engine
    engine = own.model_dump(exclude_defaults=True, exclude={"args"})
    if main.server.args and (main.server.is_launched or spec.model is None):
        engine["name"] = main.server.args.engine
    return {"image": main.image, "pullPolicy": main.pull_policy} | engine


def _from_layouts(spec: Spec, layouts: Sequence[ServerArgs]) -> dict[str, Any]:
    first = layouts[0]
    serving = {"moeBackend": first.moe_backend or "auto"}
    # An inline shape has types of its own.
    types = Overrides() if spec.model and spec.model.shape else first.overrides()
    changes: dict[str, Any] = {
        "parallelism": tuple(dict.fromkeys(each.parallelism() for each in layouts)),
        "serving": serving | types.model_dump() | spec.serving.model_dump(exclude_defaults=True),
    }
    adapters = Feature.LORA in ENGINES[first.engine].features and first.adapters()
    if adapters and not spec.lora:
        changes["lora"] = {"maxLoras": adapters[0], "ranks": adapters[1:]}
    return changes


def _pod(spec: Spec, followed: Followed, nodes: Sequence[Node], settings: Settings) -> Manifest:
    """Return the pod settings, with what the tuner needs to run on the server's nodes."""
    placements = [pod.placement for pod in followed.pods]
    usable = [node for node in nodes if node.resource and any(p.fits(node) for p in placements)]
    taints = sorted({taint for node in usable for taint in node.taints})
    own = [each.manifest() for each in spec.pod.tolerations]
    tolerated = gpu_tolerations(spec, settings)
    needed = [taint._asdict() for taint in taints if not taint.is_tolerated(tolerated)]
    runtime = spec.pod.runtime_class_name or followed.pods[0].runtime_class
    return spec.pod.manifest() | {"tolerations": [*own, *needed][:32], "runtimeClassName": runtime}
