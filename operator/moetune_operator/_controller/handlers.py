"""Registers the controller's kopf handlers, which only queue jobs and tasks for a reconcile.

A watch that breaks off may miss a deletion. So a reconcile reads its objects from the API server,
and everything is reconciled again at a fixed interval.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, get_args

import kopf
from kubernetes.dynamic.exceptions import DynamicApiError
from prometheus_client import REGISTRY, start_http_server
from urllib3.exceptions import HTTPError

from moetune._base.cluster_names import OWNER_LABEL
from moetune_operator._controller.leader_lease import RETRY_SECONDS, LeaderLease
from moetune_operator._controller.node_cache import NodeCache, NodeChange
from moetune_operator._controller.own_writes import OwnWrites
from moetune_operator._controller.pod_setups import PodSetups
from moetune_operator._controller.policies import Policies
from moetune_operator._controller.servers import Servers
from moetune_operator._controller.traffic_reader import TrafficReader
from moetune_operator._injection import certificate
from moetune_operator._jobs.publish.sweep import sweep
from moetune_operator._jobs.reconcile import JobReconciler, demand_of
from moetune_operator._jobs.rollout import orphans
from moetune_operator._kube.client import API_VERSIONS, Api, NotLeaderError, plural
from moetune_operator._kube.name_index import NameIndex
from moetune_operator._kube.nodes import Node
from moetune_operator._policies.reconcile import ALL_POLICIES, PolicyReconciler
from moetune_operator._policies.survey import REQUESTER_PREFIX
from moetune_operator._resource.job import TuningJob
from moetune_operator._resource.names import (
    DEVICE_LABEL,
    KIND,
    POLICY_KIND,
    TASK_LABEL,
    WITHDRAWALS,
    Key,
    WorkloadKind,
)
from moetune_operator._resource.selector import Selector
from moetune_operator._runtime import metrics
from moetune_operator._runtime.kopf_setup import shrink
from moetune_operator._runtime.metrics import StatusSummary
from moetune_operator._runtime.restart_slots import RestartSlots
from moetune_operator._runtime.run_store import RunStore
from moetune_operator._runtime.settings import Settings
from moetune_operator._runtime.work_queue import ReconcileResult, WorkQueue
from moetune_operator._tasks.gpu_queue import GpuQueue
from moetune_operator._tasks.manifests import TASK_KEY_LENGTH
from moetune_operator._tasks.reconcile import TaskReconciler
from moetune_operator._tasks.requests import RequestRegistry

# The API server filters by these, so a cluster's other objects cost nothing. Run records are left
# out because they never change.
_SELECTORS = {"Job": TASK_LABEL, "ConfigMap": f"{OWNER_LABEL},!{DEVICE_LABEL}"}


def register(
    registry: kopf.OperatorRegistry, kopf_settings: kopf.OperatorSettings, settings: Settings
) -> None:
    controller = _Controller(settings)
    # These are registered as indexes because kopf holds back all events until every index is
    # filled.
    indexes: dict[str, Any] = {
        "Node": controller.node_seen,
        KIND: controller.job_seen,
        "Job": controller.task_seen,
        "ConfigMap": controller.other_seen,
        **dict.fromkeys(get_args(WorkloadKind), controller.workload_seen),
    }
    events: dict[str, Any] = {
        "Node": controller.node_changed,
        KIND: controller.job_changed,
        POLICY_KIND: controller.policy_changed,
        **dict.fromkeys(["Job", "ConfigMap"], controller.child_changed),
        **dict.fromkeys(get_args(WorkloadKind), controller.workload_changed),
    }
    for kind, handler in indexes.items():
        kopf.index(*_resource(kind), id=f"index_{plural(kind)}", registry=registry)(handler)
    for kind, handler in events.items():
        kopf.on.event(*_resource(kind), id=kind, registry=registry)(handler)
    for kind, selector in _SELECTORS.items():
        kopf_settings.watching.label_selectors[_resource(kind)] = selector
    kopf.on.startup(registry=registry, backoff=3)(controller.start)
    kopf.on.cleanup(registry=registry)(controller.stop)


def _resource(kind: str) -> tuple[str, str, str]:
    group, _, version = API_VERSIONS[kind].rpartition("/")
    return group, version, plural(kind)


def _task_of(meta: kopf.Meta) -> Key | None:
    """Return the task that an object is labelled with. A tenant may set the label to anything."""
    key = meta.labels.get(TASK_LABEL, "")
    return (meta["namespace"], key) if len(key) == TASK_KEY_LENGTH else None


@contextmanager
def _synced_on_error(mark_synced: Callable[[Key], None], key: Key) -> Iterator[None]:
    """Mark the key as synced if its reconcile raises, unless the API server is at fault.

    Otherwise one tenant's broken object would keep all others waiting after a restart.
    """
    try:
        yield
    except (DynamicApiError, HTTPError, NotLeaderError):
        raise
    except Exception:
        mark_synced(key)
        raise


class _Controller:
    """The `_seen` handlers read whole objects and shrink them. The `_changed` ones come after."""

    def __init__(self, settings: Settings) -> None:
        self._lease = LeaderLease(Api(), settings.namespace, settings.lease_name)
        api = Api(may_write=self._lease.is_held)
        self._api, self._settings, self._timers = api, settings, settings.timers
        self._job_queue = WorkQueue("job", self._reconcile_job, max_delay=self._timers.max_backoff)
        self._task_queue = WorkQueue(
            "task", self._reconcile_task, max_delay=self._timers.max_backoff
        )
        wake_job, wake_task = self._waker(self._wake_requester), self._waker(self._task_queue.add)
        self._requests = RequestRegistry(wake_job, wake_task)
        self._gpu_queue = GpuQueue(settings.max_gpus, wake_task)
        self._nodes, self._own_writes = NodeCache(), OwnWrites()
        self._servers = Servers(api, settings, self._pods_changed)
        self._name_index = NameIndex(api)
        common = api, self._name_index, RunStore(settings), self._requests
        self._slots = RestartSlots(settings.max_restarts, wake_job)
        self._traffic = TrafficReader(self._job_queue.add)
        self._job_reconciler = JobReconciler(
            *common, settings, self._slots, self._own_writes.add, self._servers.gpu_requests
        )
        self._task_reconciler = TaskReconciler(*common, self._gpu_queue, settings)

        self._started = False  # whether the first lists have been read
        self._jobs: dict[Key, StatusSummary] = {}
        self._followed: dict[Key, tuple[str, str]] = {}  # by job: its workload's kind and name

        self._unused: set[Key] = set()  # ConfigMaps of files, at the last sweep
        self._observing: set[Key] = set()  # the jobs whose traffic is read
        policies = PolicyReconciler(api, self._requests, settings, self._own_writes.add)
        caches = self._servers, self._nodes, self._jobs
        self._policies = Policies(policies, *caches, lambda: self._started, self._timers)
        self._requests.mark_unsynced(ALL_POLICIES)
        load = self._gpu_queue.load, settings.max_gpus
        REGISTRY.register(metrics.Gauges(self._jobs, lambda: policies.statuses, *load))
        setups = self._job_reconciler.pod_setups
        REGISTRY.register(PodSetups(self._servers.all_pods, self._nodes.nodes, setups))

    async def start(self, **_: Any) -> None:
        self._loop = asyncio.get_running_loop()
        # kopf answers probes only after this handler, and a standby is healthy too.
        probes, _thread = start_http_server(self._settings.health_port, self._settings.address)
        try:
            while not (self._lease.is_held() or await asyncio.to_thread(self._lease.try_acquire)):
                await asyncio.sleep(RETRY_SECONDS)
            await asyncio.to_thread(self._name_index.fill, self._settings.watch_namespaces or [""])
            await self._servers.start()
        finally:
            probes.shutdown()
            probes.server_close()
        self._policies.read_again()
        WorkQueue("resync", self._resync).add(("", ""), after=self._timers.resync)
        WorkQueue("sweep", self._sweep).add(("", ""), after=self._timers.sweep)
        if webhook := self._settings.certificate_for:
            WorkQueue("certificate", self._renew).add((self._settings.namespace, webhook))

    async def stop(self, **_: Any) -> None:
        await asyncio.to_thread(self._lease.release)

    async def node_seen(self, body: kopf.Body, **_: Any) -> None:
        self._set_node(body.meta["name"], Node.of(dict(body)))
        shrink(body)

    async def job_seen(self, body: kopf.Body, **_: Any) -> None:
        key = body.meta["namespace"], body.meta["name"]
        if not self._started:
            self._requests.mark_unsynced(key)
            if body.status.get("rollout"):
                self._slots.set(key, demand_of(TuningJob.of(dict(body))))
        self._jobs[key] = StatusSummary.of(dict(body))
        self._servers.set_selector(key, Selector.of(dict(body.spec)))
        self._policies.set_job(key, dict(body))
        is_observing = body.spec.get("tuning", {}).get("traffic") == "observed"
        (self._observing.add if is_observing else self._observing.discard)(key)
        self._followed.pop(key, None)
        if reference := body.spec.get("workloadRef"):
            self._followed[key] = reference["kind"], reference["name"]
        shrink(body)

    async def task_seen(self, body: kopf.Body, **_: Any) -> None:
        if not self._started and not body.status.get("succeeded") and (task := _task_of(body.meta)):
            self._gpu_queue.mark_unsynced(task)
        shrink(body)

    async def workload_seen(self, body: kopf.Body, **_: Any) -> None:
        key = body.meta["namespace"], f"{body['kind']}/{body.meta['name']}"
        self._servers.set_annotations(key, body.meta.annotations)
        shrink(body)

    async def other_seen(self, body: kopf.Body, **_: Any) -> None:
        shrink(body)

    async def node_changed(self, meta: kopf.Meta, event: kopf.RawEvent, **_: Any) -> None:
        self._started = True
        if event["type"] == "DELETED":
            self._set_node(meta["name"], None)

    async def job_changed(self, meta: kopf.Meta, event: kopf.RawEvent, **_: Any) -> None:
        self._started = True
        if not self._own_writes.caused(event):
            self._job_queue.add((meta["namespace"], meta["name"]))

    async def policy_changed(self, event: kopf.RawEvent, **_: Any) -> None:
        self._started = True
        if not self._own_writes.caused(event):
            self._policies.read_again()

    async def child_changed(self, meta: kopf.Meta, event: kopf.RawEvent, **_: Any) -> None:
        self._started = True
        if event["type"] != "DELETED":
            self._name_index.add(dict(event["object"]))
        if task := _task_of(meta):
            self._task_queue.add(task)
        elif TASK_LABEL not in meta.labels and not self._own_writes.caused(event):
            self._wake_requester((meta["namespace"], meta.labels.get(OWNER_LABEL, "")))

    async def workload_changed(self, body: kopf.Body, event: kopf.RawEvent, **_: Any) -> None:
        namespace, workload = body.meta["namespace"], (body["kind"], body.meta["name"])
        if event["type"] == "DELETED":
            self._servers.set_annotations((namespace, "/".join(workload)), None)
        self._policies.workload_changed(namespace, "/".join(workload))
        for key, summary in self._jobs.items() if self._slots.taken() else ():
            if key[0] == namespace and "/".join(workload) in summary.restarting:
                self._job_queue.add(key)
        for key, followed in self._followed.items():
            if (key[0], followed) == (namespace, workload):
                self._job_queue.add(key)

    def _set_node(self, name: str, node: Node | None) -> None:
        if (change := self._nodes.set(name, node)) is not NodeChange.NONE:
            is_new = change is NodeChange.KINDS
            if is_new:
                self._policies.wake()
            self._wake_jobs({key for key, job in self._jobs.items() if is_new or not job.ready})

    def _pods_changed(self, jobs: set[Key]) -> None:
        self._wake_jobs(jobs)
        self._policies.wake()
        for key in jobs - self._jobs.keys():  # The job may be applied a moment after its pods.
            if not key[1].startswith(REQUESTER_PREFIX):  # A label could claim to be a policy.
                self._job_queue.add(key, after=self._timers.missing_job)

    def _wake_jobs(self, keys: set[Key]) -> None:
        # Before the first lists are complete, a reconcile would see too few nodes and pods.
        for key in keys & self._jobs.keys() if self._started else ():
            self._job_queue.add(key)

    def _wake_requester(self, key: Key) -> None:
        if key[1].startswith(REQUESTER_PREFIX):
            self._policies.wake()
        elif key[1] == WITHDRAWALS:
            self._wake_jobs({job for job in self._jobs if job[0] == key[0]})
        else:
            self._job_queue.add(key, after=0 if self._started else self._timers.missing_job)

    def _waker(self, add: Callable[[Key], None]) -> Callable[[Key], None]:
        def wake(key: Key) -> None:
            self._loop.call_soon_threadsafe(add, key)

        return wake

    async def _reconcile_job(self, key: Key) -> ReconcileResult:
        if not self._started:  # Only a pod's label has named it, and the lists are not complete.
            return ReconcileResult(again_in=self._timers.missing_job)
        nodes = dict(self._nodes.nodes)
        pods = self._servers.of_job(key, read_logs=key in self._jobs)
        traffic = self._traffic.of_job(key, pods) if key in self._observing else None
        with _synced_on_error(self._requests.mark_synced, key):
            reconcile = partial(self._job_reconciler.reconcile, key, nodes, pods, traffic)
            outcome = await asyncio.to_thread(reconcile)
        if outcome is None or key not in self._observing:
            self._traffic.forget(key)
        if outcome is None:
            self._observing.discard(key)
            self._policies.set_job(key, None)
            self._jobs.pop(key, None)
            self._followed.pop(key, None)
            self._servers.set_selector(key, None)
        return outcome or ReconcileResult()

    async def _reconcile_task(self, key: Key) -> ReconcileResult:
        with _synced_on_error(self._gpu_queue.drop, key):
            return await asyncio.to_thread(self._task_reconciler.reconcile, key)

    async def _renew(self, key: Key) -> ReconcileResult:
        await asyncio.to_thread(certificate.keep_current, self._api, *key)
        return ReconcileResult(again_in=self._timers.certificate)

    async def _sweep(self, key: Key) -> ReconcileResult:
        scopes = self._settings.watch_namespaces or [""]
        self._unused = await asyncio.to_thread(sweep, self._api, scopes, self._unused)
        if self._settings.may_restart:
            is_free = all(each.node for each in self._servers.gpu_requests().values())
            await asyncio.to_thread(orphans.restore, self._api, scopes, may_resume=is_free)
        return ReconcileResult(again_in=self._timers.sweep)

    async def _resync(self, key: Key) -> ReconcileResult:
        known, nodes = set(self._nodes.nodes), self._api.scan("Node")
        names = await asyncio.to_thread(lambda: {node["metadata"]["name"] for node in nodes})
        for name in known - names:
            self._set_node(name, None)
        self._own_writes.clear()
        self._policies.read_again()
        for job in self._jobs:
            self._job_queue.add(job)
        for task in self._requests.tasks():
            self._task_queue.add(task)
        return ReconcileResult(again_in=self._timers.resync)
