"""Sums the devices' outcomes up in a status."""

from collections.abc import Sequence
from dataclasses import dataclass

from moetune._result import Result, backend_warning
from moetune_operator._job import TuningJob
from moetune_operator._runs import KeptRun
from moetune_operator._status import Condition, DeviceStatus, Speedup, Status, Truth
from moetune_operator._tasks import TaskState, one_line

_REPLAY = "Replayed from a recording, not measured."
_Finding = tuple[Truth, str, str]  # a condition's status, reason and message


@dataclass(frozen=True)
class DeviceOutcome:
    name: str
    state: TaskState
    kept: KeptRun | None = None


def summarise(
    job: TuningJob, obstacle: TaskState | None, outcomes: Sequence[DeviceOutcome], now: str
) -> Status:
    """`obstacle` is whatever holds up the whole job."""
    states = [obstacle] if obstacle else [outcome.state for outcome in outcomes]
    busy = any(state.phase in ("Pending", "Running") for state in states)
    results = {outcome.name: outcome.kept.run.result for outcome in outcomes if outcome.kept}
    ready, effective = _ready(obstacle, outcomes), _effective(results)
    findings: dict[str, _Finding] = {
        "Ready": ready,
        "Reconciling": ("True" if busy else "False", *ready[1:]),
        "Stalled": ("False" if busy or ready[0] == "True" else "True", *ready[1:]),
        "Effective": effective,
    }
    done = sum(outcome.state.phase == "Succeeded" for outcome in outcomes)
    update = {
        "observed_generation": job.generation,
        "conditions": tuple(_condition(job, kind, found, now) for kind, found in findings.items()),
        "devices_done": f"{done}/{len(outcomes)}",
        "speedup": _speedup(list(results.values())),
        "message": _verdict(results) if ready[0] == "True" else ready[2],
        "devices": tuple(map(_device, outcomes)),
    }
    return job.status.model_copy(update=update)


def _ready(obstacle: TaskState | None, outcomes: Sequence[DeviceOutcome]) -> _Finding:
    if obstacle:
        return "False", obstacle.reason, obstacle.message
    for phases in (("Failed",), ("Blocked",), ("Running", "Pending")):
        if found := [outcome for outcome in outcomes if outcome.state.phase in phases]:
            if "Running" in phases:
                shares = ", ".join(f"{each.name} {each.state.percent}%" for each in found)
                return "False", "Tuning", f"Tuning: {shares}."
            # One cause, such as a wrong image, is said once.
            state = found[0].state
            names = ", ".join(each.name for each in found if each.state.message == state.message)
            return "False", state.reason, f"{names}: {state.message}"
    return "True", "Tuned", "Every device is tuned, and its files are published."


def _effective(results: dict[str, Result]) -> _Finding:
    if not results:
        return "Unknown", "NotTuned", "No device is tuned yet."
    if any(result.replay for result in results.values()):
        return "Unknown", "Replay", _REPLAY
    parts = [(name, part) for name, result in results.items() for part in result.shapes]
    for name, part in parts:
        if part.won and part.backend and (warning := backend_warning(part.backend)):
            truth: Truth = "Unknown" if part.backend.reads_files is None else "False"
            return truth, "BackendIgnoresFiles", one_line(f"{name}: {warning}")
    if not any(part.won for _, part in parts):
        return "False", "NothingWon", "Nothing beat vLLM's own choice, so nothing is mounted."
    return "True", "Faster", "Labelled pods get the tuned files when they next start."


def _verdict(results: dict[str, Result]) -> str:
    warnings = (w for result in results.values() for part in result.shapes for w in part.warnings)
    return one_line(" ".join([_effective(results)[2], *dict.fromkeys(warnings)]))


def _speedup(results: Sequence[Result]) -> str | None:
    if not results:
        return None
    means = sorted(result.speedup for result in results)
    text = "-".join(dict.fromkeys(f"{mean:.2f}" for mean in (means[0], means[-1])))
    return f"{text}x (replay)" if any(result.replay for result in results) else f"{text}x"


def _condition(job: TuningJob, kind: str, finding: _Finding, now: str) -> Condition:
    status, reason, message = finding
    old = job.status.condition(kind)
    return Condition(
        type=kind,
        status=status,
        reason=reason,
        message=message,
        observed_generation=job.generation,
        last_transition_time=old.last_transition_time if old and old.status == status else now,
    )


def _device(outcome: DeviceOutcome) -> DeviceStatus:
    state = outcome.state
    status = DeviceStatus(
        name=outcome.name,
        phase=state.phase,
        reason=state.reason,
        message=state.message,
        progress=state.percent,
        job=state.job,
    )
    if outcome.kept is None:
        return status
    result = outcome.kept.run.result
    env = result.environment
    versions = {
        "vllm": env.engine_version,
        "triton": env.triton_version,
        "torch": env.torch_version,
    }
    backends = dict.fromkeys(part.backend.name for part in result.shapes if part.backend)
    origin = "Taken from the bucket. " if outcome.kept.run.reused else ""
    facts = {
        "message": state.message or origin + _verdict({outcome.name: result}),
        "device_name": env.device_name,
        "versions": {name: one_line(version) for name, version in versions.items()},
        "run": result.run,
        "replay": result.replay,
        "files": tuple(name for part in result.shapes for name in part.tables),
        "address": outcome.kept.address,
        "speedup": Speedup(mean=round(result.speedup, 3), best=round(result.best_speedup, 3)),
        "backend": one_line(", ".join(backends)) or None,
    }
    return status.model_copy(update=facts)
