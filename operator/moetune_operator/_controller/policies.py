"""Runs the policies' reconcile whenever something that bears on them has changed."""

import asyncio
from collections.abc import Callable, Mapping

from moetune_operator._controller.node_cache import NodeCache
from moetune_operator._controller.servers import Servers
from moetune_operator._policies.jobs import OwnedJob
from moetune_operator._policies.reconcile import ALL_POLICIES, Cluster, PolicyReconciler
from moetune_operator._resource.names import Key, Manifest
from moetune_operator._runtime.metrics import StatusSummary
from moetune_operator._runtime.settings import Timers
from moetune_operator._runtime.work_queue import ReconcileResult, WorkQueue


class Policies:
    """All methods run in the event loop."""

    def __init__(
        self,
        reconciler: PolicyReconciler,
        servers: Servers,
        nodes: NodeCache,
        jobs: Mapping[Key, StatusSummary],
        has_started: Callable[[], bool],
        timers: Timers,
    ) -> None:
        self._reconciler, self._servers, self._nodes, self._jobs = reconciler, servers, nodes, jobs
        self._has_started, self._queue = has_started, WorkQueue("policy", self._reconcile)
        self._timers = timers
        self._owned: dict[Key, OwnedJob] = {}
        self._are_any = True  # until they have been read

    def wake(self) -> None:
        """Reconcile soon, if there is any policy."""
        if self._are_any:
            self._queue.add(ALL_POLICIES)

    def read_again(self) -> None:
        self._reconciler.departures.forget_workloads()
        self._queue.add(ALL_POLICIES)

    def set_job(self, key: Key, body: Manifest | None) -> None:
        self._owned.pop(key, None)
        if body and (job := OwnedJob.of(body)):
            self._owned[key] = job
        self.wake()

    def workload_changed(self, namespace: str, workload: str) -> None:
        if self._reconciler.departures.workload_changed((namespace, workload)):
            self.wake()

    async def _reconcile(self, key: Key) -> ReconcileResult:
        await asyncio.sleep(self._timers.policy_gather)
        if not self._has_started():
            return ReconcileResult(again_in=0)
        bodies = await asyncio.to_thread(self._reconciler.read_policies)
        self._are_any = bool(bodies)
        pods = self._servers.everywhere() if bodies else {}
        nodes = list(self._nodes.nodes.values())
        cluster = Cluster(pods, nodes, dict(self._jobs), dict(self._owned))
        return await asyncio.to_thread(self._reconciler.reconcile, bodies, cluster)
