"""Keeps the few facts that a reconcile needs of each pod that may serve."""

from collections.abc import Mapping

from moetune_operator._jobs.observe.serving_pods import ServingPod
from moetune_operator._resource.names import Key
from moetune_operator._resource.selector import Selector


class PodCache:
    def __init__(self) -> None:
        self._pods: dict[str, dict[str, ServingPod]] = {}  # by namespace and name

    def set(self, key: Key, pod: ServingPod | None) -> list[ServingPod]:
        """Store or remove a pod. Return those whose jobs are affected, in old and new states."""
        pods = self._pods.setdefault(key[0], {})
        old = pods.pop(key[1], None)
        if pod:
            pods[key[1]] = pod
        elif not pods:
            del self._pods[key[0]]
        changed = [] if old == pod else list(filter(None, [old, pod]))
        return [*changed, *(worker for each in changed for worker in self.workers_of(key[0], each))]

    def keys(self, namespace: str) -> list[Key]:
        """Return the keys of the pods in a namespace, or in all if it is empty."""
        spaces = [namespace] if namespace else self._pods
        return [(space, name) for space in spaces for name in self._pods.get(space, ())]

    def namespaces(self) -> list[str]:
        return list(self._pods)

    def of_namespace(self, namespace: str) -> list[ServingPod]:
        return list(self._pods.get(namespace, {}).values())

    def of_job(self, job: Key, selector: Selector | None) -> list[ServingPod]:
        pods = self._pods.get(job[0], {}).values()
        return [pod for pod in pods if pod.belongs_to(job[1], selector)]

    def leaders(self, namespace: str) -> Mapping[tuple[str, ...], ServingPod]:
        pods = self._pods.get(namespace, {}).values()
        return {pod.group.name: pod for pod in pods if pod.group and pod.group.is_leader}

    def workers_of(self, namespace: str, leader: ServingPod) -> list[ServingPod]:
        if not (leader.group and leader.group.is_leader):
            return []
        pods = self._pods.get(namespace, {}).values()
        return [pod for pod in pods if pod.group and pod.group.name == leader.group.name]
