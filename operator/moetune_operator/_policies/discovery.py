"""Groups a cluster's pods into distinct servers, and gives each to the policy that selects it."""

from collections.abc import Mapping, Sequence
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
    def priority(self) -> int:
        return int(self.raw_spec.get("priority", 0))

    @property
    def reference(self) -> Manifest:
        return {"apiVersion": API_VERSION, "kind": POLICY_KIND, "name": self.name, "uid": self.uid}

    def selects(self, field: str, labels: Mapping[str, str]) -> bool:
        return Selector(self.raw_spec.get(field) or {}).matches(labels, None)


@dataclass(frozen=True)
class Found:
    """Those pods of one distinct server that one policy holds."""

    policy: Policy
    namespace: str
    server: str
    pods: Sequence[ServingPod]
    users_job: str | None = None  # that has these pods, and so wins over the policy
    others: Sequence[Policy] = ()  # that select some of these pods too, and come after it
    rank: int = 0  # how many policies before it hold other pods of the same server

    @property
    def key(self) -> Key:
        return self.namespace, f"{self.server}_{self.rank}"

    @property
    def workloads(self) -> list[str]:
        return sorted({pod.owner for pod in self.pods})


def discover(
    policies: Sequence[Policy],
    pods: Mapping[str, Sequence[tuple[ServingPod, str | None]]],
    namespace_labels: Mapping[str, Mapping[str, str]],
) -> list[Found]:
    """Give each pod to the policy with the highest priority, and of equals to the first.

    `pods` are by namespace, each with any user's job that has it.
    """
    policies, found = sorted(policies, key=lambda each: -each.priority), list[Found]()
    for namespace, own in sorted(pods.items()):
        labels = namespace_labels.get(namespace, {})
        here = [each for each in policies if each.selects("namespaceSelector", labels)]
        # For each server and user's job: the pods, each with the policies that select it.
        groups: dict[tuple[str, str | None], list[tuple[ServingPod, list[Policy]]]] = {}
        for pod, job in own:
            if pod.has_gpu and pod.serving.server.args:
                selecting = [each for each in here if each.selects("podSelector", pod.labels)]
                groups.setdefault((pod.server_id, job), []).append((pod, selecting))
        for (server, job), alike in groups.items():
            holders = [p for p in here if any(each[:1] == [p] for _, each in alike)]
            for rank, policy in enumerate(holders):
                held = [(pod, each[1:]) for pod, each in alike if each[:1] == [policy]]
                others = [p for p in here if any(p in after for _, after in held)]
                own_pods = [pod for pod, _ in held]
                found.append(Found(policy, namespace, server, own_pods, job, others, rank))
    return found
