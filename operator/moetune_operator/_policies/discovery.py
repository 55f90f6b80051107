"""Groups a cluster's pods into distinct servers, and gives each to the policy that selects it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from moetune_operator._jobs.observe.serving_pods import ServingPod
from moetune_operator._resource.names import API_VERSION, POLICY_KIND, Key, Manifest
from moetune_operator._resource.selector import Selector


@dataclass(frozen=True)
class Policy:
    name: str
    uid: str
    generation: int
    raw_spec: Manifest

    @classmethod
    def of(cls, body: Manifest) -> Self:
        meta = body["metadata"]
        return cls(meta["name"], meta["uid"], meta["generation"], body.get("spec") or {})

    @property
    def mode(self) -> str:
        return str(self.raw_spec.get("mode", "Survey"))

    @property
    def reference(self) -> Manifest:
        return {"apiVersion": API_VERSION, "kind": POLICY_KIND, "name": self.name, "uid": self.uid}

    def selects(self, field: str, labels: Mapping[str, str]) -> bool:
        return Selector(self.raw_spec.get(field) or {}).matches(labels, None)


@dataclass(frozen=True)
class Found:
    """One distinct server."""

    policy: Policy
    namespace: str
    server: str
    pods: Sequence[ServingPod]
    users_job: str | None = None  # that has these pods, and so wins over the policy

    @property
    def key(self) -> Key:
        return self.namespace, self.server

    @property
    def workloads(self) -> list[str]:
        return sorted({pod.owner for pod in self.pods})


def discover(
    policies: Sequence[Policy],
    pods: Mapping[str, Sequence[tuple[ServingPod, str | None]]],
    namespace_labels: Mapping[str, Mapping[str, str]],
) -> list[Found]:
    """`pods` are by namespace, each with any user's job that has it. The first policy wins."""
    found = []
    for namespace, own in sorted(pods.items()):
        labels = namespace_labels.get(namespace, {})
        here = [each for each in policies if each.selects("namespaceSelector", labels)]
        groups: dict[tuple[str, str | None], list[ServingPod]] = {}
        for pod, job in own:
            if pod.has_gpu and pod.serving.server.args:
                groups.setdefault((pod.server_id, job), []).append(pod)
        for (server, job), alike in groups.items():
            selected = ((policy, _selected(policy, alike)) for policy in here)
            if first := next((each for each in selected if each[1]), None):
                found.append(Found(first[0], namespace, server, first[1], job))
    return found


def _selected(policy: Policy, pods: Iterable[ServingPod]) -> list[ServingPod]:
    return [pod for pod in pods if policy.selects("podSelector", pod.labels)]
