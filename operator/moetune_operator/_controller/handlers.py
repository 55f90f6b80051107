"""Registers the controller's kopf handlers, which only queue jobs and tasks for a reconcile.

A watch that breaks off may miss a deletion. So a reconcile reads its objects from the API server,
and everything is reconciled again at a fixed interval.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, get_args

import kopf
from kubernetes.dynamic.exceptions import DynamicApiError
from prometheus_client import REGISTRY, start_http_server
from urllib3.exceptions import HTTPError

from moetune._base.cluster_names import OWNER_LABEL
from moetune_operator._controller import gauges
from moetune_operator._controller.leader_lease import RETRY_SECONDS, LeaderLease
from moetune_operator._controller.servers import Servers
from moetune_operator._controller.traffic_reader import TrafficReader
from moetune_operator._injection import certificate
from moetune_operator._jobs.client import demand_of
from moetune_operator._jobs.publish.sweep import sweep
from moetune_operator._jobs.reconcile import JobReconciler
from moetune_operator._jobs.rollout import orphans
from moetune_operator._kube.client import API_VERSIONS, Api, NotLeaderError, plural
from moetune_operator._kube.nodes import Node
from moetune_operator._policies.jobs import OwnedJob
from moetune_operator._policies.reconcile import ALL_POLICIES, Cluster, PolicyReconciler
from moetune_operator._policies.survey import REQUESTER_PREFIX
from moetune_operator._resource.job import TuningJob
from moetune_operator._resource.names import (
    DEVICE_LABEL,
    KIND,
    POLICY_KIND,
    TASK_LABEL,
    WITHDRAWALS,
    Key,
    Manifest,
    WorkloadKind,
)
from moetune_operator._resource.selector import Selector
from moetune_operator._runtime.kopf_setup import shrink
from moetune_operator._runtime.metrics import Sample, StatusSummary
from moetune_operator._runtime.settings import Settings
from moetune_operator._runtime.work_queue import ReconcileResult, WorkQueue
from moetune_operator._tasks.manifests import TASK_KEY_LENGTH
from moetune_operator._tasks.reconcile import TaskReconciler
from moetune_operator._tasks.services import Services

# The API server filters by these, so a cluster's other objects cost nothing. Run records are left
# out because they never change.
_SELECTORS = {"Job": TASK_LABEL, "ConfigMap": f"{OWNER_LABEL},!{DEVICE_LABEL}"}


def register(
    registry: kopf.OperatorRegistry, kopf_settings: kopf.OperatorSettings, settings: Settings
) -> None:
    controller = _Controller(settings)
    # An index is used because kopf holds back all events until every index is filled.
    for kind in ("Node", KIND, "Job", "ConfigMap", *get_args(WorkloadKind)):
        kopf.index(*_resource(kind), id=f"index_{plural(kind)}", registry=registry)(controller.seen)
        kopf.on.event(*_resource(kind), id=kind, registry=registry)(controller.changed)
    kopf.on.event(*_resource(POLICY_KIND), id=POLICY_KIND, registry=registry)(controller.changed)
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
    def __init__(self, settings: Settings) -> None:
        self._lease = LeaderLease(Api(), settings.namespace, settings.lease_name)
        api = Api(may_write=self._lease.is_held)
        self._api, self._settings, self._timers = api, settings, settings.timers
        self._scopes = settings.watch_namespaces or [""]
        self._job_queue = WorkQueue("job", self._reconcile_job, self._timers.max_backoff)
        self._task_queue = WorkQueue("task", self._reconcile_task, self._timers.max_backoff)
        self._policy_queue = WorkQueue("policy", self._reconcile_policies)
        wakers = self._waker(self._wake_requester), self._waker(self._task_queue.add)
        self._services = services = Services(api, settings, *wakers)
        self._requests, self._own_writes = services.requests, services.own_writes
        self._servers = Servers(api, settings, self._pods_changed)
        self._traffic = TrafficReader(self._job_queue.add)
        self._job_reconciler = JobReconciler(services, self._servers.gpu_requests)
        self._task_reconciler = TaskReconciler(services)
        self._policies = PolicyReconciler(api, self._requests, settings, self._own_writes.add)
        self._requests.mark_unsynced(ALL_POLICIES)

        self._started = False  # whether the first lists have been read
        self._has_policies = True  # until they have been read
        self._nodes: dict[str, Node] = {}
        self._node_kinds = Counter[object]()  # Its unary plus drops those that have no node left.
        self._jobs: dict[Key, StatusSummary] = {}
        self._owned: dict[Key, OwnedJob] = {}  # the jobs of policies
        self._workloads: dict[Key, set[str]] = {}  # by job: those that it follows or restarts
        self._observing: set[Key] = set()  # the jobs whose traffic is read
        self._unused: set[Key] = set()  # ConfigMaps of files, at the last sweep
        REGISTRY.register(gauges.Gauges(self._samples))

    async def start(self, **_: Any) -> None:
        self._loop = asyncio.get_running_loop()
        # kopf answers probes only after this handler, and a standby is healthy too.
        probes, _thread = start_http_server(self._settings.health_port, self._settings.address)
        try:
            while not (self._lease.is_held() or await asyncio.to_thread(self._lease.try_acquire)):
                await asyncio.sleep(RETRY_SECONDS)
            await asyncio.to_thread(self._services.name_index.fill, self._scopes)
            await self._servers.start(self._scopes)
        finally:
            probes.shutdown()
            probes.server_close()
        self._read_policies()
        WorkQueue("resync", self._resync).add(("", ""), after=self._timers.resync)
        WorkQueue("sweep", self._sweep).add(("", ""), after=self._timers.sweep)
        if webhook := self._settings.certificate_for:
            WorkQueue("certificate", self._renew).add((self._settings.namespace, webhook))

    async def stop(self, **_: Any) -> None:
        await asyncio.to_thread(self._lease.release)

    async def seen(self, body: kopf.Body, **_: Any) -> None:
        """Keep what is needed of an object. `changed` comes after, and gets only its identity."""
        key = namespace, name = body.meta.get("namespace", ""), body.meta["name"]
        if (kind := body["kind"]) == "Node":
            self._set_node(name, Node.of(dict(body)))
        elif kind == KIND:
            self._set_job(key, dict(body))
        elif kind in get_args(WorkloadKind):
            self._servers.set_annotations((namespace, f"{kind}/{name}"), body.meta.annotations)
        may_run = kind == "Job" and not body.status.get("succeeded")
        if may_run and not self._started and (task := _task_of(body.meta)):
            self._services.gpu_queue.mark_unsynced(task)
        shrink(body)

    async def changed(self, body: kopf.Body, event: kopf.RawEvent, **_: Any) -> None:
        self._started, is_gone = True, event["type"] == "DELETED"
        key = namespace, name = body.meta.get("namespace", ""), body.meta["name"]
        if (kind := body["kind"]) in _SELECTORS and not is_gone:
            self._services.name_index.add(dict(body))
        if self._own_writes.caused(event):
            return
        if kind == KIND:
            self._job_queue.add(key)
        elif kind == POLICY_KIND:
            self._read_policies()
        elif kind == "Node" and is_gone:
            self._set_node(name, None)
        elif kind in get_args(WorkloadKind):
            self._workload_changed((namespace, f"{kind}/{name}"), is_gone=is_gone)
        elif kind in _SELECTORS and (task := _task_of(body.meta)):
            self._task_queue.add(task)
        elif kind in _SELECTORS and TASK_LABEL not in body.meta.labels:
            self._wake_requester((namespace, body.meta.labels.get(OWNER_LABEL, "")))

    def _set_job(self, key: Key, body: Manifest) -> None:
        spec, rollout = body.get("spec", {}), body.get("status", {}).get("rollout", {})
        if not self._started:
            self._requests.mark_unsynced(key)
            if rollout:
                self._services.slots.set(key, demand_of(TuningJob.of(body)))
        self._jobs[key] = StatusSummary.of(body)
        self._servers.set_selector(key, Selector.of(spec))
        self._owned.pop(key, None)
        if owned := OwnedJob.of(body):
            self._owned[key] = owned
        self._wake_policies()
        is_observing = spec.get("tuning", {}).get("traffic") == "observed"
        (self._observing.add if is_observing else self._observing.discard)(key)
        self._workloads[key] = {each["workload"] for each in rollout.get("restarting", ())}
        if reference := spec.get("workloadRef"):
            self._workloads[key].add(f"{reference['kind']}/{reference['name']}")

    def _forget_job(self, key: Key) -> None:
        for by_job in (self._jobs, self._owned, self._workloads):
            by_job.pop(key, None)
        self._observing.discard(key)
        self._servers.set_selector(key, None)
        self._wake_policies()

    def _workload_changed(self, workload: Key, *, is_gone: bool) -> None:
        if is_gone:
            self._servers.set_annotations(workload, None)
        if self._policies.departures.workload_changed(workload):
            self._wake_policies()
        followers = (job for job, names in self._workloads.items() if workload[1] in names)
        self._wake_jobs({job for job in followers if job[0] == workload[0]})

    def _set_node(self, name: str, node: Node | None) -> None:
        """Store a node, or remove it if `node` is None."""
        old, kinds = self._nodes.pop(name, None), set(+self._node_kinds)
        if old:
            self._node_kinds[old.kind] -= 1
        if node:
            self._nodes[name] = node
            self._node_kinds[node.kind] += 1
        if node == old:
            return
        # One more or one fewer of a known kind matters to waiting jobs only.
        if is_new := kinds != set(+self._node_kinds):
            self._wake_policies()
        self._wake_jobs({key for key, job in self._jobs.items() if is_new or not job.ready})

    def _wake_policies(self) -> None:
        if self._has_policies:
            self._policy_queue.add(ALL_POLICIES)

    def _read_policies(self) -> None:
        self._policies.departures.forget_workloads()
        self._policy_queue.add(ALL_POLICIES)

    def _pods_changed(self, jobs: set[Key]) -> None:
        self._wake_jobs(jobs)
        self._wake_policies()
        for key in jobs - self._jobs.keys():  # The job may be applied a moment after its pods.
            if not key[1].startswith(REQUESTER_PREFIX):  # A label could claim to be a policy.
                self._job_queue.add(key, after=self._timers.missing_job)

    def _wake_jobs(self, keys: set[Key]) -> None:
        # Before the first lists are complete, a reconcile would see too few nodes and pods.
        for key in keys & self._jobs.keys() if self._started else ():
            self._job_queue.add(key)

    def _wake_requester(self, key: Key) -> None:
        if key[1].startswith(REQUESTER_PREFIX):
            self._wake_policies()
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
        nodes = dict(self._nodes)
        pods = self._servers.of_job(key, read_logs=key in self._jobs)
        traffic = self._traffic.of_job(key, pods) if key in self._observing else None
        with _synced_on_error(self._requests.mark_synced, key):
            reconcile = partial(self._job_reconciler.reconcile, key, nodes, pods, traffic)
            outcome = await asyncio.to_thread(reconcile)
        if outcome is None:
            self._forget_job(key)
        if key not in self._observing:
            self._traffic.forget(key)
        return outcome or ReconcileResult()

    async def _reconcile_task(self, key: Key) -> ReconcileResult:
        with _synced_on_error(self._services.gpu_queue.drop, key):
            return await asyncio.to_thread(self._task_reconciler.reconcile, key)

    async def _reconcile_policies(self, key: Key) -> ReconcileResult:
        await asyncio.sleep(self._timers.policy_gather)
        if not self._started:
            return ReconcileResult(again_in=0)
        bodies = await asyncio.to_thread(self._policies.read_policies)
        self._has_policies = bool(bodies)
        pods = self._servers.everywhere() if bodies else {}
        cluster = Cluster(pods, list(self._nodes.values()), dict(self._jobs), dict(self._owned))
        return await asyncio.to_thread(self._policies.reconcile, bodies, cluster)

    def _samples(self) -> Iterator[Sample]:
        """This runs in another thread, so it reads copies."""
        yield from gauges.of_resources(list(self._jobs.values()), dict(self._policies.statuses))
        setups = dict(self._job_reconciler.pod_setups)
        yield from gauges.of_pods(self._servers.all_pods(), self._nodes, setups)
        taken, waiting = self._services.gpu_queue.load()
        yield "gpus_taken", (), taken
        yield "gpus_cap", (), self._settings.max_gpus
        yield "runs_waiting", (), waiting

    async def _renew(self, key: Key) -> ReconcileResult:
        await asyncio.to_thread(certificate.keep_current, self._api, *key)
        return ReconcileResult(again_in=self._timers.certificate)

    async def _sweep(self, key: Key) -> ReconcileResult:
        self._unused = await asyncio.to_thread(sweep, self._api, self._scopes, self._unused)
        if self._settings.may_restart:
            is_free = all(each.node for each in self._servers.gpu_requests().values())
            await asyncio.to_thread(orphans.restore, self._api, self._scopes, may_resume=is_free)
        return ReconcileResult(again_in=self._timers.sweep)

    async def _resync(self, key: Key) -> ReconcileResult:
        known, nodes = set(self._nodes), self._api.scan("Node")
        names = await asyncio.to_thread(lambda: {node["metadata"]["name"] for node in nodes})
        for name in known - names:
            self._set_node(name, None)
        self._own_writes.clear()
        self._read_policies()
        for job in self._jobs:
            self._job_queue.add(job)
        for task in self._requests.tasks():
            self._task_queue.add(task)
        return ReconcileResult(again_in=self._timers.resync)
