"""The controllers of Deployments and StatefulSets, as far as their rollouts go."""

import math
from contextlib import suppress

from moetune._base.errors import MoetuneError
from moetune._base.schema import digest
from tests.simulation.api import copy


def condition_of(pod):
    return next(iter(pod.get("status", {}).get("conditions", ())), {})


def is_ready(pod):
    return condition_of(pod).get("status") == "True"


def revision_of(pod):
    return pod["metadata"]["labels"]["pod-template-hash"]


class Controller:
    """One pass of a workload's controller."""

    def __init__(self, cluster, body):
        self._cluster, self._api, self._body = cluster, cluster.api, body
        self._name, self._spec = body["metadata"]["name"], body["spec"]
        self._revision = digest(self._spec["template"], length=6)

    def run(self):
        with suppress(MoetuneError):  # A pod was refused.
            self._deployment() if self._body["kind"] == "Deployment" else self._stateful_set()
        status = {
            "observedGeneration": self._body["metadata"]["generation"],
            "replicas": len(self._pods),
            "updatedReplicas": len(self._pods) - len(self._old),
            "availableReplicas": sum(map(self._is_available, self._pods)),
        }
        if status != self._body.get("status"):
            self._api.write_status(self._body, status)

    @property
    def _pods(self):
        return self._cluster.pods(self._name)

    @property
    def _old(self):
        return [pod for pod in self._pods if revision_of(pod) != self._revision]

    def _is_available(self, pod):
        wait = self._spec.get("minReadySeconds", 0)
        return is_ready(pod) and self._cluster.age(condition_of(pod)["lastTransitionTime"]) >= wait

    def _deployment(self):
        replicas = self._spec["replicas"]
        is_recreated = self._spec.get("strategy", {}).get("type") == "Recreate"
        surge, down = (0, replicas) if is_recreated else (math.ceil(replicas / 4), replicas // 4)
        new = [pod for pod in self._pods if pod not in self._old]
        for pod in sorted(new, key=is_ready, reverse=True)[replicas:]:
            self._remove(pod)
        for pod in sorted(self._old, key=is_ready) * (not self._spec.get("paused")):
            others = sum(self._is_available(each) for each in self._pods if each is not pod)
            if not is_ready(pod) or others >= replicas - down:
                self._remove(pod)
        owner = {"kind": "ReplicaSet", "name": f"{self._name}-{self._revision}"}
        while len(self._pods) < replicas + min(surge, len(self._old)):
            self._add(owner, generateName=f"{self._name}-")

    def _stateful_set(self):
        names = [f"{self._name}-{number}" for number in range(self._spec["replicas"])]
        is_ordered = self._spec.get("podManagementPolicy") != "Parallel"
        for pod in self._pods:
            if pod["metadata"]["name"] not in names:
                self._remove(pod)
        for name in names:
            if ("Pod", name) not in self._api.objects:
                self._add({"kind": "StatefulSet", "name": self._name}, name=name)
            if is_ordered and not self._is_available(self._api.objects["Pod", name]):
                return
        first = self._spec.get("updateStrategy", {}).get("rollingUpdate", {}).get("partition", 0)
        for pod in (self._api.objects["Pod", name] for name in reversed(names[first:])):
            if revision_of(pod) != self._revision:
                self._remove(pod)
            if revision_of(pod) != self._revision or not self._is_available(pod):
                return

    def _add(self, owner, **name):
        pod = copy(self._spec["template"]) | {"kind": "Pod"}
        owner |= {"apiVersion": "apps/v1", "uid": self._body["metadata"]["uid"], "controller": True}
        pod["metadata"] |= name | {"ownerReferences": [owner]}
        pod["metadata"]["labels"]["pod-template-hash"] = self._revision
        self._api.create(pod)

    def _remove(self, pod):
        if self._name in self._cluster.rolled_by_moetune:
            self._cluster.note_removal(pod)
        self._api.delete("Pod", "", pod["metadata"]["name"])
