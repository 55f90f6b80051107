"""Reads the start of each server's log in the background, and keeps only its facts."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from kubernetes.dynamic.exceptions import DynamicApiError
from urllib3.exceptions import HTTPError

from moetune_operator._jobs.observe.serving_pods import ServingPod
from moetune_operator._kube.client import Api
from moetune_operator._resource.names import Key
from moetune_operator._servers.log_facts import MAX_BYTES, LogFacts

# A pod without a readiness probe is ready before its server has started. Only then, or if the
# kubelet does not answer, is the log read again, after each of these delays.
_RETRY_SECONDS = (5, 15, 30, 60, 120, 240, 480, 960)


@dataclass
class _Reading:
    run: tuple[str, int]  # the pod's UID, and how often the container has restarted
    facts: LogFacts | None = None
    is_pending: bool = True  # until the first try has ended
    task: asyncio.Task[None] | None = None


class LogReader:
    """All methods run in the event loop."""

    def __init__(self, api: Api, changed: Callable[[str, ServingPod], None]) -> None:
        self._api, self._changed = api, changed
        self._pool = ThreadPoolExecutor(4)  # of its own, since a dead node makes each read wait
        self._readings: dict[Key, _Reading] = {}

    def with_log(self, namespace: str, pod: ServingPod) -> ServingPod:
        """Return the pod with what is known of its log, and have that read if it is due."""
        key, restarts = (namespace, pod.name), pod.ready.get(pod.facts.serving.name)
        reading = self._readings.get(key)
        if restarts is not None and (reading is None or reading.run != (pod.uid, restarts)):
            self.forget(key)
            reading = self._readings[key] = _Reading((pod.uid, restarts))
            reading.task = asyncio.create_task(self._read(namespace, pod, reading))
        if reading is None or reading.run[0] != pod.uid:
            return pod
        return replace(pod, log=reading.facts, is_log_pending=reading.is_pending)

    def forget(self, key: Key) -> None:
        if (reading := self._readings.pop(key, None)) and reading.task:
            reading.task.cancel()

    async def _read(self, namespace: str, pod: ServingPod, reading: _Reading) -> None:
        loop = asyncio.get_running_loop()
        for delay in (0, *_RETRY_SECONDS):
            await asyncio.sleep(delay)
            facts, is_final = await loop.run_in_executor(self._pool, self._facts, namespace, pod)
            if reading.is_pending or (facts and facts != reading.facts):
                reading.facts, reading.is_pending = facts, False
                self._changed(namespace, pod)
            if is_final:
                return

    def _facts(self, namespace: str, pod: ServingPod) -> tuple[LogFacts | None, bool]:
        try:
            start = self._api.log(namespace, pod.name, pod.facts.serving.name, MAX_BYTES)
        except (DynamicApiError, HTTPError):
            return None, False
        facts = LogFacts.of(start.decode(errors="replace"))
        return facts, facts.is_final or len(start) >= MAX_BYTES
