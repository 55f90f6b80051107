"""Passes requests from jobs to tasks, and states back. A restart rebuilds them."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from moetune._base.schema import digest
from moetune_operator._resource.names import Key, Manifest
from moetune_operator._runtime.settings import Settings
from moetune_operator._tasks.manifests import TASK_KEY_LENGTH, task_of
from moetune_operator._tasks.state import SUCCEEDED, JobTemplate, TaskRequest, TaskState

UNANSWERED = TaskState("Pending", "Starting", "Asking for a run.")


@dataclass
class TaskRequests:
    """Collects a job's or a policy's requests, and looks up their answers."""

    key: Key
    owner: Manifest  # as an owner reference
    generation: int
    states: Mapping[str, TaskState]
    settings: Settings
    paused: bool = False
    all: list[TaskRequest] = field(default_factory=list)
    is_answered: bool = True

    def ask(
        self,
        identity: object,
        job_template: JobTemplate,
        *,
        allow_reuse: bool = True,
        scopes: tuple[str, ...] = (),
    ) -> TaskState:
        namespace = self.settings.namespace if job_template.shared else self.key[0]
        task = namespace, digest(identity, length=TASK_KEY_LENGTH)
        request = TaskRequest(
            tuning_job=self.key,
            task=task,
            id=digest(self.owner["uid"], self.generation, task, length=12),
            owner=self.owner,
            job_template=job_template,
            paused=self.paused,
            allow_reuse=allow_reuse,
            scopes=scopes,
        )
        self.all.append(request)
        self.is_answered &= request.id in self.states
        return self.states.get(request.id, UNANSWERED)

    def retain_job(
        self, name: str | None, *, shared: bool, wants_address: bool = False
    ) -> TaskState | None:
        """Request that a batch Job is not deleted. Return the state of its upload, if wanted."""
        if not (name and (key := task_of(name))):
            return None
        task = self.settings.namespace if shared else self.key[0], key
        request = TaskRequest(self.key, task, digest(self.owner["uid"], name), self.owner)
        self.all.append(replace(request, retain_job=name, wants_address=wants_address))
        return self.states.get(request.id, replace(SUCCEEDED, uploading=True))


class RequestRegistry:
    def __init__(self, wake_job: Callable[[Key], None], wake_task: Callable[[Key], None]) -> None:
        self.wake_job, self.wake_task = wake_job, wake_task
        self._lock = threading.Lock()
        self._by_job: dict[Key, dict[str, TaskRequest]] = {}
        self._by_task: dict[Key, dict[str, TaskRequest]] = {}
        self._states: dict[str, TaskState] = {}
        self._unsynced: set[Key] = set()

    def mark_unsynced(self, job: Key) -> None:
        """Keep tasks from deleting anything that this job may want, until it is reconciled.

        A key without a namespace stands for all of them.
        """
        with self._lock:
            self._unsynced.add(job)

    def mark_synced(self, job: Key) -> None:
        with self._lock:
            self._unsynced.discard(job)

    def has_synced(self, namespace: str | None) -> bool:
        with self._lock:
            return not any(namespace in (None, job[0]) or not job[0] for job in self._unsynced)

    def set_requests(self, job: Key, task_requests: Sequence[TaskRequest]) -> None:
        """Replace all of a job's requests, and wake the tasks that this affects."""
        new = {each.id: each for each in task_requests}
        with self._lock:
            self._unsynced.discard(job)
            old = self._by_job.pop(job, {})
            if new:
                self._by_job[job] = new
            gone = [each for name, each in old.items() if name not in new]
            changed = [each for name, each in new.items() if old.get(name) != each]
            for task_request in new.values():
                self._by_task.setdefault(task_request.task, {})[task_request.id] = task_request
            for task_request in gone:
                self._states.pop(task_request.id, None)
                del self._by_task[task_request.task][task_request.id]
                if not self._by_task[task_request.task]:
                    del self._by_task[task_request.task]
        for task in {each.task for each in (*gone, *changed)}:
            self.wake_task(task)

    def states(self, job: Key) -> dict[str, TaskState]:
        """Return the state of each of a job's requests that has been answered."""
        with self._lock:
            names = self._by_job.get(job, ())
            return {name: self._states[name] for name in names if name in self._states}

    def tasks(self) -> list[Key]:
        with self._lock:
            return list(self._by_task)

    def for_task(self, task: Key) -> list[TaskRequest]:
        """Return the requests for a task, the oldest first."""
        with self._lock:
            return list(self._by_task.get(task, {}).values())

    def answer(self, task: Key, states: Mapping[str, TaskState]) -> None:
        with self._lock:
            task_requests = self._by_task.get(task, {})
            news = {
                n: s for n, s in states.items() if n in task_requests and self._states.get(n) != s
            }
            self._states |= news
            jobs = dict.fromkeys(task_requests[name].tuning_job for name in news)
        for job in jobs:
            self.wake_job(job)
