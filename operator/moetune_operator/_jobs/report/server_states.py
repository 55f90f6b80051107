"""Tells the state of each of a job's servers, with its reason. It has no side effects."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import get_args

from moetune._base.errors import DenseModelError, MoetuneError, NothingToTuneError
from moetune._formats.engines import ENGINES, EngineName
from moetune._kernel.candidate import TRITON
from moetune._kernel.shape import Shape
from moetune._planning.sharding import shard
from moetune._records.result import Result, backend_warning
from moetune_operator._injection.inject import backend_for, group_identity, mount_for, why_no_plugin
from moetune_operator._injection.layouts import layouts_of, mismatch
from moetune_operator._injection.mounts import MOUNT_ROOT
from moetune_operator._injection.pod_facts import ContainerFacts
from moetune_operator._jobs.observe.serving_pods import ServingPod
from moetune_operator._jobs.publish.pod_files import PodFiles
from moetune_operator._jobs.tune.plans import JobPlan, ModelPlan, Plans
from moetune_operator._resource.names import (
    ARGS_ANNOTATION,
    BACKEND_KEY,
    MODEL_ANNOTATION,
    is_plugin_key,
)
from moetune_operator._resource.status import Mount, ServerState, ServerStatus
from moetune_operator._runtime.actions import one_line
from moetune_operator._servers.log_facts import LogFacts
from moetune_operator._tasks.state import TaskState

_MAX_ENTRIES, _MAX_WITHHELD = 32, 16
_RESTART = "It started without the current files. Restart it."


class ServerStates:
    def __init__(
        self,
        files: PodFiles,
        plans: Plans,
        plan: JobPlan | None,
        current: Collection[str],
    ) -> None:
        """`current` names the runs that were made for `plan`, and not for an earlier spec."""
        self._files, self._status, self._plans, self._plan = files, files.status, plans, plan
        self._current = current
        self._withheld = list(self._status.withheld_from or ())

    @property
    def withheld_from(self) -> tuple[str, ...] | None:
        return tuple(dict.fromkeys(self._withheld))[-_MAX_WITHHELD:] or None

    def of(self, pods: Sequence[ServingPod]) -> tuple[ServerStatus, ...] | None:
        # Until its logs are read again after a restart, what was known of a workload holds.
        before = self._status.servers or ()
        counts = Counter(pod.owner for pod in pods)
        held = {
            pod.owner
            for pod in pods
            if pod.is_log_pending
            and counts[pod.owner] == sum(each.pods for each in before if each.workload == pod.owner)
        }
        alike: dict[ServerStatus, list[int]] = {}
        for pod in pods:
            (state, reason), gain = self._state(pod), self._files.gain_of(pod)
            entry = ServerStatus(
                workload=pod.owner,
                pods=0,
                state=state,
                reason=one_line(reason),
                setup=gain.setup.name if gain else None,
                step=round(gain.step, 3) if gain and gain.step else None,
            )
            alike.setdefault(entry, []).append(self._files.gpus_of(pod))
        entries = [each for each in before if each.workload in held] + [
            entry.model_copy(update={"pods": len(gpus), "gpus": sum(gpus) or None})
            for entry, gpus in alike.items()
            if entry.workload not in held
        ]
        order = get_args(ServerState)
        entries.sort(
            key=lambda each: (order.index(each.state), each.workload, each.reason, str(each.setup))
        )
        return tuple(entries[:_MAX_ENTRIES]) or None

    def _state(self, pod: ServingPod) -> tuple[ServerState, str]:
        container, log = pod.serving, pod.log or LogFacts()
        runs = self._files.runs_for(pod)
        results = [run.result for run in runs]
        was_asked = any(run.result.is_from_engine and run.id in self._current for run in runs)
        model = self._model_of(container)
        if why := self._differs(pod, model, results, was_asked) or _differs_by_log(log, results):
            return "Differs", why
        mount = mount_for(container.image, self._status)
        reads_lora_files = container.server.has_lora and mount and mount.lora
        added, (due, why_no_flag) = pod.files.get(BACKEND_KEY), self._backend(pod, mount)
        has_plugin = any(map(is_plugin_key, self._files.own(pod, pod.files)))
        gets_plugin = (
            mount
            and mount.plugin
            and any(map(is_plugin_key, self._files.own(pod, self._files.choice(pod).files)))
        )
        if not (reads_lora_files or added or due or has_plugin or gets_plugin) and (
            why := _ignores(container, log, model, results)
        ):
            return "Ignored", f"{why} It gets no flag, since {why_no_flag}." if why_no_flag else why
        if self._files.lacks_files(pod):
            return "Stale", self._why_stale(pod)
        if added and added != TRITON:
            has_said = log.args is not None and log.args.moe_backend == added
            return "Confirmed" if has_said else "Mounted", f"It was given the backend {added}."
        if has_plugin:
            return _plugin_state(log)
        unplugged = _without_plugin(pod, mount)
        if any(path.startswith(f"{MOUNT_ROOT}/") for path in log.loaded) and pod.files:
            return "Confirmed", unplugged
        if not added and (why := _unknown(container, model, results, was_asked)):
            return "Unknown", why
        if not pod.files:
            why = (mount.why_none or "none is for its GPU") if mount else "it is not tuned yet"
            return "Stock", unplugged or f"It gets no files, since {why}."
        return "Mounted", f"It gets no flag, since {why_no_flag}." if why_no_flag else unplugged

    def _backend(self, pod: ServingPod, mount: Mount | None) -> tuple[str | None, str | None]:
        return (
            backend_for(pod.facts, pod.facts.serving, mount, pod.group) if mount else (None, None)
        )

    def _why_stale(self, pod: ServingPod) -> str:
        choice = self._files.choice(pod)
        why = choice.warnings[0].partition(": ")[2] if choice.warnings else ""
        if pod.files and not choice.files:
            return f"It has files that new pods do not get: {why}"
        return f"It gets no files: {why}" if why else _RESTART

    def _model_of(self, container: ContainerFacts) -> ModelPlan | TaskState | None:
        args, source = container.server.args, container.model
        if args is None or source is None or args.unknown():
            return None
        return self._plans.of_server(source, args)

    def _differs(
        self,
        pod: ServingPod,
        model: ModelPlan | TaskState | None,
        results: Sequence[Result],
        was_asked: bool,
    ) -> str | None:
        tuned = [part.shape for result in results for part in result.shapes]
        args = pod.serving.server.args
        if isinstance(model, ModelPlan) and model.cause == DenseModelError.__name__:
            return f"Its model {pod.serving.model} is dense, and has no MoE layer."
        is_launched = pod.serving.server.is_launched
        if args and results and is_launched and args.engine != results[0].engine.name:
            return f"It runs {ENGINES[args.engine].title}, not {results[0].engine.title}."
        planned = self._plan.shapes if self._plan else ()
        if why := mismatch(args, layouts_of(tuned or planned)):
            return f"{why[0].upper()}{why[1:]}."
        if not (args and isinstance(model, ModelPlan) and (tuned or planned)):
            return None
        try:
            layouts = filter(None, [args.parallelism()])
            own = shard(model.layers, layouts, EngineName(args.engine))
        except MoetuneError:
            return None
        # Where the engine overruled the job's plan, a server with the same plan is still the same.
        known = {*map(_timed, tuned), *map(_timed, planned if was_asked or not tuned else ())}
        if (other := next((shape for shape in own if _timed(shape) not in known), None)) is None:
            return None
        name = ENGINES[args.engine].file_name
        if any(name(other, "") == name(shape, "") for shape in tuned):
            if pod.facts.serving.model:
                self._withheld.append(pod.facts.serving.identity)
            elif pod.group and not pod.group.is_leader:
                self._withheld.append(group_identity(pod.group))
        return f"It runs {other}, but the tuning is for {(tuned or planned)[0]}."


def _plugin_state(log: LogFacts) -> tuple[ServerState, str]:
    if log.plugin_serves:
        return "Confirmed", f"The plugin serves {log.plugin_serves}"
    if log.plugin_problem:
        return "Ignored", f"The plugin stands aside: {log.plugin_problem}"
    return "Mounted", "It has the plugin, but its log does not show that it serves."


def _without_plugin(pod: ServingPod, mount: Mount | None) -> str:
    why = mount and mount.plugin and why_no_plugin(pod.facts, pod.facts.serving, mount)
    return f"It gets no plugin, since {why}." if why else ""


def _timed(shape: Shape) -> Shape:
    """Return the shape without the fields on which no timing depends."""
    return replace(shape, quant_method=None, ranks=1, joined_lora=False)


def _differs_by_log(log: LogFacts, results: Sequence[Result]) -> str | None:
    def on_any_gpu(name: str) -> str:
        return re.sub(r"device_name=[^,]*", "", name.removesuffix(".json"))

    if log.backends == ():
        return "Its log lists no MoE layer, so its model is dense."
    tuned = [part.file for result in results for part in result.shapes]
    others = (name for name in log.wanted if on_any_gpu(name) not in map(on_any_gpu, tuned))
    if tuned and (other := next(others, None)):
        return f"Its log shows that it looks for {other}, but the tuning is for {tuned[0]}."
    return None


def _ignores(
    container: ContainerFacts,
    log: LogFacts,
    model: ModelPlan | TaskState | None,
    results: Sequence[Result],
) -> str | None:
    server, args = container.server, container.server.args
    if server.is_batched:
        return "It uses vLLM's batched kernel, which moetune does not tune."
    if log.wanted:
        return None
    # A backend that hands some batches to Triton looks for the file before the server has started.
    reads = r"triton(wna16)?(experts)?$" if log.has_started else r".*triton"
    if log.backends and not any(re.match(reads, name.lower()) for name in log.backends):
        return f"Its log names the MoE backend {log.backends[0]}, which reads no file."
    if isinstance(model, ModelPlan) and model.cause == NothingToTuneError.__name__:
        return model.problem
    if args is None:
        return None
    engine = ENGINES[args.engine]
    if why := args.why_no_file:
        return f"It has {why}, under which {engine.title} reads no file."
    if args.moe_backend not in (None, "auto", "triton"):
        return f"It has {engine.triton_flag.split()[0]}={args.moe_backend}, which reads no file."
    parts = [part for each in results[:1] for part in each.shapes if part.backend]
    is_default = args.moe_backend == "auto" and results and results[0].options.moe_backend == "auto"
    if (
        is_default
        and parts
        and all(part.backend and part.backend.reads_files is False for part in parts)
    ):
        return backend_warning(parts[0].backend, engine)
    return None


def _unknown(
    container: ContainerFacts,
    model: ModelPlan | TaskState | None,
    results: Sequence[Result],
    was_asked: bool,
) -> str | None:
    args = container.server.args
    if args is None or args.unknown() or args.moe_backend is None:
        what = args.unknown()[0] if args and args.is_complete and args.unknown() else "arguments"
        return f"Its {what} cannot be told. Give its workload the annotation {ARGS_ANNOTATION}."
    if model is None:
        return (
            "Its model's config cannot be found. "
            f"Give its workload the annotation {MODEL_ANNOTATION} with the model's hub name."
        )
    if isinstance(model, TaskState) or not (model.layers or was_asked):
        why = model.message if isinstance(model, TaskState) else model.problem
        return f"The layers of its model {container.model} are not known: {why}"
    for result in results[:1] if args.moe_backend == "auto" else ():
        if result.options.moe_backend != "auto":
            flag = result.engine.triton_flag
            return f"Its default backend may not read the files. Start it with {flag}."
        backends = (part.backend for part in result.shapes)
        return next(filter(None, (backend_warning(each, result.engine) for each in backends)), None)
    return None
