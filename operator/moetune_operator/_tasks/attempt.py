"""Reads how one Job is doing, from the Job, its pods and its report. The report is untrusted."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime

from pydantic import ValidationError

from moetune._base.errors import MoetuneError
from moetune._base.progress import Progress
from moetune._base.schema import explain
from moetune._records.result import Result
from moetune._records.server import MAX_PACKED
from moetune._records.task import (
    CAUSE,
    ERROR,
    MODEL_FILES,
    OUTPUT,
    PROGRESS,
    SKIPPED,
    PlanWork,
    Task,
    TuneWork,
)
from moetune_operator._resource.images import digest_of
from moetune_operator._resource.names import Manifest
from moetune_operator._runtime.actions import one_line
from moetune_operator._runtime.run_store import Stored
from moetune_operator._tasks import diagnose
from moetune_operator._tasks.manifests import BAD_INPUT, NOTES_ANNOTATION, JobAnnotation
from moetune_operator._tasks.state import NOTHING_TO_TUNE, STARTING, SUCCEEDED, TaskState

MAX_RESULT_KIB = 512
_MAX_LORA_ENTRIES, _MAX_ENGINE_SHAPES = 1024, 64
_PACKED = re.compile(rf"[A-Za-z0-9+/=]{{0,{MAX_PACKED}}}")


@dataclass(frozen=True)
class Attempt:
    name: str
    annotation: JobAnnotation
    owners: list[Manifest]
    state: TaskState
    is_over: bool
    stuck_since: datetime | None = None  # if its pod does not start
    crashed_at: datetime | None = None  # if it failed for a cause that may pass


def read_attempt(
    batch_job: Manifest,
    pods: Sequence[Manifest],
    events: Sequence[Manifest],
    report: Mapping[str, str],
) -> Attempt:
    """Read the state of a batch Job. `pods` are its own, the oldest first."""
    metadata = batch_job["metadata"]
    try:
        annotation = JobAnnotation.from_json(
            metadata.get("annotations", {}).get(NOTES_ANNOTATION, "")
        )
    except ValidationError:
        annotation = JobAnnotation()
    stuck_since = crashed_at = None
    leaving = [when for pod in pods if (when := pod["metadata"].get("deletionTimestamp"))]
    pods = [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]
    complete = diagnose.condition(batch_job, "Complete")
    failure = diagnose.condition(batch_job, "Failed")
    crashes = [pod for pod in pods if _phase(pod) == "Failed" and not _was_evicted(pod)]
    cause = report.get(ERROR) or (diagnose.cause_of_death(crashes[-1]) if crashes else "")
    # The pod's exit code shows this before the Job's status does.
    failed_permanently = any(diagnose.exit_code(pod) == BAD_INPUT for pod in crashes)
    pod = live_pod(pods)
    if complete:
        state = _outcome(batch_job, pods, report)
    elif failure or failed_permanently:
        state = TaskState("Failed", "TaskFailed", cause or (failure or {}).get("message", ""))
        if failure and failure.get("reason") != "PodFailurePolicy":
            crashed_at = datetime.fromisoformat(failure["lastTransitionTime"])
    elif _phase(pod) == "Pending" and (blocker := diagnose.blocker(batch_job, pod, events)):
        state = TaskState("Blocked", *blocker)
        stuck_since = datetime.fromisoformat((pod or batch_job)["metadata"]["creationTimestamp"])
    elif leaving and not pod:  # On a dead node it never ends, and the Job makes no other.
        state = replace(STARTING, note="An earlier pod has not ended.")
        stuck_since = datetime.fromisoformat(leaving[-1])
    elif crashes and not pod:
        state = retrying(cause)
    else:
        state = STARTING if _phase(pod) == "Pending" else _progress(report)
        if crashes:
            state = replace(state, note=f"An earlier pod failed: {one_line(cause)}")
    state = replace(state, message=one_line(state.message), batch_job=metadata["name"])
    owners = metadata.get("ownerReferences", [])
    is_over = bool(complete or failure or failed_permanently)
    return Attempt(metadata["name"], annotation, owners, state, is_over, stuck_since, crashed_at)


def retrying(cause: str) -> TaskState:
    return TaskState("Blocked", "Retrying", f"{cause.rstrip('.')}. It will be tried again.")


def live_pod(pods: Sequence[Manifest]) -> Manifest:
    staying = (pod for pod in reversed(pods) if "deletionTimestamp" not in pod["metadata"])
    return next((pod for pod in staying if _phase(pod) != "Failed"), {})


def needs_events(batch_job: Manifest, pod: Manifest, now: datetime) -> bool:
    """Return whether the pod is so slow to start that its events are worth reading.

    To find them, the API server has to read all events of the namespace.
    """
    age = now - datetime.fromisoformat((pod or batch_job)["metadata"]["creationTimestamp"])
    is_over = diagnose.condition(batch_job, "Complete") or diagnose.condition(batch_job, "Failed")
    return not is_over and _phase(pod) == "Pending" and age.total_seconds() > 4


def validate(output: str, work: TuneWork) -> Result:
    """Parse and check a reported result. The pod runs the user's image, so it may be anything."""
    if not output:
        raise MoetuneError("the pod ended without one")
    if len(output.encode(errors="replace")) > MAX_RESULT_KIB * 1024:
        raise MoetuneError(f"it is larger than {MAX_RESULT_KIB} KiB")
    try:
        result = Result.from_json(output)
    except ValidationError as error:
        raise MoetuneError(explain(error)) from None
    if result.created.year <= 2020 or result.is_postdated:
        raise MoetuneError(f"it is dated {result.created.date()}; check the node's clock")
    if result.replay != (work.replay is not None):
        raise MoetuneError("it is a replay" if result.replay else "it hides that it is a replay")
    shapes = tuple(part.shape for part in result.shapes)
    may_differ = work.server and work.server.packed_files and result.is_from_engine
    are_right = len(shapes) <= _MAX_ENGINE_SHAPES if may_differ else shapes == work.shapes
    if not are_right or result.options != work.options:
        raise MoetuneError("it is not for the shapes and options that were asked")
    lora = [each for part in result.shapes for each in part.lora]
    # The files repeat every step for every shape and rank, so a small result could make huge ones.
    if len(lora) * len({start for each in lora for start in each.steps}) > _MAX_LORA_ENTRIES:
        raise MoetuneError("its LoRA files would not fit a ConfigMap; tune fewer ranks or tokens")
    return result


