"""Gives each job its pods, with what their logs and their leaders tell."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from moetune_operator._controller.log_reader import LogReader
from moetune_operator._controller.pod_watch import Changes, PodWatch
from moetune_operator._injection.pod_facts import describing
from moetune_operator._jobs.observe.serving_pods import ServingPod
from moetune_operator._kube.client import Api
from moetune_operator._resource.names import Key
from moetune_operator._resource.selector import Selector
from moetune_operator._runtime.settings import Settings
from moetune_operator._servers.gpu_room import GpuRequest


def _needs_its_log(pod: ServingPod) -> bool:
    """Return whether a pod is plainly a server, whose spec does not tell how it is started."""
    own = pod.serving
    return own.server.args is not None and own.layers_id is None


class Servers:
    """All methods but `gpu_requests` run in the event loop."""

    def __init__(self, api: Api, settings: Settings, wake: Callable[[set[Key]], None]) -> None:
        self._api, self._settings, self._wake = api, settings, wake
        self._logs = LogReader(api, self._pods_changed)
        self._pods: dict[str, dict[str, ServingPod]] = {}  # by namespace and name
        self._selectors: dict[str, dict[str, Selector]] = {}  # by namespace and job
        self._annotations: dict[Key, Mapping[str, str]] = {}  # of workloads, as Kind/name

    async def start(self, scopes: Iterable[str]) -> None:
        """List the pods, and then watch them."""
        loop = asyncio.get_running_loop()

        def deliver(changes: Changes) -> None:
            loop.call_soon_threadsafe(self._update, changes)

        self._watches = [PodWatch(self._api, namespace, deliver) for namespace in scopes]
        for watch in self._watches:
            await asyncio.to_thread(watch.list)
        for watch in self._watches:
            watch.start()

    def gpu_requests(self) -> dict[str, GpuRequest]:
        requests: dict[str, GpuRequest] = {}
        for watch in self._watches:
            requests |= watch.gpu_requests  # One step, which the watch's thread cannot disturb.
        return requests

    def set_selector(self, job: Key, selector: Selector | None) -> None:
        selectors = self._selectors.setdefault(job[0], {})
        old = selectors.pop(job[1], None)
        if selector:
            selectors[job[1]] = selector
        if old != selector and not any(each and each.server for each in (old, selector)):
            # A user's job has come or gone, which takes pods from a policy's jobs or frees them.
            self._wake({(job[0], name) for name, each in selectors.items() if each.server})
        elif old != selector:
            self._wake({(job[0], name) for name, each in selectors.items() if each.rank})

    def set_annotations(self, workload: Key, annotations: Mapping[str, str] | None) -> None:
        old = self._annotations.pop(workload, {})
        if new := describing(annotations):
            self._annotations[workload] = new
        if old != new:
            self._wake(self._jobs_of(workload[0], self._in(workload[0])))

    def of_job(self, job: Key, *, read_logs: bool = True) -> list[ServingPod]:
        selector = self._selectors.get(job[0], {}).get(job[1])
        pods = [pod for pod in self._in(job[0]) if pod.belongs_to(job[1], selector)]
        if selector and selector.server:
            every = self._selectors[job[0]].items() if selector.rank else ()
            before = [(name, each) for name, each in every if each.rank < selector.rank]
            pods = [pod for pod in pods if not any(pod.belongs_to(*each) for each in before)]
            pods = [pod for pod in pods if self._users_job(job[0], pod) in (None, job[1])]
        return self._completed(job[0], pods, lambda pod: read_logs)

    def everywhere(self) -> dict[str, list[tuple[ServingPod, str | None]]]:
        """Return all pods by namespace, each with any user's job that has it."""
        found = {}
        for namespace in self._pods:
            pods = self._completed(namespace, self._in(namespace), _needs_its_log)
            found[namespace] = [(pod, self._users_job(namespace, pod)) for pod in pods]
        return found

    def all_pods(self) -> list[tuple[str, ServingPod]]:
        """Return each pod with its namespace. This one may be called from any thread."""
        return [(namespace, pod) for namespace in list(self._pods) for pod in self._in(namespace)]

    def _in(self, namespace: str) -> list[ServingPod]:
        return list(self._pods.get(namespace, {}).values())

    def _users_job(self, namespace: str, pod: ServingPod) -> str | None:
        selectors = self._selectors.get(namespace, {}).items()
        own = (name for name, each in selectors if not each.server and pod.belongs_to(name, each))
        return pod.job if pod.job is not None else min(own, default=None)

    def _completed(
        self, namespace: str, pods: list[ServingPod], wants_log: Callable[[ServingPod], bool]
    ) -> list[ServingPod]:
        def with_log(pod: ServingPod) -> ServingPod:
            if notes := self._annotations.get((namespace, pod.owner)):
                pod = replace(pod, workload_annotations=notes)
            is_read = self._settings.read_logs and wants_log(pod)
            return self._logs.with_log(namespace, pod) if is_read else pod

        others = self._in(namespace) if any(pod.group for pod in pods) else ()
        leaders = {pod.group.name: pod for pod in others if pod.group and pod.group.is_leader}
        return [
            with_log(pod).led_by(with_log(leader))
            if pod.group and not pod.group.is_leader and (leader := leaders.get(pod.group.name))
            else with_log(pod)
            for pod in pods
        ]

    def _update(self, changes: Changes) -> None:
        for (namespace, name), pod in changes.items():
            pods = self._pods.setdefault(namespace, {})
            old = pods.pop(name, None)
            if pod:
                pods[name] = pod
            else:
                self._logs.forget((namespace, name))
            if not pods:
                del self._pods[namespace]
            if old != pod:
                self._pods_changed(namespace, *filter(None, [old, pod]))

    def _pods_changed(self, namespace: str, *pods: ServingPod) -> None:
        """Wake their jobs, and those of any workers that they lead."""
        led = {pod.group.name for pod in pods if pod.group and pod.group.is_leader}
        others = self._in(namespace) if led else ()
        workers = (pod for pod in others if pod.group and pod.group.name in led)
        self._wake(self._jobs_of(namespace, [*pods, *workers]))

    def _jobs_of(self, namespace: str, pods: Iterable[ServingPod]) -> set[Key]:
        selectors = self._selectors.get(namespace, {})
        return {
            (namespace, job)
            for pod in pods
            for job in ([pod.job] if pod.job else selectors)
            if pod.belongs_to(job, selectors.get(job))
        }
