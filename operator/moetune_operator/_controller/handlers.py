"""The controller's handlers. Each only says which job or task to look at again.

A watch that breaks off may miss a deletion. So events leave only names and hints here, and
nodes, and everything is looked at again from time to time.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, get_args

import kopf
from kubernetes.dynamic.exceptions import DynamicApiError
from prometheus_client import REGISTRY
from urllib3.exceptions import HTTPError

from moetune._base.cluster_names import OWNER_LABEL
from moetune._base.schema import digest
from moetune_operator._injection import certificate
from moetune_operator._jobs.reconcile import JobReconciler
from moetune_operator._jobs.serving_pods import Server
from moetune_operator._kube.client import API_VERSIONS, Api, plural
from moetune_operator._kube.name_index import Directory
from moetune_operator._kube.nodes import Node
from moetune_operator._resource.names import (
    DEVICE_LABEL,
    JOB_LABEL,
    KIND,
    TASK_LABEL,
    Key,
    Manifest,
    WorkloadKind,
)
from moetune_operator._runtime import metrics
from moetune_operator._runtime.metrics import Glance
from moetune_operator._runtime.run_store import Archive
from moetune_operator._runtime.settings import Settings
from moetune_operator._runtime.work_queue import Outcome, WorkQueue
from moetune_operator._tasks.gpu_queue import Turns
from moetune_operator._tasks.reconcile import TaskReconciler
from moetune_operator._tasks.requests import Board

_RESYNC_SECONDS, _CERTIFICATE_SECONDS = 600, 10
# The API server filters, so a cluster's other objects cost nothing. Records never change.
_SELECTORS = {"Job": TASK_LABEL, "ConfigMap": f"{OWNER_LABEL},!{DEVICE_LABEL}", "Pod": JOB_LABEL}


def register(
    registry: kopf.OperatorRegistry, tuning: kopf.OperatorSettings, settings: Settings
) -> None:
    controller = _Controller(Api(), settings)
    # As indexes, because kopf then holds back all events until each of these is known.
    indexes: dict[str, Any] = {
        "Node": controller.node_seen,
        KIND: controller.job_seen,
        "Job": controller.task_seen,
        "Pod": controller.server_seen,
    }
    events: dict[str, Any] = {
        "Node": controller.node_changed,
        KIND: controller.job_changed,
        "Pod": controller.server_changed,
        **dict.fromkeys(["Job", "ConfigMap"], controller.child_changed),
        **dict.fromkeys(get_args(WorkloadKind), controller.workload_changed),
    }
    for kind, handler in indexes.items():
        kopf.index(*_resource(kind), id=f"index_{plural(kind)}", registry=registry)(handler)
    for kind, handler in events.items():
        kopf.on.event(*_resource(kind), id=kind, registry=registry)(handler)
    for kind, selector in _SELECTORS.items():
        tuning.watching.label_selectors[_resource(kind)] = selector
    kopf.on.startup(registry=registry, backoff=3)(controller.start)


def _resource(kind: str) -> tuple[str, str, str]:
    group, _, version = API_VERSIONS[kind].rpartition("/")
    return group, version, plural(kind)


@contextmanager
def _if_unreadable(excuse: Callable[[Key], None], key: Key) -> Iterator[None]:
    """One tenant's broken object must not keep all others waiting after a restart."""
    try:
        yield
    except (DynamicApiError, HTTPError):
        raise
    except Exception:
        excuse(key)
        raise


