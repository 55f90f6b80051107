"""Decides a task's actions and answers from its requests and Jobs. It has no side effects."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

from moetune._records.result import Result
from moetune._records.task import CHECKPOINT, TuneWork
from moetune_operator._resource.names import Key, Manifest
from moetune_operator._runtime.actions import PENDING, Action, ActionPlan, Delete
from moetune_operator._runtime.run_store import LOOKUP_SECONDS, SHARED, Stored
from moetune_operator._runtime.settings import Settings
from moetune_operator._tasks.attempt import Attempt, is_usable, retrying
from moetune_operator._tasks.gpu_queue import GpuRequest
from moetune_operator._tasks.manifests import JobAnnotation, build_job, build_report, owners_among
from moetune_operator._tasks.state import STARTING, SUCCEEDED, JobTemplate, TaskRequest, TaskState

# The waits after a Job whose three pods all crashed. After nearly six hours the task has failed.
_RETRY_MINUTES = (1, 4, 16, 64, 256)
_MAX_NOTED_REQUESTS = 2000
# Pods are not watched, and their events are the only sign of a quota or a volume.
_POLL_SECONDS = {"Pending": 3, "Blocked": 10, "Running": 20}
START, LOOK_UP = "start a Job", "look up"
_LOOKING_UP = TaskState("Pending", "Starting", "Looking for an earlier run in the bucket.")
SUSPENDED = TaskState("Suspended", "Suspended", "The job is suspended.")


@dataclass(frozen=True)
class Admission:
    granted: bool
    # why this pod, or one that is scheduled alike, last failed to start
    blocker: TaskState | None = None


@dataclass(frozen=True)
class Observation:
    task: Key
    task_requests: Sequence[TaskRequest]
    attempts: Sequence[Attempt]  # the oldest first
    reports: Mapping[str, Mapping[str, str]]  # by the Job's name, the oldest first
    now: datetime
    suffix: str = ""  # random, for a new Job's name
    all_synced: bool = True  # whether every job that might want this task has been reconciled
    contended: bool = False
    # These come from earlier actions of this reconcile.
    errors: Mapping[str, str] = field(default_factory=dict)
    stored: Sequence[Stored] | None = None
    admission: Admission | None = None


@dataclass(frozen=True)
class LookUp(Action):
    scopes: tuple[str, ...]
    request: str


@dataclass(frozen=True)
class RequestAdmission(Action):
    gpu_request: GpuRequest


@dataclass(frozen=True)
class Start(Action):
    report: Manifest
    batch_job: Manifest


@dataclass(frozen=True)
class AddRequesters(Action):
    """Record on a Job which requests it runs for."""

    name: str
    annotation: JobAnnotation
    owners: list[Manifest] | None


@dataclass(frozen=True)
class Upload(Action):
    name: str
    annotation: JobAnnotation
    scope: str
    result: Result


TaskAction = LookUp | RequestAdmission | Start | AddRequesters | Upload | Delete


@dataclass(frozen=True)
class Decision:
    actions: list[TaskAction]
    states: dict[str, TaskState]  # by task request
    queued: bool
    again_in: float | None  # seconds


def decide(seen: Observation, settings: Settings) -> Decision:
    return _Decider(seen, settings).decide()


class _Decider:
    def __init__(self, seen: Observation, settings: Settings) -> None:
        self._seen, self._settings = seen, settings
        self._action_plan = ActionPlan[TaskAction](seen.errors)
        self._work_requests = [each for each in seen.task_requests if each.job_template]
        self._scheduling_hashes = {
            each.job_template.scheduling_hash for each in seen.task_requests if each.job_template
        }
        self._wanted_jobs = {each.retain_job for each in seen.task_requests if each.retain_job}
        self._delays: list[float] = []
        self._queued = False
        self._uploading: set[str] = set()  # names of Jobs

    def decide(self) -> Decision:
        self._upload()
        live = self._live()
        states, waiting = self._addresses(), []
        for task_request in self._work_requests:
            if state := self._answer(task_request, live):
                states[task_request.id] = state
            else:
                waiting.append(task_request)
        if live:
            self._add_requesters(
                live,
                [each for each in self._work_requests if states[each.id].batch_job == live.name],
            )
        self._clean_up(live, keep_checkpoint=bool(waiting) or SUSPENDED in states.values())
        # Wait for a Job that is being deleted, since it still holds its GPUs.
        if waiting and all(attempt.is_over for attempt in self._seen.attempts):
            states |= self._obtain(waiting)
        delay = min(self._delays, default=None)
        return Decision(self._action_plan.actions, states, self._queued, delay)

    def _upload(self) -> None:
        namespace = self._seen.task[0]
        for attempt in self._seen.attempts if self._settings.s3.bucket else ():
            name, annotation = attempt.name, attempt.annotation
            if attempt.state.result and annotation.request and not annotation.address:
                # Only in the operator's namespace can no tenant have written the Job or its report.
                shared = annotation.shared and namespace == self._settings.namespace
                scope = SHARED if shared else namespace
                upload = Upload(f"upload {name}", name, annotation, scope, attempt.state.result)
                if self._action_plan.add(upload) == PENDING:
                    self._uploading.add(name)
                self._wanted_jobs.add(name)

    def _addresses(self) -> dict[str, TaskState]:
        """Answer the jobs that have saved a run already, and wait for its upload."""
        addresses = {each.name: each.annotation.address for each in self._seen.attempts}
        return {
            each.id: replace(
                SUCCEEDED, address=addresses.get(name), uploading=name in self._uploading
            )
            for each in self._seen.task_requests
            if each.wants_address and (name := each.retain_job)
        }

    def _live(self) -> Attempt | None:
        """Return the Job that is under way, unless it should be cancelled. Then delete it."""
        live = next((attempt for attempt in self._seen.attempts if not attempt.is_over), None)
        if live is None:
            return None
        self._delays.append(_POLL_SECONDS.get(live.state.phase, 3))
        gone = self._should_cancel(live) and self._delete("Job", live.name) is None
        return None if gone else live

    def _should_cancel(self, live: Attempt) -> bool:
        if live.name not in self._seen.reports:
            return True
        if live.stuck_since is None:
            return False
        waited = (self._seen.now - live.stuck_since).total_seconds()
        in_the_way = self._seen.contended and live.annotation.gpus > 0
        return self._is_outdated(live) or (in_the_way and waited > self._settings.patience_seconds)

    def _is_outdated(self, attempt: Attempt) -> bool:
        """Return whether its pod differs from a new one, as after new chart values."""
        return (
            self._seen.all_synced
            and bool(self._scheduling_hashes)
            and attempt.annotation.scheduling_hash not in self._scheduling_hashes
        )

    def _answer(self, task_request: TaskRequest, live: Attempt | None) -> TaskState | None:
        """Return the state of the Job that serves a request, or None if no existing Job does."""
        # A Job whose report was deleted has no result.
        over = [a for a in self._seen.attempts[::-1] if a.is_over and a.name in self._seen.reports]
        own = next(
            (attempt for attempt in over if task_request.id in attempt.annotation.task_requests),
            None,
        )
        if own and own.state.phase == "Succeeded":
            return self._state_of(own)
        if task_request.paused:
            return SUSPENDED
        if task_request.allow_reuse and (old := next(filter(_is_reusable, over), None)):
            return replace(self._state_of(old), reused=True)
        if live:
            return self._state_of(live)
        if own is None or self._is_outdated(own):
            return None
        if own.crashed_at is None or own.annotation.tries > len(_RETRY_MINUTES):
            return self._state_of(own)
        due = own.crashed_at + timedelta(minutes=_RETRY_MINUTES[own.annotation.tries - 1])
        if due <= self._seen.now:
            self._wanted_jobs.add(own.name)  # Until the next one starts, it has the count of tries.
            return None
        self._delays.append((due - self._seen.now).total_seconds())
        return replace(retrying(self._state_of(own).message), batch_job=own.name)

    def _state_of(self, attempt: Attempt) -> TaskState:
        self._wanted_jobs.add(attempt.name)
        return replace(attempt.state, address=attempt.annotation.address)

    def _add_requesters(self, live: Attempt, task_requests: Sequence[TaskRequest]) -> None:
        noted = dict.fromkeys(
            [*live.annotation.task_requests, *(each.id for each in task_requests)]
        )
        owners = owners_among(task_requests)
        new_owners = owners and self._seen.all_synced and _uids(owners) != _uids(live.owners)
        if new_owners or len(live.annotation.task_requests) < len(noted) <= _MAX_NOTED_REQUESTS:
            annotation = live.annotation.model_copy(
                update={"task_requests": tuple(noted)[:_MAX_NOTED_REQUESTS]}
            )
            key = f"add requesters to {live.name}"
            self._action_plan.add(
                AddRequesters(key, live.name, annotation, owners if new_owners else None)
            )

    def _obtain(self, task_requests: Sequence[TaskRequest]) -> dict[str, TaskState]:
        """Answer the requests from the bucket, or else start a new Job."""
        job_template = task_requests[0].job_template
        assert job_template is not None
        states = {}
        if scopes := next((each.scopes for each in task_requests if each.allow_reuse), ()):
            look_up = LookUp(LOOK_UP, scopes, job_template.request)
            # A bucket that fails is no reason to wait.
            if self._seen.stored is None and self._action_plan.add(look_up) in (None, PENDING):
                self._delays.append(LOOKUP_SECONDS)
                return dict.fromkeys((each.id for each in task_requests), _LOOKING_UP)
            if found := _first_usable(self._seen.stored or (), job_template):
                states = {each.id: found for each in task_requests if each.allow_reuse}
        if rest := [each for each in task_requests if each.id not in states]:
            states |= dict.fromkeys((each.id for each in rest), self._start(rest, job_template))
        return states

    def _start(self, task_requests: Sequence[TaskRequest], job_template: JobTemplate) -> TaskState:
        seen = self._seen
        if error := seen.errors.get(START):
            return TaskState("Blocked", "JobRefused", f"Cannot create the Job: {error}")
        if job_template.gpus and not (seen.admission and seen.admission.granted):
            self._queued = True
            if seen.admission is None:
                gpu_request = GpuRequest(
                    task_requests[0].tuning_job[0],
                    job_template.gpus,
                    (seen.task[0], job_template.scheduling_hash),
                )
                self._action_plan.add(RequestAdmission("ask for GPUs", gpu_request))
            elif seen.admission.blocker:
                return replace(seen.admission.blocker, batch_job=None)
            cap = self._settings.max_gpus
            return TaskState("Pending", "Queued", f"Queued: at most {cap} GPUs tune at once.")
        names = {each.id for each in task_requests}
        earlier = (
            each.annotation.tries
            for each in seen.attempts
            if names <= set(each.annotation.task_requests)
        )
        batch_job = build_job(
            task_requests, job_template, seen.suffix, min(max(earlier, default=0) + 1, 100)
        )
        report = build_report(batch_job, self._checkpoint()[1])
        self._action_plan.add(Start(START, report, batch_job))
        return STARTING

    def _checkpoint(self) -> tuple[str, str]:
        """Return the name of the newest report that has a checkpoint, and that checkpoint."""
        saved = ((name, data.get(CHECKPOINT, "")) for name, data in self._seen.reports.items())
        return [("", ""), *(each for each in saved if each[1])][-1]

    def _clean_up(self, live: Attempt | None, *, keep_checkpoint: bool) -> None:
        jobs = {attempt.name for attempt in self._seen.attempts}
        kept = self._wanted_jobs & jobs | ({self._checkpoint()[0]} if keep_checkpoint else set())
        unwanted = [("Job", name) for name in sorted(jobs - self._wanted_jobs)]
        # A report outlives its Job by one pass, so that no pod is left without one.
        unwanted += [("ConfigMap", name) for name in self._seen.reports if name not in kept | jobs]
        for kind, name in unwanted:
            if self._seen.all_synced:
                self._delete(kind, name)
            else:
                self._delays.append(2)

    def _delete(self, kind: str, name: str) -> str | None:
        return self._action_plan.add(Delete(f"delete {kind} {name}", kind, name))


def _is_reusable(attempt: Attempt) -> bool:
    result = attempt.state.result
    return attempt.state.phase == "Succeeded" and not (result and result.warnings)


def _first_usable(stored: Sequence[Stored], job_template: JobTemplate) -> TaskState | None:
    work = job_template.work
    for each in stored:
        if isinstance(work, TuneWork) and is_usable(each.result, work):
            return replace(SUCCEEDED, result=each.result, address=each.address, reused=True)
    return None


def _uids(owners: Sequence[Manifest]) -> set[str]:
    return {owner["uid"] for owner in owners}
