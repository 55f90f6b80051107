"""Passes requests from jobs to tasks, and states back. It is rebuilt after a restart."""

import threading
from collections.abc import Callable, Mapping, Sequence

from moetune_operator._resource.names import Key
from moetune_operator._tasks.state import TaskRequest, TaskState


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
