"""Tells the state of each of a job's servers, with its reason."""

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
from moetune._records.result import backend_warning
from moetune_operator._injection.inject import backend_for, group_identity, mount_for, why_no_plugin
from moetune_operator._injection.layouts import layouts_of, mismatch
from moetune_operator._injection.mounts import MOUNT_ROOT
from moetune_operator._jobs.draft import Draft
from moetune_operator._jobs.observe.serving_pods import ServingPod
from moetune_operator._jobs.publish.pod_files import PodFiles
from moetune_operator._jobs.tune.plans import ModelPlan, Plans
from moetune_operator._resource.names import (
    ARGS_ANNOTATION,
    BACKEND_KEY,
    MODEL_ANNOTATION,
    is_plugin_key,
)
from moetune_operator._resource.status import ServerState, ServerStatus
from moetune_operator._runtime.actions import one_line
from moetune_operator._servers.log_facts import LogFacts
from moetune_operator._tasks.state import TaskState

_MAX_ENTRIES, _MAX_WITHHELD = 32, 16
_RESTART = "It started without the current files. Restart it."


def note_servers(
    draft: Draft, files: PodFiles, plans: Plans, planned: Sequence[Shape], current: Collection[str]
) -> None:
    """`current` names the runs that were made for the `planned` shapes, not for earlier ones."""
    before, withheld = draft.status.servers or (), list(draft.status.withheld_from or ())
    # Until its logs are read again after a restart, what was known of a workload holds.
    counts = Counter(pod.owner for pod in files.pods)
    held = {
        pod.owner
        for pod in files.pods
        if pod.is_log_pending
        and counts[pod.owner] == sum(each.pods for each in before if each.workload == pod.owner)
    }
    alike: dict[ServerStatus, list[int]] = {}
    for pod in files.pods:
        server, gain = _Server(pod, files, plans, current), files.gain_of(pod)
        why = server.differs(planned, withheld) or server.differs_by_log()
        state, reason = ("Differs", why) if why else server.state()
        entry = ServerStatus(
            workload=pod.owner,
            pods=0,
            state=state,
            reason=one_line(reason),
            setup=gain.setup.name if gain else None,
            step=round(gain.step, 3) if gain and gain.step else None,
        )
        request = draft.seen.gpus.get(pod.uid)
        alike.setdefault(entry, []).append(request.gpus if request else 0)
    entries = [each for each in before if each.workload in held] + [
        entry.model_copy(update={"pods": len(gpus), "gpus": sum(gpus) or None})
        for entry, gpus in alike.items()
        if entry.workload not in held
    ]
    order = get_args(ServerState)
    entries.sort(key=lambda e: (order.index(e.state), e.workload, e.reason, str(e.setup)))
    draft.update(
        pods=files.count(),
        servers=tuple(entries[:_MAX_ENTRIES]) or None,
        withheld_from=tuple(dict.fromkeys(withheld))[-_MAX_WITHHELD:] or None,
    )


