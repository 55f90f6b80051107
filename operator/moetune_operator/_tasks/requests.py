"""Where jobs leave their wishes and tasks their answers. All of it is rebuilt after a restart."""

import threading
from collections.abc import Callable, Mapping, Sequence

from moetune_operator._resource.names import Key
from moetune_operator._tasks.state import TaskState, Wish


class Board:
    def __init__(self, wake_job: Callable[[Key], None], wake_task: Callable[[Key], None]) -> None:
        self._wake_job, self._wake_task = wake_job, wake_task
        self._lock = threading.Lock()
        self._by_job: dict[Key, dict[str, Wish]] = {}
        self._by_task: dict[Key, dict[str, Wish]] = {}
        self._states: dict[str, TaskState] = {}
        self._unheard: set[Key] = set()

    def expect(self, job: Key) -> None:
        """Until it has wished, nothing that it may want counts as unwanted."""
        with self._lock:
            self._unheard.add(job)

    def excuse(self, job: Key) -> None:
        with self._lock:
            self._unheard.discard(job)

    def has_heard_all(self, namespace: str | None) -> bool:
        with self._lock:
            return not any(namespace in (None, job[0]) for job in self._unheard)

    def wish(self, job: Key, wishes: Sequence[Wish]) -> None:
        """In place of the job's earlier wishes."""
        new = {wish.id: wish for wish in wishes}
        with self._lock:
            self._unheard.discard(job)
            old = self._by_job.pop(job, {})
            if new:
                self._by_job[job] = new
            gone = [wish for name, wish in old.items() if name not in new]
            changed = [wish for name, wish in new.items() if old.get(name) != wish]
            for wish in new.values():
                self._by_task.setdefault(wish.task, {})[wish.id] = wish
            for wish in gone:
                self._states.pop(wish.id, None)
                del self._by_task[wish.task][wish.id]
                if not self._by_task[wish.task]:
                    del self._by_task[wish.task]
        for task in {wish.task for wish in (*gone, *changed)}:
            self._wake_task(task)

    def states(self, job: Key) -> dict[str, TaskState]:
        """By wish, for those that have an answer."""
        with self._lock:
            names = self._by_job.get(job, ())
            return {name: self._states[name] for name in names if name in self._states}

    def tasks(self) -> list[Key]:
        with self._lock:
            return list(self._by_task)

    def wishes(self, task: Key) -> list[Wish]:
        """The oldest first."""
        with self._lock:
            return list(self._by_task.get(task, {}).values())

    def answer(self, task: Key, states: Mapping[str, TaskState]) -> None:
        with self._lock:
            wishes = self._by_task.get(task, {})
            news = {n: s for n, s in states.items() if n in wishes and self._states.get(n) != s}
            self._states |= news
            jobs = dict.fromkeys(wishes[name].job for name in news)
        for job in jobs:
            self._wake_job(job)
