"""Builds a job's status from the outcomes of its devices."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime

from moetune_operator._jobs.observe.run_records import Run
from moetune_operator._jobs.publish.setups import Setups
from moetune_operator._jobs.report.device_status import device_status
from moetune_operator._jobs.report.effective import Finding, headline, joined
from moetune_operator._jobs.report.effective import effective as find_effective
from moetune_operator._jobs.tune.run_selection import DeviceOutcome
from moetune_operator._resource.job import TuningJob
from moetune_operator._resource.status import Condition, Status, timestamp
from moetune_operator._tasks.state import NOTHING_TO_TUNE, TaskState


def summarise(
    job: TuningJob,
    blocker: TaskState | None,
    outcomes: Sequence[DeviceOutcome],
    now: datetime,
    remark: str = "",
    why_no_gain: tuple[str, str] | None = None,
    setups: Setups | None = None,
) -> Status:
    """Return the job's new status. `blocker` is what holds up the whole job, if anything does."""
    setups = setups or Setups()
    states = [blocker] if blocker else [outcome.state for outcome in outcomes]
    busy = any(state.phase in ("Pending", "Running") for state in states)
    verdicts = {each.name: setups.of(each.run) for each in outcomes if each.run}
    results = [each.result for each in verdicts.values()]
    servers = job.status.servers or ()
    ready, effective = _ready(blocker, outcomes), find_effective(verdicts, servers, setups.why_off)
    skipped = [outcome for outcome in outcomes if outcome.state.reason == NOTHING_TO_TUNE]
    if skipped and len(skipped) == len(outcomes):
        effective = "False", NOTHING_TO_TUNE, "There is nothing to tune on any device."
    elif why_no_gain and (
        effective[0] == "True" or (effective[0] == "Unknown" and why_no_gain[0] != "NotApplied")
    ):
        effective = "False", *why_no_gain
    at_rest = ready[0] == "True" or ready[1] == "Suspended"
    findings: dict[str, Finding] = {
        "Ready": ready,
        "Reconciling": ("True" if busy else "False", *ready[1:]),
        "Stalled": ("False" if busy or at_rest else "True", *ready[1:]),
        "Effective": effective,
    }
    done = sum(outcome.state.phase == "Succeeded" for outcome in outcomes)
    remarks = [remark, *(state.note for state in states)]
    remarks += [f"{each.name} is left out: {each.reason}." for each in job.status.left_out or ()]
    remarks += [f"{each.name}: {each.state.message}" for each in skipped]
    remarks += _progress_notes(job.status)
    first = headline(verdicts, effective, setups.apply) if ready[0] == "True" else ready[2]
    gains = [each.stated for each in verdicts.values() if each.is_known]
    flags = (gain.setup.backend for gain in gains if gain)
    needs = (results[0].engine.backend_flag(name) for name in flags if name)
    is_replay = any(result.replay for result in results)
    update = {
        "observed_generation": job.generation,
        "conditions": conditions_of(job.status.conditions, findings, job.generation, now),
        "devices_done": f"{done}/{len(outcomes)}",
        "gain": _span([gain.layer if gain else 1 for gain in gains], is_replay=is_replay),
        "needs": " or ".join(dict.fromkeys(needs)) or None,
        "speedup": _span([result.speedup for result in results], is_replay=is_replay),
        "message": joined(first, *remarks),
        "devices": tuple(device_status(each, setups) for each in outcomes),
    }
    return job.status.model_copy(update=update)


def with_effective(job: TuningJob, runs: dict[str, Run], now: datetime, setups: Setups) -> Status:
    """Return the job's status with only the condition Effective, and its message, found anew."""
    if not (verdicts := {device: setups.of(run) for device, run in runs.items()}):
        return job.status
    finding = find_effective(verdicts, job.status.servers or (), setups.why_off)
    conditions = conditions_of(job.status.conditions, {"Effective": finding}, job.generation, now)
    update = {"conditions": conditions, "message": headline(verdicts, finding, setups.apply)}
    return job.status.model_copy(update=update)


def _ready(blocker: TaskState | None, outcomes: Sequence[DeviceOutcome]) -> Finding:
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


def _progress_notes(status: Status) -> Iterator[str]:
    """Yield what a user should know of the traffic, the restarts and the next images."""
    if status.traffic and status.traffic.note:
        yield status.traffic.note
    if rollout := status.rollout:
        for each in rollout.restarting:
            yield f"{'Bringing back' if each.is_recovering else 'Restarting'} {each.workload}."
        for first in rollout.waiting[:1]:
            yield f"{len(rollout.waiting)} not restarted, such as {first.workload}: {first.reason}"
    for image in (*(status.next_images or ()), *(status.other_images or ())):
        for device in image.devices:
            if device.phase in ("Blocked", "Failed"):
                yield f"{image.image} on {device.name}: {device.message}"


def _span(speedups: Sequence[float], *, is_replay: bool) -> str | None:
    if not speedups:
        return None
    text = "-".join(dict.fromkeys(f"{each:.2f}" for each in (min(speedups), max(speedups))))
    return f"{text}x (replay)" if is_replay else f"{text}x"


def conditions_of(
    before: Sequence[Condition], findings: Mapping[str, Finding], generation: int, now: datetime
) -> tuple[Condition, ...]:
    """Return the conditions with the findings, which are by type. Any others stay as they are."""
    conditions = {each.type: each for each in before}
    for kind, (status, reason, message) in findings.items():
        old = conditions.get(kind)
        since = old.last_transition_time if old and old.status == status else timestamp(now)
        conditions[kind] = Condition(
            type=kind,
            status=status,
            reason=reason,
            message=message,
            observed_generation=generation,
            last_transition_time=since,
        )
    return tuple(conditions.values())