class _Controller:
    def __init__(self, api: Api, settings: Settings) -> None:
        self._api, self._settings = api, settings
        self._job_queue = WorkQueue("job", self._do_job)
        self._task_queue = WorkQueue("task", self._do_task)
        wake_job, wake_task = self._waker(self._job_queue), self._waker(self._task_queue)
        self._board, self._turns = Board(wake_job, wake_task), Turns(settings.max_gpus, wake_task)
        self._directory = Directory(api)
        common = api, self._directory, Archive(settings), self._board
        self._job_reconciler = JobReconciler(*common, settings, self._wrote)
        self._task_reconciler = TaskReconciler(*common, self._turns, settings)

        self._started = False  # whether the first lists have been read
        self._jobs: dict[Key, Glance] = {}
        self._nodes: dict[str, Node] = {}
        self._node_kinds: Counter[object] = Counter()
        self._followed: dict[Key, tuple[str, str]] = {}  # by job: its workload's kind and name
        self._servers: dict[Key, dict[str, str]] = {}  # by job: a digest of each labelled pod
        self._pods_at = "0"  # the version of the last event about one
        self._written: dict[str, str] = {}  # by UID: the version that we made
        REGISTRY.register(metrics.Gauges(self._jobs, self._turns.load, settings.max_gpus))

    async def start(self, **_: Any) -> None:
        self._loop = asyncio.get_running_loop()
        await asyncio.to_thread(self._directory.fill, self._settings.watch_namespaces or [""])
        WorkQueue("resync", self._resync).add(("", ""), after=_RESYNC_SECONDS)
        if webhook := self._settings.certificate_for:
            WorkQueue("certificate", self._renew).add((self._settings.namespace, webhook))

    async def node_seen(self, meta: kopf.Meta, body: kopf.Body, **_: Any) -> None:
        self._set_node(meta["name"], Node.of(dict(body)))

    async def job_seen(self, meta: kopf.Meta, **_: Any) -> None:
        if not self._started:
            self._board.expect((meta["namespace"], meta["name"]))

    async def task_seen(self, meta: kopf.Meta, status: kopf.Status, **_: Any) -> None:
        if not self._started and not status.get("succeeded"):
            self._turns.expect((meta["namespace"], meta.labels[TASK_LABEL]))

    async def server_seen(self, meta: kopf.Meta, **_: Any) -> None:
        job = meta["namespace"], meta.labels[JOB_LABEL]
        self._servers.setdefault(job, {}).setdefault(meta["uid"], "")

    async def node_changed(self, meta: kopf.Meta, event: kopf.RawEvent, **_: Any) -> None:
        self._started = True
        if event["type"] == "DELETED":
            self._set_node(meta["name"], None)

    async def job_changed(self, body: kopf.Body, event: kopf.RawEvent, **_: Any) -> None:
        self._started = True
        key = body["metadata"]["namespace"], body["metadata"]["name"]
        self._jobs[key] = Glance.of(dict(body))
        self._followed.pop(key, None)
        if reference := body.spec.get("workloadRef"):
            self._followed[key] = reference["kind"], reference["name"]
        if self._is_news(event):
            self._job_queue.add(key)

    async def child_changed(self, meta: kopf.Meta, event: kopf.RawEvent, **_: Any) -> None:
        self._started = True
        if event["type"] != "DELETED":
            self._directory.note(dict(event["object"]))
        if task := meta.labels.get(TASK_LABEL):
            self._task_queue.add((meta["namespace"], task))
        elif self._is_news(event):
            self._job_queue.add((meta["namespace"], meta.labels.get(OWNER_LABEL, "")))

    async def server_changed(self, body: kopf.Body, event: kopf.RawEvent, **_: Any) -> None:
        job, uid = (body["metadata"]["namespace"], body.meta.labels[JOB_LABEL]), body.meta["uid"]
        self._pods_at = body.meta["resourceVersion"]
        pods, mark = self._servers.setdefault(job, {}), digest(Server.of(dict(body)))
        if pods.get(uid) != mark or event["type"] in (None, "DELETED"):
            pods[uid] = mark
            # Its label may have named another job before.
            others = [key for key, each in self._servers.items() if key != job and uid in each]
            for key in [*others, job] if event["type"] == "DELETED" else others:
                del self._servers[key][uid]
                if not self._servers[key]:
                    del self._servers[key]
            for key in self._jobs.keys() & {job, *others}:
                self._job_queue.add(key)

    async def workload_changed(self, body: kopf.Body, **_: Any) -> None:
        namespace, workload = body.meta["namespace"], (body["kind"], body.meta["name"])
        for key, followed in self._followed.items():
            if (key[0], followed) == (namespace, workload):
                self._job_queue.add(key)

    def _set_node(self, name: str, node: Node | None) -> None:
        if (old := self._nodes.pop(name, None)) is not None:
            self._node_kinds[old.kind] -= 1
        if node is not None:
            self._nodes[name] = node
            self._node_kinds[node.kind] += 1
        if node != old:
            # One more node of a known kind is news only to jobs that are waiting.
            first = node and self._node_kinds[node.kind] == 1 and (not old or old.kind != node.kind)
            is_new = bool(first or (old and not self._node_kinds[old.kind]))
            self._look_at(lambda key: is_new or not self._jobs[key].ready)

    def _look_at(self, is_concerned: Callable[[Key], bool]) -> None:
        for key in filter(is_concerned, self._jobs):
            self._job_queue.add(key)

    def _wrote(self, body: Manifest) -> None:
        if DEVICE_LABEL not in body["metadata"].get("labels", ()):
            self._written[body["metadata"]["uid"]] = body["metadata"]["resourceVersion"]

    def _is_news(self, event: kopf.RawEvent) -> bool:
        metadata = event["object"]["metadata"]
        is_ours = self._written.pop(metadata["uid"], None) == metadata["resourceVersion"]
        return not is_ours or event["type"] in (None, "DELETED")

    def _waker(self, queue: WorkQueue) -> Callable[[Key], None]:
        def wake(key: Key) -> None:
            self._loop.call_soon_threadsafe(queue.add, key)

        return wake

    async def _do_job(self, key: Key) -> Outcome:
        nodes, pods_at = dict(self._nodes), self._pods_at if key in self._servers else ""
        with _if_unreadable(self._board.excuse, key):
            outcome = await asyncio.to_thread(self._job_reconciler.reconcile, key, nodes, pods_at)
        if outcome is None:
            self._jobs.pop(key, None)
            self._followed.pop(key, None)
        return outcome or Outcome()

    async def _do_task(self, key: Key) -> Outcome:
        with _if_unreadable(self._turns.excuse, key):
            return await asyncio.to_thread(self._task_reconciler.reconcile, key)

    async def _renew(self, key: Key) -> Outcome:
        await asyncio.to_thread(certificate.keep_current, self._api, *key)
        return Outcome(again_in=_CERTIFICATE_SECONDS)

    async def _resync(self, key: Key) -> Outcome:
        known, nodes = set(self._nodes), self._api.scan("Node")
        names = await asyncio.to_thread(lambda: {node["metadata"]["name"] for node in nodes})
        for name in known - names:
            self._set_node(name, None)
        self._written.clear()
        self._look_at(lambda key: True)
        for task in self._board.tasks():
            self._task_queue.add(task)
        return Outcome(again_in=_RESYNC_SECONDS)
