"""Limits how many workloads restart at once, in the cluster and in each job or policy.

The jobs' statuses are the record. This is rebuilt from them before any job is reconciled.
"""

import threading
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta

from moetune_operator._resource.names import Key
from moetune_operator._resource.spec import MAX_DEADLINE_SECONDS

# A job that can no longer be reconciled must not hold its places for ever.
_LONGEST = timedelta(seconds=MAX_DEADLINE_SECONDS + 900)


@dataclass(frozen=True)
class Demand:
    group: Hashable  # The jobs of one group share `limit`.
    limit: int = 1
    restarting: Mapping[str, datetime] = field(default_factory=dict)  # with their last progress
    is_waiting: bool = False


class RestartSlots:
    def __init__(self, cap: int, wake: Callable[[Key], None]) -> None:
        self._cap, self._wake, self._lock = cap, wake, threading.Lock()
        self._jobs: dict[Key, Demand] = {}  # the longest waiting first

    def free(self, group: Hashable, limit: int) -> int:
        with self._lock:
            return self._free(self._holders(), group, limit)

    def claim(self, job: Key, group: Hashable, limit: int, workload: str) -> bool:
        """Take a place. The job's next `set` confirms or frees it."""
        with self._lock:
            is_taken = any(
                key != job and key[0] == job[0] and workload in each.restarting
                for key, each in self._jobs.items()
            )
            if is_taken or self._free(self._holders(), group, limit) < 1:
                return False
            own = self._jobs.get(job, Demand(group, limit))
            restarting = {**own.restarting, workload: datetime.now(UTC)}
            self._jobs[job] = replace(own, group=group, restarting=restarting)
            return True

    def set(self, job: Key, demand: Demand | None) -> None:
        """Record what a job holds and wants, and wake the first other job whose turn has come."""
        with self._lock:
            old = self._jobs.get(job)
            if demand is None or not (demand.is_waiting and old and old.is_waiting):
                self._jobs.pop(job, None)
            if demand and (demand.restarting or demand.is_waiting):
                self._jobs[job] = demand
            if old == self._jobs.get(job):
                return
            waiting = [(key, d) for key, d in self._jobs.items() if d.is_waiting and key != job]
            holders = self._holders()
            first = next((k for k, d in waiting if self._free(holders, d.group, d.limit) > 0), None)
        if first:
            self._wake(first)

    def _free(self, holders: list[Hashable], group: Hashable, limit: int) -> int:
        return min(self._cap - len(holders), limit - holders.count(group))

    def _holders(self) -> list[Hashable]:
        since = datetime.now(UTC) - _LONGEST
        return [d.group for d in self._jobs.values() for at in d.restarting.values() if at > since]
