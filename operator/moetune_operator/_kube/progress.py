"""Tells how far a Deployment or its like is with its own rollout."""

from moetune_operator._resource.names import Manifest


def wanted_pods(workload: Manifest) -> int:
    group = workload["spec"].get("leaderWorkerTemplate", {})
    return _replicas(workload) * int(group.get("size", 1))


def is_rolling(workload: Manifest) -> bool:
    """Return whether it has pods of an earlier template, or has not yet looked at its spec."""
    status, generation = workload.get("status") or {}, workload["metadata"].get("generation", 0)
    updated = status.get("updatedReplicas", status.get("updatedNumberScheduled", 0))
    present = status.get("replicas", status.get("currentNumberScheduled", 0))
    return bool(status.get("observedGeneration", generation) < generation or updated < present)


def is_available(workload: Manifest) -> bool:
    status = workload.get("status") or {}
    # A LeaderWorkerSet counts only ready groups. The others also wait out minReadySeconds.
    is_group = workload["kind"] == "LeaderWorkerSet"
    key = "readyReplicas" if is_group else "availableReplicas"
    available = status.get(key, status.get("numberAvailable", 0))
    return not is_rolling(workload) and available >= _replicas(workload)


def why_template_is_unused(workload: Manifest) -> str | None:
    """Return why a change of its pod template would not replace all its pods."""
    spec = workload["spec"]
    strategy = spec.get("updateStrategy") or spec.get("rolloutStrategy") or {}
    rolling = strategy.get("rollingUpdate") or strategy.get("rollingUpdateConfiguration") or {}
    owners = (r for r in workload["metadata"].get("ownerReferences", ()) if r.get("controller"))
    if owner := next(owners, None):
        return f"Its {owner['kind']} would undo a change of its template."
    if strategy.get("type") == "OnDelete" or rolling.get("partition"):
        return "Its update strategy does not replace all its pods."
    return None


def _replicas(workload: Manifest) -> int:
    if workload["kind"] == "DaemonSet":
        return int((workload.get("status") or {}).get("desiredNumberScheduled", 0))
    return int(workload["spec"].get("replicas", 1))
