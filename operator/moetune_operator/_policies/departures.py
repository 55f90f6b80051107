"""Tells whether a server without pods has left for good, or may come back."""

import time
from collections.abc import Collection, Sequence
from typing import get_args

from moetune_operator._kube.client import Api
from moetune_operator._kube.progress import is_available, wanted_pods
from moetune_operator._resource.names import Key, WorkloadKind

# For an owner that moetune cannot read, such as a RayCluster, and that may be scaled to zero.
_UNREADABLE_SECONDS = 24 * 3600
_READABLE = get_args(WorkloadKind)


class Departures:
    """A restart of the controller forgets the times, which only delays a job's deletion."""

    def __init__(self, api: Api, grace: float) -> None:
        self._api, self._grace = api, grace
        self._since: dict[Key, float] = {}  # by job
        self._resting: dict[Key, bool] = {}  # by workload

    def seconds_left(
        self, job: Key, workloads: Sequence[str], with_pods: Collection[str]
    ) -> float | None:
        """Return when the job is to go, or None if it stays. `with_pods` now run other servers."""
        idle = [name for name in workloads if name not in with_pods]
        if any(self._is_resting((job[0], name)) for name in idle):
            self._since.pop(job, None)
            return None
        is_unreadable = any(name.partition("/")[0] not in (*_READABLE, "Pod") for name in idle)
        waited = time.monotonic() - self._since.setdefault(job, time.monotonic())
        return (_UNREADABLE_SECONDS if is_unreadable else self._grace) - waited

    def keep_only(self, jobs: Collection[Key]) -> None:
        self._since = {job: since for job, since in self._since.items() if job in jobs}

    def workload_changed(self, workload: Key) -> bool:
        """Return whether that matters to any job."""
        return self._resting.pop(workload, None) is not None

    def forget_workloads(self) -> None:
        self._resting = {}

    def _is_resting(self, workload: Key) -> bool:
        """Return whether it is scaled to zero, or is between its old pods and its new ones."""
        kind, _, name = workload[1].partition("/")
        if (known := self._resting.get(workload)) is not None or kind not in _READABLE:
            return bool(known)
        self._resting[workload] = False  # First, so that a change during the call is noticed.
        try:
            body = self._api.get(kind, workload[0], name)
        except Exception:
            self._resting.pop(workload, None)
            raise
        is_resting = body is not None and not (wanted_pods(body) and is_available(body))
        if workload in self._resting:
            self._resting[workload] = is_resting
        return is_resting
