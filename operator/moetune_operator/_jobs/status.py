"""Builds a job's status from the outcomes of its devices."""

from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime
from statistics import geometric_mean

from moetune._records.backend_comparison import leads_text
from moetune._records.result import Result, backend_warning, untested_version
from moetune_operator._jobs.run_selection import DeviceOutcome
from moetune_operator._resource.job import TuningJob
from moetune_operator._resource.status import (
    Condition,
    DeviceStatus,
    EarlierRun,
    LoraSpeedup,
    ServerStatus,
    Speedup,
    Status,
    Truth,
)
from moetune_operator._runtime.actions import one_line
from moetune_operator._tasks.state import NOTHING_TO_TUNE, TaskState

_REPLAY = "Replayed from a recording, not measured."
_SHARED_NAME = (
    "Several GPU types read {}, so only a pod with the nodeSelector of one device gets that file."
)
_BAD_STATES = {"Differs": "ServerDiffers", "Ignored": "BackendIgnoresFiles"}
_Finding = tuple[Truth, str, str]  # a condition's status, reason and message


def timestamp(moment: datetime) -> str:
    return moment.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def summarise(
    job: TuningJob,
    blocker: TaskState | None,
    outcomes: Sequence[DeviceOutcome],
    now: datetime,
    remark: str = "",
    withheld_file: str | None = None,
) -> Status:
    """Return the job's new status. `blocker` is what holds up the whole job, if anything does."""
    states = [blocker] if blocker else [outcome.state for outcome in outcomes]
    busy = any(state.phase in ("Pending", "Running") for state in states)
    results = {outcome.name: outcome.saved.run.result for outcome in outcomes if outcome.saved}
    servers = job.status.servers or ()
    ready, effective = _ready(blocker, outcomes), _effective(results, servers)
    skipped = [outcome for outcome in outcomes if outcome.state.reason == NOTHING_TO_TUNE]
    if skipped and len(skipped) == len(outcomes):
        effective = "False", NOTHING_TO_TUNE, "There is nothing to tune on any device."
    elif withheld_file and effective[0] != "False":
        effective = "False", "SharedFileName", _SHARED_NAME.format(withheld_file)
    at_rest = ready[0] == "True" or ready[1] == "Suspended"
    findings: dict[str, _Finding] = {
        "Ready": ready,
        "Reconciling": ("True" if busy else "False", *ready[1:]),
        "Stalled": ("False" if busy or at_rest else "True", *ready[1:]),
        "Effective": effective,
    }
    done = sum(outcome.state.phase == "Succeeded" for outcome in outcomes)
    remarks = [remark, *(state.note for state in states)]
    remarks += [f"{each.name} is left out: {each.reason}." for each in job.status.left_out or ()]
    remarks += [f"{each.name}: {each.state.message}" for each in skipped]
    headline = _headline(results, effective) if ready[0] == "True" else ready[2]
    update = {
        "observed_generation": job.generation,
        "conditions": tuple(_condition(job, kind, found, now) for kind, found in findings.items()),
        "devices_done": f"{done}/{len(outcomes)}",
        "speedup": _speedup(list(results.values())),
        "message": _joined(headline, *remarks),
        "devices": tuple(map(_device, outcomes)),
    }
    return job.status.model_copy(update=update)


def with_effective(job: TuningJob, results: dict[str, Result], now: datetime) -> Status:
    """Return the job's status with only the condition Effective, and its message, found anew."""
    if not results:
        return job.status
    finding = _effective(results, job.status.servers or ())
    new = _condition(job, "Effective", finding, now)
    conditions = tuple(new if each.type == new.type else each for each in job.status.conditions)
    update = {"conditions": conditions, "message": _headline(results, finding)}
    return job.status.model_copy(update=update)


def _ready(blocker: TaskState | None, outcomes: Sequence[DeviceOutcome]) -> _Finding:
    if blocker:
        return "False", blocker.reason, blocker.message
    for phases in (("Failed",), ("Blocked",), ("Suspended",), ("Running", "Pending")):
        if found := [outcome for outcome in outcomes if outcome.state.phase in phases]:
            if "Running" in phases:
                progress = ", ".join(f"{each.name} {_progress(each.state)}" for each in found)
                return "False", "Tuning", f"Tuning: {progress}."
            # A cause that several devices share, such as a wrong image, is named once.
            state = found[0].state
            names = ", ".join(each.name for each in found if each.state.message == state.message)
            return "False", state.reason, f"{names}: {state.message}"
    return "True", "Tuned", "Every device is tuned, and its files are published."


def _progress(state: TaskState) -> str:
    return "queued" if state.reason == "Queued" else f"{state.percent}%"


def _joined(*sentences: str) -> str:
    return one_line(" ".join(dict.fromkeys(sentences)))


