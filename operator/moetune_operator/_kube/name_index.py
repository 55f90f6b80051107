"""Knows the names of our Jobs and ConfigMaps, so that each can be read by name.

To list by label, an API server may read the whole namespace from etcd, and a fleet's cost would
grow with its square. A name too many here is harmless: it is dropped once it is not found.
"""

import threading
from collections.abc import Iterable

from moetune._base.cluster_names import OWNER_LABEL
from moetune_operator._kube.client import Api
from moetune_operator._resource.names import TASK_LABEL, Key, Manifest

_Shelf = tuple[str, str, str, str]  # kind, label, namespace and the label's value


class Directory:
    def __init__(self, api: Api) -> None:
        self._api, self._lock = api, threading.Lock()
        self._names: dict[_Shelf, set[str]] = {}

    def fill(self, namespaces: Iterable[str]) -> None:
        for namespace in namespaces:
            for kind in ("Job", "ConfigMap"):
                for body in self._api.scan(kind, namespace, OWNER_LABEL):
                    self.note(body | {"kind": kind})

    def note(self, body: Manifest) -> None:
        """Before it is created, since a call that times out may still take effect."""
        with self._lock:
            self._names.setdefault(_shelf(body), set()).add(body["metadata"]["name"])

    def of_task(self, kind: str, task: Key) -> list[Manifest]:
        return self._read((kind, TASK_LABEL, *task))

    def of_job(self, job: Key) -> list[Manifest]:
        """Its ConfigMaps, without the reports."""
        return self._read(("ConfigMap", OWNER_LABEL, *job))

    def forget(self, job: Key) -> None:
        with self._lock:
            self._names.pop(("ConfigMap", OWNER_LABEL, *job), None)

    def _read(self, shelf: _Shelf) -> list[Manifest]:
        """Those that are not being deleted, the oldest first."""
        kind, _, namespace, _ = shelf
        with self._lock:
            names = sorted(self._names.get(shelf, ()))
        bodies = (self._api.get(kind, namespace, name) for name in names)
        found = {b["metadata"]["name"]: b for b in bodies if b and _shelf(b) == shelf}
        with self._lock:
            if left := self._names.pop(shelf, set()) - (set(names) - found.keys()):
                self._names[shelf] = left
        alive = (body for body in found.values() if "deletionTimestamp" not in body["metadata"])
        return sorted(alive, key=lambda body: body["metadata"]["creationTimestamp"])


def _shelf(body: Manifest) -> _Shelf:
    labels = body["metadata"].get("labels", {})
    label = TASK_LABEL if TASK_LABEL in labels else OWNER_LABEL
    return body["kind"], label, body["metadata"]["namespace"], labels.get(label, "")
