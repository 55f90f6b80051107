"""Decides a task's writes and answers from its requests and Jobs."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta

from moetune._records.task import CHECKPOINT
from moetune_operator._resource.names import Manifest
from moetune_operator._runtime.actions import PENDING, ActionPlan
from moetune_operator._runtime.run_store import LOOKUP_SECONDS, SHARED
from moetune_operator._tasks.attempt import Attempt, first_usable, retrying
from moetune_operator._tasks.client import Observation, TaskClient
from moetune_operator._tasks.gpu_queue import GpuRequest
from moetune_operator._tasks.manifests import build_job, owners_among
from moetune_operator._tasks.state import STARTING, SUCCEEDED, JobTemplate, TaskRequest, TaskState

# The waits after a Job whose three pods all crashed. After nearly six hours the task has failed.
_RETRY_MINUTES = (1, 4, 16, 64, 256)
_MAX_NOTED_REQUESTS = 2000
# Pods are not watched, and their events are the only sign of a quota or a volume.
_POLL_SECONDS = {"Pending": 3, "Blocked": 10, "Running": 20}
START, LOOK_UP = "start a Job", "look up"
_LOOKING_UP = TaskState("Pending", "Starting", "Looking for an earlier run in the bucket.")
SUSPENDED = TaskState("Suspended", "Suspended", "The job is suspended.")


class Decision:
    """Plans the writes as it is made. Its answers count only once it has planned none."""

    def __init__(self, client: TaskClient, seen: Observation, plan: ActionPlan) -> None:
        self._client, self._seen, self._plan = client, seen, plan
        self._namespace, self._settings = client.task[0], client.services.settings
        self._wanted_jobs = {each.retain_job for each in seen.task_requests if each.retain_job}
        self._uploading: set[str] = set()  # names of Jobs
        self.delays: list[float] = []  # seconds, after each of which it may be out of date
        self.is_queued = False
        self.states = self._decide()  # by task request

    def _decide(self) -> dict[str, TaskState]:
        self._upload()
        live, states = self._live(), self._addresses()
        work = [each for each in self._seen.task_requests if each.job_template]
        states |= {each.id: state for each in work if (state := self._answer(each, live))}
        waiting = [each for each in work if each.id not in states]
        if live:
            self._add_requesters(live, [r for r in work if states[r.id].batch_job == live.name])
        self._clean_up(keep_checkpoint=bool(waiting) or SUSPENDED in states.values())
        # Wait for a Job that is being deleted, since it still holds its GPUs.
        if waiting and all(attempt.is_over for attempt in self._seen.attempts):
            states |= self._obtain(waiting)
        return states

    def _upload(self) -> None:
        for attempt in self._seen.attempts if self._settings.s3.bucket else ():
            name, annotation, result = attempt.name, attempt.annotation, attempt.state.result
            if result and annotation.request and not annotation.address:
                # Only in the operator's namespace can no tenant have written the Job or its report.
                shared = annotation.shared and self._namespace == self._settings.namespace
                what = name, annotation, SHARED if shared else self._namespace, result
                if self._plan.add(f"upload {name}", self._client.upload, *what) == PENDING:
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
        self.delays.append(_POLL_SECONDS.get(live.state.phase, 3))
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
        new = {r.job_template.scheduling_hash for r in self._seen.task_requests if r.job_template}
        return self._seen.all_synced and bool(new) and attempt.annotation.scheduling_hash not in new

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
        self.delays.append((due - self._seen.now).total_seconds())
        return replace(retrying(self._state_of(own).message), batch_job=own.name)

    def _state_of(self, attempt: Attempt) -> TaskState:
        self._wanted_jobs.add(attempt.name)
        return replace(attempt.state, address=attempt.annotation.address)

    def _add_requesters(self, live: Attempt, task_requests: Sequence[TaskRequest]) -> None:
        """Record on a Job which requests it runs for."""
        before, owners = live.annotation.task_requests, owners_among(task_requests)
        noted = tuple(dict.fromkeys([*before, *(each.id for each in task_requests)]))
        owners = owners if self._seen.all_synced and _uids(owners) != _uids(live.owners) else []
        if owners or len(before) < len(noted) <= _MAX_NOTED_REQUESTS:
            new = live.annotation.model_copy(update={"task_requests": noted[:_MAX_NOTED_REQUESTS]})
            key = f"add requesters to {live.name}"
            self._plan.add(key, self._client.annotate, live.name, new, owners)

    def _obtain(self, task_requests: Sequence[TaskRequest]) -> dict[str, TaskState]:
        """Answer the requests from the bucket, or else start a new Job."""
        job_template = task_requests[0].job_template
        assert job_template is not None
        states = {}
        if scopes := next((each.scopes for each in task_requests if each.allow_reuse), ()):
            stored = self._plan.ask(LOOK_UP, self._client.look_up, scopes, job_template.request)
            if stored == PENDING:
                self.delays.append(LOOKUP_SECONDS)
                return dict.fromkeys((each.id for each in task_requests), _LOOKING_UP)
            # A bucket that fails is no reason to wait.
            if not isinstance(stored, str) and (found := first_usable(stored, job_template.work)):
                states = {each.id: found for each in task_requests if each.allow_reuse}
        if rest := [each for each in task_requests if each.id not in states]:
            states |= dict.fromkeys((each.id for each in rest), self._start(rest, job_template))
        return states

    def _start(self, task_requests: Sequence[TaskRequest], job_template: JobTemplate) -> TaskState:
        if error := self._plan.errors.get(START):
            return TaskState("Blocked", "JobRefused", f"Cannot create the Job: {error}")
        if job_template.gpus and (queued := self._queue(task_requests[0], job_template)):
            self.is_queued = True
            return queued
        names, earlier = {r.id for r in task_requests}, (a.annotation for a in self._seen.attempts)
        tries = max((each.tries for each in earlier if names <= set(each.task_requests)), default=0)
        batch_job = build_job(task_requests, job_template, self._seen.suffix, min(tries + 1, 100))
        self._plan.add(START, self._client.start, batch_job, self._checkpoint()[1])
        return STARTING

    def _queue(self, first: TaskRequest, job_template: JobTemplate) -> TaskState | None:
        """Ask for GPUs. Return None if they are granted, and else the state while it waits."""
        queue = self._client.services.gpu_queue
        alike = self._namespace, job_template.scheduling_hash
        if queue.ask(self._client.task, GpuRequest(first.tuning_job[0], job_template.gpus, alike)):
            return None
        # Why this pod, or one that is scheduled alike, last failed to start.
        if blocker := queue.blocker(alike) or self._client.blocker:
            return replace(blocker, batch_job=None)
        cap = self._settings.max_gpus
        return TaskState("Pending", "Queued", f"Queued: at most {cap} GPUs tune at once.")

    def _checkpoint(self) -> tuple[str, str]:
        """Return the name of the newest report that has a checkpoint, and that checkpoint."""
        saved = ((name, data.get(CHECKPOINT, "")) for name, data in self._seen.reports.items())
        return [("", ""), *(each for each in saved if each[1])][-1]

    def _clean_up(self, *, keep_checkpoint: bool) -> None:
        jobs = {attempt.name for attempt in self._seen.attempts}
        kept = self._wanted_jobs & jobs | ({self._checkpoint()[0]} if keep_checkpoint else set())
        unwanted = [("Job", name) for name in sorted(jobs - self._wanted_jobs)]
        # A report outlives its Job by one pass, so that no pod is left without one.
        unwanted += [("ConfigMap", name) for name in self._seen.reports if name not in kept | jobs]
        for kind, name in unwanted:
            if self._seen.all_synced:
                self._delete(kind, name)
            else:
                self.delays.append(2)

    def _delete(self, kind: str, name: str) -> str | None:
        delete = self._client.services.api.delete
        return self._plan.add(f"delete {kind} {name}", delete, kind, self._namespace, name)


def _is_reusable(attempt: Attempt) -> bool:
    result = attempt.state.result
    return attempt.state.phase == "Succeeded" and not (result and result.warnings)


def _uids(owners: Sequence[Manifest]) -> set[str]:
    return {owner["uid"] for owner in owners}
