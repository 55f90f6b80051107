"""Tells which pods a job serves without their having its label."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from moetune_operator._resource.names import Manifest


@dataclass(frozen=True)
class Selector:
    labels: Manifest | None = None  # spec.podSelector
    workload: tuple[str, str] | None = None
    server: str | None = None  # spec.server. Such a job yields a pod to any other.
    rank: int = 0  # spec.rank

    @classmethod
    def of(cls, spec: Manifest) -> Self | None:
        # A job that names its model has always needed the label, and may rely on that.
        reference = None if "model" in spec else spec.get("workloadRef")
        workload = reference and (reference.get("kind", "Deployment"), reference["name"])
        if "podSelector" in spec:
            return cls(spec["podSelector"], server=spec.get("server"), rank=spec.get("rank", 0))
        return cls(workload=workload) if workload else None

    def matches(self, labels: Mapping[str, str], workload: tuple[str, str] | None) -> bool:
        if self.labels is None:
            return workload == self.workload
        return self.labels.get("matchLabels", {}).items() <= labels.items() and all(
            satisfies(labels, each) for each in self.labels.get("matchExpressions", ())
        )


def satisfies(labels: Mapping[str, str], requirement: Manifest) -> bool:
    """Evaluate one of a selector's `matchExpressions`."""
    value, values = labels.get(requirement["key"]), requirement.get("values") or ()
    match requirement["operator"]:
        case "In":
            return value in values
        case "NotIn":
            return value not in values
        case "Exists":
            return value is not None
        case "DoesNotExist":
            return value is None
    if not (value and values and value.isdecimal() and values[0][:19].isdecimal()):
        return False
    difference = int(value) - int(values[0][:19])
    return difference > 0 if requirement["operator"] == "Gt" else difference < 0
