"""Gives each job its pods, with what their logs and their leaders tell."""

import asyncio
from collections.abc import Callable, Iterable

from moetune_operator._controller.log_reader import LogReader
from moetune_operator._controller.pod_cache import PodCache
from moetune_operator._controller.pod_watch import Changes, PodWatch
from moetune_operator._jobs.serving_pods import ServingPod
from moetune_operator._kube.client import Api
from moetune_operator._resource.names import Key
from moetune_operator._resource.selector import Selector
from moetune_operator._runtime.settings import Settings


class Servers:
    """All methods run in the event loop."""

    def __init__(self, api: Api, settings: Settings, wake: Callable[[set[Key]], None]) -> None:
        self._api, self._settings, self._wake = api, settings, wake
        self._pods, self._logs = PodCache(), LogReader(api, self._log_changed)
        self._selectors: dict[str, dict[str, Selector]] = {}  # by namespace and job

    async def start(self) -> None:
        """List the pods, and then watch them."""
        loop = asyncio.get_running_loop()

        def deliver(changes: Changes, listed: str | None) -> None:
            loop.call_soon_threadsafe(self._update, changes, listed)

        namespaces = self._settings.watch_namespaces or [""]
        watches = [PodWatch(self._api, namespace, deliver) for namespace in namespaces]
        for watch in watches:
            await asyncio.to_thread(watch.list)
        for watch in watches:
            watch.start()

    def set_selector(self, job: Key, selector: Selector | None) -> None:
        self._selectors.get(job[0], {}).pop(job[1], None)
        if selector:
            self._selectors.setdefault(job[0], {})[job[1]] = selector

    def of_job(self, job: Key, *, read_logs: bool = True) -> list[ServingPod]:
        def with_log(pod: ServingPod) -> ServingPod:
            return (
                self._logs.with_log(job[0], pod) if read_logs and self._settings.read_logs else pod
            )

        pods = self._pods.of_job(job, self._selectors.get(job[0], {}).get(job[1]))
        leaders = self._pods.leaders(job[0]) if any(pod.group for pod in pods) else {}
        return [
            with_log(pod).led_by(with_log(leader))
            if pod.group and not pod.group.is_leader and (leader := leaders.get(pod.group.name))
            else with_log(pod)
            for pod in pods
        ]

    def _update(self, changes: Changes, listed: str | None) -> None:
        gone = dict.fromkeys(self._pods.keys(listed)) if listed is not None else {}
        for key, pod in (gone | dict(changes)).items():
            if pod is None:
                self._logs.forget(key)
            self._wake(self._jobs_of(key[0], self._pods.set(key, pod)))

    def _log_changed(self, namespace: str, pod: ServingPod) -> None:
        self._wake(self._jobs_of(namespace, [pod, *self._pods.workers_of(namespace, pod)]))

    def _jobs_of(self, namespace: str, pods: Iterable[ServingPod]) -> set[Key]:
        selectors = self._selectors.get(namespace, {})
        return {
            (namespace, job)
            for pod in pods
            for job in ([pod.job] if pod.job else selectors)
            if pod.belongs_to(job, selectors.get(job))
        }
