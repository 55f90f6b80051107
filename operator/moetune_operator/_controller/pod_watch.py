"""Watches the cluster's pods, and passes on the few that may serve.

Pods are not watched through kopf, which keeps state for each object and misses deletions. Most of
a cluster's pods have no GPU and no label, and here each of those costs only its decoding.
"""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from functools import lru_cache, partial

from kubernetes.dynamic.exceptions import DynamicApiError
from urllib3.exceptions import HTTPError

from moetune._base.errors import summary
from moetune_operator._jobs.observe.serving_pods import ServingPod
from moetune_operator._kube.client import Api
from moetune_operator._resource.names import Key, Manifest
from moetune_operator._servers.gpu_room import GpuRequest

logger = logging.getLogger("moetune")
_RETRY_SECONDS = 2
Changes = Mapping[Key, ServingPod | None]


class PodWatch:
    def __init__(self, api: Api, namespace: str, deliver: Callable[[Changes], None]) -> None:
        self._api, self._namespace, self._deliver = api, namespace, deliver
        self._version = ""
        self._kept: set[Key] = set()
        self.gpu_requests: dict[str, GpuRequest] = {}  # of every pod, by its UID

    def list(self) -> None:
        pods: dict[Key, ServingPod | None] = {}
        read = partial(_read, lru_cache(maxsize=16)(self._api.data_of))
        gpus: dict[str, GpuRequest] = {}
        for page in self._api.pages("Pod", self._namespace, ""):
            pods |= {key: pod for key, pod in map(read, page["items"]) if pod}
            gpus |= {p["metadata"]["uid"]: own for p in page["items"] if (own := GpuRequest.of(p))}
            version = page["metadata"]["resourceVersion"]
        changes = dict.fromkeys(self._kept) | pods
        self._version, self._kept, self.gpu_requests = version, set(pods), gpus
        self._deliver(changes)

    def start(self) -> None:
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        while True:
            try:
                self._watch() if self._version else self.list()
            except Exception as error:  # The watch must outlive any outage of the API server.
                logger.warning("Cannot watch pods: %s", summary(error))
                time.sleep(_RETRY_SECONDS)

    def _watch(self) -> None:
        for event in self._api.watch("Pod", self._namespace, "", self._version):
            if event["type"] == "ERROR":  # The version is too old to go on from.
                self._version = ""
                return
            if event["type"] != "BOOKMARK":
                self._note_gpus(event["object"], is_gone=event["type"] == "DELETED")
                key, pod = _read(self._api.data_of, event["object"])
                pod = None if event["type"] == "DELETED" else pod
                if pod or key in self._kept:
                    (self._kept.add if pod else self._kept.remove)(key)
                    self._deliver({key: pod})
            self._version = event["object"]["metadata"]["resourceVersion"]

    def _note_gpus(self, body: Manifest, *, is_gone: bool) -> None:
        if not is_gone and (request := GpuRequest.of(body)):
            self.gpu_requests[body["metadata"]["uid"]] = request
        else:
            self.gpu_requests.pop(body["metadata"]["uid"], None)


def _read(
    data_of: Callable[[str, str], Mapping[str, str] | None], body: Manifest
) -> tuple[Key, ServingPod | None]:
    key = body["metadata"]["namespace"], body["metadata"]["name"]
    try:
        config_maps = partial(data_of, key[0])
        return key, ServingPod.of(body, config_maps) if ServingPod.may_serve(body) else None
    except (DynamicApiError, HTTPError):
        raise  # The watch goes on from this pod.
    except Exception:  # One tenant's pod must not hide all the others.
        logger.exception("Cannot read the pod %s/%s", *key)
        return key, None