def first_usable(stored: Iterable[Stored], work: PlanWork | TuneWork) -> TaskState | None:
    """Check results from the bucket as a pod's are checked, since others may write there too."""
    for each in stored:
        with suppress(MoetuneError):
            if isinstance(work, TuneWork) and validate(each.result.model_dump_json(), work):
                return replace(SUCCEEDED, result=each.result, address=each.address, reused=True)
    return None


def _outcome(batch_job: Manifest, pods: Sequence[Manifest], report: Mapping[str, str]) -> TaskState:
    output = report.get(OUTPUT, "")
    try:
        work = _work_of(batch_job)
        if isinstance(work, PlanWork):
            files, cause = report.get(MODEL_FILES, ""), report.get(CAUSE, "")[:64]
            state = replace(SUCCEEDED, output=output, message=report.get(SKIPPED, ""), cause=cause)
            return replace(state, model_files=files if _PACKED.fullmatch(files) else "")
        if not output and (why := report.get(SKIPPED)):
            return replace(SUCCEEDED, reason=NOTHING_TO_TUNE, message=why)
        statuses = live_pod(pods).get("status", {}).get("containerStatuses") or [{}]
        result = validate(output, work)
        return replace(SUCCEEDED, result=result, image_digest=digest_of(statuses[0]))
    except MoetuneError as error:
        return TaskState("Failed", "ResultRefused", f"The result was refused: {error}.")


def _work_of(batch_job: Manifest) -> PlanWork | TuneWork:
    """Read the work from the Job itself, since the tuning job that requested it may be gone."""
    containers = batch_job["spec"]["template"]["spec"]["containers"]
    env = {v["name"]: v.get("value", "") for each in containers for v in each.get("env", ())}
    try:
        return Task.from_variables(env).work
    except ValidationError:
        raise MoetuneError("its Job has no task") from None


def _progress(report: Mapping[str, str]) -> TaskState:
    try:
        progress = Progress.from_json(report.get(PROGRESS, ""))
    except ValidationError:
        progress = Progress(percent=0, text="starting")
    return TaskState("Running", "Running", progress.text, min(max(progress.percent, 0), 99))


def _phase(pod: Manifest) -> str:
    return str(pod.get("status", {}).get("phase", "Pending"))


def _was_evicted(pod: Manifest) -> bool:
    return diagnose.condition(pod, "DisruptionTarget") is not None
