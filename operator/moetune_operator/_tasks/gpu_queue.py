"""Divides the cluster's cap on tuning GPUs fairly among the namespaces."""

import itertools
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from moetune_operator._resource.names import Key
from moetune_operator._tasks.state import TaskState


@dataclass(frozen=True)
class GpuRequest:
    tenant: str
    gpus: int
    scheduling_hash: Key  # the pod's namespace, and a digest of its spec
    blocker: TaskState | None = None  # why an admitted task's pod does not start


class GpuQueue:
    """Admits the namespace that holds the fewest GPUs, and then the one served longest ago.

    A pod that cannot start holds back the pods that are scheduled alike, which would only use up
    the cap.
    """

    def __init__(self, cap: int, wake: Callable[[Key], None]) -> None:
        self._cap, self._wake = cap, wake
        self._lock = threading.Lock()
        self._holding: dict[Key, GpuRequest] = {}
        self._granted: dict[Key, GpuRequest] = {}
        self._waiting: dict[Key, GpuRequest] = {}
        self._unsynced: set[Key] = set()
        self._served: dict[str, int] = {}
        self._clock = itertools.count(1)

    def mark_unsynced(self, task: Key) -> None:
        """Admit nothing until this task, which may hold GPUs already, is reconciled."""
        with self._lock:
            self._unsynced.add(task)

    def drop(self, task: Key) -> None:
        """Forget a task whose objects cannot be read, so that it holds back no other."""
        self.hold(task, None)
        self.leave(task)

    def hold(self, task: Key, gpu_request: GpuRequest | None) -> None:
        """Record the GPUs that the task's Job holds now, if any."""
        with self._lock:
            self._unsynced.discard(task)
            before = self._holding.pop(task, None)
            if gpu_request:
                self._holding[task] = gpu_request
                self._granted.pop(task, None)
                self._waiting.pop(task, None)
            if (before and before.blocker) != (gpu_request and gpu_request.blocker):
                alike = {each.scheduling_hash for each in (before, gpu_request) if each}
                for key, waiting in self._waiting.items():
                    if waiting.scheduling_hash in alike:
                        self._wake(key)
            self._grant()

    def ask(self, task: Key, gpu_request: GpuRequest) -> bool:
        """Return whether the task may start. If not, it is woken once it may."""
        with self._lock:
            if task not in self._granted:
                self._waiting[task] = gpu_request
                self._grant(asker=task)
            return task in self._granted

    def leave(self, task: Key) -> None:
        with self._lock:
            if self._granted.pop(task, None) or self._waiting.pop(task, None):
                self._grant()

    def blocker(self, scheduling_hash: Key) -> TaskState | None:
        with self._lock:
            return self._blockers().get(scheduling_hash)

    def is_contended(self) -> bool:
        """Return whether a task that could run is waiting for the cap."""
        with self._lock:
            return not self._unsynced and self._next() is not None

    def load(self) -> tuple[int, int]:
        """Return the number of GPUs taken and the number of tasks waiting."""
        with self._lock:
            return self._taken().total(), len(self._waiting)

    def _grant(self, asker: Key | None = None) -> None:
        # No task overtakes the next one, or a task of many GPUs would wait for ever.
        while not self._unsynced and (task := self._next()):
            if self._taken().total() + self._waiting[task].gpus > self._cap:
                return
            gpu_request = self._granted[task] = self._waiting.pop(task)
            self._served[gpu_request.tenant] = next(self._clock)
            if task != asker:
                self._wake(task)

    def _next(self) -> Key | None:
        taken, stuck = self._taken(), self._blockers()
        ranks = {
            task: (taken[each.tenant], self._served.get(each.tenant, 0))
            for task, each in self._waiting.items()
            if each.scheduling_hash not in stuck
        }
        return min(ranks, key=ranks.__getitem__, default=None)

    def _taken(self) -> Counter[str]:
        taken: Counter[str] = Counter()
        for gpu_request in (*self._holding.values(), *self._granted.values()):
            taken[gpu_request.tenant] += gpu_request.gpus
        return taken

    def _blockers(self) -> dict[Key, TaskState]:
        return {
            each.scheduling_hash: each.blocker for each in self._holding.values() if each.blocker
        }