class _Server:
    """One pod's server, beside what was tuned for it."""

    def __init__(
        self, pod: ServingPod, files: PodFiles, plans: Plans, current: Collection[str]
    ) -> None:
        self._pod, self._files, self._log = pod, files, pod.log or LogFacts()
        runs, source, args = files.runs_for(pod), pod.serving.model, pod.serving.server.args
        self._args, self._results = args, [run.result for run in runs]
        self._was_asked = any(run.result.is_from_engine and run.id in current for run in runs)
        self._model: ModelPlan | TaskState | None = None
        if source and args and not args.unknown():
            self._model = plans.of_server(source, args)

    def state(self) -> tuple[ServerState, str]:
        """Return the state of a server that runs what was tuned."""
        pod, facts, files, log = self._pod, self._pod.facts, self._files, self._log
        mount, added = mount_for(pod.serving.image, files.status), pod.files.get(BACKEND_KEY)
        reads_lora_files = pod.serving.server.has_lora and mount and mount.lora
        due, why = backend_for(facts, facts.serving, mount, pod.group) if mount else (None, None)
        no_flag = f"It gets no flag, since {why}." if why else ""
        has_plugin = any(map(is_plugin_key, files.own(pod, pod.files)))
        offered = files.own(pod, files.choice(pod).files) if mount and mount.plugin else {}
        gets_plugin = any(map(is_plugin_key, offered))
        is_served = reads_lora_files or added or due or has_plugin or gets_plugin
        if not is_served and (why := self._ignores()):
            return "Ignored", f"{why} {no_flag}"
        if files.lacks_files(pod):
            return "Stale", self._why_stale()
        if added and added != TRITON:
            has_said = log.args is not None and log.args.moe_backend == added
            return "Confirmed" if has_said else "Mounted", f"It was given the backend {added}."
        if has_plugin:
            return _plugin_state(log)
        why = why_no_plugin(facts, facts.serving, mount) if mount and mount.plugin else None
        no_plugin = f"It gets no plugin, since {why}." if why else ""
        if any(path.startswith(f"{MOUNT_ROOT}/") for path in log.loaded) and pod.files:
            return "Confirmed", no_plugin
        if not added and (why := self._unknown()):
            return "Unknown", why
        if not pod.files:
            why = (mount.why_none or "none is for its GPU") if mount else "it is not tuned yet"
            return "Stock", no_plugin or f"It gets no files, since {why}."
        return "Mounted", no_flag or no_plugin

    def _why_stale(self) -> str:
        choice = self._files.choice(self._pod)
        why = choice.warnings[0].partition(": ")[2] if choice.warnings else ""
        if self._pod.files and not choice.files:
            return f"It has files that new pods do not get: {why}"
        return f"It gets no files: {why}" if why else _RESTART

    def differs(self, planned: Sequence[Shape], withheld: list[str]) -> str | None:
        """One that would read a file of another layer is also added to `withheld`."""
        pod, args, model, results = self._pod, self._args, self._model, self._results
        tuned = [part.shape for result in results for part in result.shapes]
        if isinstance(model, ModelPlan) and model.cause == DenseModelError.__name__:
            return f"Its model {pod.serving.model} is dense, and has no MoE layer."
        is_launched = pod.serving.server.is_launched
        if args and results and is_launched and args.engine != results[0].engine.name:
            return f"It runs {ENGINES[args.engine].title}, not {results[0].engine.title}."
        if why := mismatch(args, layouts_of(tuned or planned)):
            return f"{why[0].upper()}{why[1:]}."
        if not (args and isinstance(model, ModelPlan) and (tuned or planned)):
            return None
        try:
            own = shard(model.layers, filter(None, [args.parallelism()]), EngineName(args.engine))
        except MoetuneError:
            return None
        # Where the engine overruled the job's plan, a server with the same plan is still the same.
        known = {*map(_timed, tuned), *map(_timed, planned if self._was_asked or not tuned else ())}
        if (other := next((shape for shape in own if _timed(shape) not in known), None)) is None:
            return None
        name = ENGINES[args.engine].file_name
        if any(name(other, "") == name(shape, "") for shape in tuned):
            if pod.facts.serving.model:
                withheld.append(pod.facts.serving.identity)
            elif pod.group and not pod.group.is_leader:
                withheld.append(group_identity(pod.group))
        return f"It runs {other}, but the tuning is for {(tuned or planned)[0]}."

    def differs_by_log(self) -> str | None:
        def on_any_gpu(name: str) -> str:
            return re.sub(r"device_name=[^,]*", "", name.removesuffix(".json"))

        if self._log.backends == ():
            return "Its log lists no MoE layer, so its model is dense."
        tuned = [part.file for result in self._results for part in result.shapes]
        others = (n for n in self._log.wanted if on_any_gpu(n) not in map(on_any_gpu, tuned))
        if tuned and (other := next(others, None)):
            return f"Its log shows that it looks for {other}, but the tuning is for {tuned[0]}."
        return None

    def _ignores(self) -> str | None:
        args, log, model, results = self._args, self._log, self._model, self._results
        if self._pod.serving.server.is_batched:
            return "It uses vLLM's batched kernel, which moetune does not tune."
        if log.wanted:
            return None
        # A backend that hands some batches to Triton looks for the file before the server is up.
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
            flag = engine.triton_flag.split()[0]
            return f"It has {flag}={args.moe_backend}, which reads no file."
        if not (results and args.moe_backend == results[0].options.moe_backend == "auto"):
            return None
        backends = [part.backend for part in results[0].shapes if part.backend]
        is_unread = backends and all(each.reads_files is False for each in backends)
        return backend_warning(backends[0], engine) if is_unread else None

    def _unknown(self) -> str | None:
        args, model = self._args, self._model
        if args is None or args.unknown() or args.moe_backend is None:
            unknown = args.unknown() if args and args.is_complete else ()
            what = unknown[0] if unknown else "arguments"
            return f"Its {what} cannot be told. Give its workload the annotation {ARGS_ANNOTATION}."
        if model is None:
            return (
                "Its model's config cannot be found. "
                f"Give its workload the annotation {MODEL_ANNOTATION} with the model's hub name."
            )
        if isinstance(model, TaskState) or not (model.layers or self._was_asked):
            why = model.message if isinstance(model, TaskState) else model.problem
            return f"The layers of its model {self._pod.serving.model} are not known: {why}"
        for result in self._results[:1] if args.moe_backend == "auto" else ():
            if result.options.moe_backend != "auto":
                flag = result.engine.triton_flag
                return f"Its default backend may not read the files. Start it with {flag}."
            warnings = (backend_warning(part.backend, result.engine) for part in result.shapes)
            return next(filter(None, warnings), None)
        return None


def _plugin_state(log: LogFacts) -> tuple[ServerState, str]:
    if log.plugin_serves:
        return "Confirmed", f"The plugin serves {log.plugin_serves}"
    if log.plugin_problem:
        return "Ignored", f"The plugin stands aside: {log.plugin_problem}"
    return "Mounted", "It has the plugin, but its log does not show that it serves."


def _timed(shape: Shape) -> Shape:
    """Return the shape without the fields on which no timing depends."""
    return replace(shape, quant_method=None, ranks=1, joined_lora=False)
