"""Indexes the names of our Jobs and ConfigMaps by label, so that each can be read by name.

To list by label, an API server may read the whole namespace from etcd, so the cost of many jobs
would grow with their square. A stale name here is harmless: it is dropped once it is not found.
"""

import json
import threading
from collections.abc import Iterable

from moetune._base.cluster_names import OWNER_LABEL
from moetune_operator._kube.client import MAX_MIB, Api, TooLargeError
from moetune_operator._resource.names import TASK_LABEL, Key, Manifest

_MAX_OBJECTS = 500  # of one job or task
_IndexKey = tuple[str, str, str, str]  # kind, label, namespace and the label's value


class NameIndex:
    def __init__(self, api: Api) -> None:
        self._api, self._lock = api, threading.Lock()
        self._names: dict[_IndexKey, set[str]] = {}

    def fill(self, namespaces: Iterable[str]) -> None:
        for namespace in namespaces:
            for kind in ("Job", "ConfigMap"):
                for body in self._api.scan(kind, namespace, OWNER_LABEL):
                    self.add(body | {"kind": kind})

    def add(self, body: Manifest) -> None:
        """Index an object. Call this before creating it, as a call that times out may succeed."""
        with self._lock:
            self._names.setdefault(_index_key(body), set()).add(body["metadata"]["name"])

    def of_task(self, kind: str, task: Key) -> list[Manifest]:
        return self._read((kind, TASK_LABEL, *task))

    def of_job(self, job: Key) -> list[Manifest]:
        """Read a job's ConfigMaps, except the reports of its pods."""
        return self._read(("ConfigMap", OWNER_LABEL, *job))

    def forget(self, job: Key) -> None:
        with self._lock:
            self._names.pop(("ConfigMap", OWNER_LABEL, *job), None)

    def _read(self, index_key: _IndexKey) -> list[Manifest]:
        """Read the indexed objects that are not being deleted, the oldest first."""
        kind, label, namespace, value = index_key
        with self._lock:
            names = sorted(self._names.get(index_key, ()))
        found, size = {}, 0
        for name in names:
            if (body := self._api.get(kind, namespace, name)) and _index_key(body) == index_key:
                found[name], size = body, size + len(json.dumps(body))
            if size > MAX_MIB * 2**20 or len(found) > _MAX_OBJECTS:
                raise TooLargeError(
                    f"The {kind}s labelled {label}={value} are more than {_MAX_OBJECTS}, or take "
                    f"over {MAX_MIB} MiB. Remove those that moetune did not make."
                )
        with self._lock:
            if left := self._names.pop(index_key, set()) - (set(names) - found.keys()):
                self._names[index_key] = left
        alive = (body for body in found.values() if "deletionTimestamp" not in body["metadata"])
        return sorted(alive, key=lambda body: body["metadata"]["creationTimestamp"])


def _index_key(body: Manifest) -> _IndexKey:
    labels = body["metadata"].get("labels", {})
    label = TASK_LABEL if TASK_LABEL in labels else OWNER_LABEL
    return body["kind"], label, body["metadata"]["namespace"], labels.get(label, "")
