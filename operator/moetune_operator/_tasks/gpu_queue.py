"""Shares the cluster's cap on tuning GPUs out among the namespaces."""

import itertools
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from moetune_operator._resource.names import Key
from moetune_operator._tasks.state import TaskState


@dataclass(frozen=True)
class Ticket:
    tenant: str
    gpus: int
    lane: Key  # the namespace of its pod, and a digest of that pod
    obstacle: TaskState | None = None  # why the pod of a holder does not start


class Turns:
    """The next turn goes to the namespace that holds least, then to the one served longest ago.

    A pod that does not start holds back those like it, which would only take up the cap too.
    """

    def __init__(self, cap: int, wake: Callable[[Key], None]) -> None:
        self._cap, self._wake = cap, wake
        self._lock = threading.Lock()
        self._holding: dict[Key, Ticket] = {}
        self._granted: dict[Key, Ticket] = {}
        self._waiting: dict[Key, Ticket] = {}
        self._unseen: set[Key] = set()
        self._served: dict[str, int] = {}
        self._clock = itertools.count(1)

    def expect(self, task: Key) -> None:
        """It may hold GPUs from before a restart, so no turn is given until it has said."""
        with self._lock:
            self._unseen.add(task)

    def excuse(self, task: Key) -> None:
        with self._lock:
            self._unseen.discard(task)
            self._grant()

    def hold(self, task: Key, ticket: Ticket | None) -> None:
        """What the task's Job takes up now, if anything."""
        with self._lock:
            self._unseen.discard(task)
            before = self._holding.pop(task, None)
            if ticket:
                self._holding[task] = ticket
                self._granted.pop(task, None)
                self._waiting.pop(task, None)
            if (before and before.obstacle) != (ticket and ticket.obstacle):
                lanes = {each.lane for each in (before, ticket) if each}
                for behind in [key for key, each in self._waiting.items() if each.lane in lanes]:
                    self._wake(behind)
            self._grant()

    def ask(self, task: Key, ticket: Ticket) -> bool:
        """True if the task may start. Otherwise it is woken when it may."""
        with self._lock:
            if task not in self._granted:
                self._waiting[task] = ticket
                self._grant(asker=task)
            return task in self._granted

    def leave(self, task: Key) -> None:
        with self._lock:
            if self._granted.pop(task, None) or self._waiting.pop(task, None):
                self._grant()

    def obstacle(self, lane: Key) -> TaskState | None:
        with self._lock:
            return self._obstacles().get(lane)

    def is_contended(self) -> bool:
        """Whether a task that could run is waiting for the cap."""
        with self._lock:
            return not self._unseen and self._next() is not None

    def load(self) -> tuple[int, int]:
        """GPUs taken, and tasks waiting."""
        with self._lock:
            return self._taken().total(), len(self._waiting)

    def _grant(self, asker: Key | None = None) -> None:
        # Nobody passes the next in line, or a task of many GPUs would wait for ever.
        while not self._unseen and (task := self._next()):
            if self._taken().total() + self._waiting[task].gpus > self._cap:
                return
            ticket = self._granted[task] = self._waiting.pop(task)
            self._served[ticket.tenant] = next(self._clock)
            if task != asker:
                self._wake(task)

    def _next(self) -> Key | None:
        taken, stuck = self._taken(), self._obstacles()
        ranks = {
            task: (taken[ticket.tenant], self._served.get(ticket.tenant, 0))
            for task, ticket in self._waiting.items()
            if ticket.lane not in stuck
        }
        return min(ranks, key=ranks.__getitem__, default=None)

    def _taken(self) -> Counter[str]:
        taken: Counter[str] = Counter()
        for ticket in (*self._holding.values(), *self._granted.values()):
            taken[ticket.tenant] += ticket.gpus
        return taken

    def _obstacles(self) -> dict[Key, TaskState]:
        return {each.lane: each.obstacle for each in self._holding.values() if each.obstacle}
