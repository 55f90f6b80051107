"""The controller's handlers. Each only says which job to look at again."""

import asyncio
from typing import Any

import kopf

from moetune_operator._api import Api
from moetune_operator._devices import Node
from moetune_operator._names import GROUP, OWNER_LABEL, PLURAL, VERSION
from moetune_operator._queue import Key, WorkQueue
from moetune_operator._reconcile import Reconciler
from moetune_operator._settings import Settings

_NODES = ("", "v1", "nodes")
_CHILDREN = (("batch", "v1", "jobs"), ("", "v1", "pods"), ("", "v1", "configmaps"))


def register(
    registry: kopf.OperatorRegistry, tuning: kopf.OperatorSettings, settings: Settings
) -> None:
    controller = _Controller(Reconciler(Api(), settings))
    # As an index, because kopf then holds back all events until every node is known.
    kopf.index(*_NODES, id="nodes", registry=registry)(controller.node_seen)
    kopf.on.event(*_NODES, registry=registry)(controller.node_changed)
    kopf.on.event(GROUP, VERSION, PLURAL, registry=registry)(controller.job_changed)
    for resource in _CHILDREN:
        # Filtered by the API server, so a cluster's other pods cost nothing.
        tuning.watching.label_selectors[resource] = OWNER_LABEL
        kopf.on.event(*resource, registry=registry)(controller.child_changed)


class _Controller:
    def __init__(self, reconciler: Reconciler) -> None:
        self._reconciler = reconciler
        self._queue = WorkQueue(self._reconcile)
        self._jobs: set[Key] = set()
        self._nodes: dict[str, Node] = {}

    async def node_seen(self, meta: kopf.Meta, body: kopf.Body, **_: Any) -> None:
        if self._nodes.get(meta["name"]) != (node := Node.of(dict(body))):
            self._nodes[meta["name"]] = node
            self._look_at_all()

    async def node_changed(self, meta: kopf.Meta, event: kopf.RawEvent, **_: Any) -> None:
        if event["type"] == "DELETED":
            self._nodes.pop(meta["name"], None)
            self._look_at_all()

    async def job_changed(self, meta: kopf.Meta, event: kopf.RawEvent, **_: Any) -> None:
        key = meta["namespace"], meta["name"]
        (self._jobs.discard if event["type"] == "DELETED" else self._jobs.add)(key)
        self._queue.add(key)

    async def child_changed(self, meta: kopf.Meta, **_: Any) -> None:
        if owner := meta.labels.get(OWNER_LABEL):
            self._queue.add((meta["namespace"], owner))

    def _look_at_all(self) -> None:
        for key in self._jobs:
            self._queue.add(key)

    async def _reconcile(self, key: Key) -> bool:
        return await asyncio.to_thread(self._reconciler.reconcile, *key, list(self._nodes.values()))