def _effective(results: dict[str, Result], servers: Sequence[ServerStatus] = ()) -> _Finding:
    for server in servers[:1]:  # The worst comes first.
        if reason := _BAD_STATES.get(server.state):
            return "False", reason, one_line(f"{server.workload}: {server.reason}")
    if not results:
        return "Unknown", "NotTuned", "No device is tuned yet."
    if any(result.replay for result in results.values()):
        return "Unknown", "Replay", _REPLAY
    parts = [(name, part) for name, result in results.items() for part in result.shapes]
    # Servers that pin the Triton backend read the files, whatever the default is.
    all_read = servers and all(each.state in ("Mounted", "Confirmed") for each in servers)
    for name, part in () if all_read else parts:
        warning = backend_warning(part.backend, results[name].engine)
        if part.won and part.backend and warning:
            truth: Truth = "Unknown" if part.backend.reads_files is None else "False"
            return truth, "BackendIgnoresFiles", one_line(f"{name}: {warning}")
    if not any(result.won for result in results.values()):
        title = next(iter(results.values())).engine.title
        return "False", "NothingWon", f"Nothing beat {title}'s own choice, so nothing is mounted."
    counts = Counter[str]()
    for server in servers:
        counts[server.state] += server.pods
    states = ", ".join(f"{count} {state}" for state, count in counts.items())
    later = "Labelled pods get the tuned files when they next start."
    return "True", "Faster", f"The tuned files are faster. Pods: {states}." if servers else later


def _headline(results: dict[str, Result], effective: _Finding | None = None) -> str:
    warnings = (warning for result in results.values() for warning in result.warnings)
    advice = (f"{name}: {result.advice}" for name, result in results.items() if result.advice)
    untested = filter(None, map(untested_version, results.values()))
    plans = (result.planning.note for result in results.values() if result.planning)
    return _joined((effective or _effective(results))[2], *warnings, *advice, *untested, *plans)


def _speedup(results: Sequence[Result]) -> str | None:
    if not results:
        return None
    means = sorted(result.speedup for result in results)
    text = "-".join(dict.fromkeys(f"{mean:.2f}" for mean in (means[0], means[-1])))
    return f"{text}x (replay)" if any(result.replay for result in results) else f"{text}x"


def _condition(job: TuningJob, kind: str, finding: _Finding, now: datetime) -> Condition:
    status, reason, message = finding
    old = job.status.condition(kind)
    since = old.last_transition_time if old and old.status == status else timestamp(now)
    return Condition(
        type=kind,
        status=status,
        reason=reason,
        message=message,
        observed_generation=job.generation,
        last_transition_time=since,
    )


def _device(outcome: DeviceOutcome) -> DeviceStatus:
    state = outcome.state
    earlier = (
        EarlierRun(
            run=run.id,
            image=run.images[0],
            created=timestamp(run.result.created),
            speedup=round(run.result.speedup, 3),
        )
        for run in outcome.earlier
    )
    status = DeviceStatus(
        name=outcome.name,
        phase=state.phase,
        reason=state.reason,
        message=_joined(state.message, state.note),
        progress=state.percent,
        job=state.batch_job,
        job_namespace=outcome.job_namespace,
        earlier_runs=tuple(earlier) or None,
    )
    if outcome.saved is None:
        return status
    result = outcome.saved.run.result
    env = result.environment
    versions = {
        env.engine: env.engine_version,
        "triton": env.triton_version,
        "torch": env.torch_version,
    }
    backends = dict.fromkeys(part.backend.name for part in result.shapes if part.backend)
    origin = "Taken from an earlier run." if outcome.saved.run.reused else ""
    facts = {
        "message": _joined(
            state.message or f"{origin} {_headline({outcome.name: result})}", state.note
        ),
        "device_name": env.device_name,
        "versions": {name: one_line(version) for name, version in versions.items()},
        "run": outcome.saved.run.id,
        "replay": result.replay,
        "files": tuple(outcome.saved.run.files),
        "address": outcome.saved.address,
        "speedup": Speedup(mean=round(result.speedup, 3), best=round(result.best_speedup, 3)),
        "shapes_from": result.planning and result.planning.source,
        "backend": one_line(", ".join(backends)) or None,
        "recommended_flag": result.advice and result.advice.flag,
        "comparison": _comparison(result),
        "lora": _lora(result),
    }
    return status.model_copy(update=facts)


def _comparison(result: Result) -> str | None:
    sentences = [
        f"{part.shape}: {leads_text(part.standings.leads)}."
        for part in result.shapes
        if part.standings
    ]
    return _joined(*sentences) or None


def _lora(result: Result) -> tuple[LoraSpeedup, ...] | None:
    """Return the LoRA speed-up of each adapter count and rank, as the mean over all shapes."""
    speedups = (
        LoraSpeedup(
            **alike[0].adapters._asdict(),
            mean=round(geometric_mean(each.speedup() for each in alike), 3),
            with_plugin=round(geometric_mean(each.speedup(plugin=True) for each in alike), 3),
        )
        for alike in zip(*(part.lora for part in result.shapes), strict=True)
    )
    return tuple(speedups) or None
