"""Tells how far a Deployment or its like is with its own rollout."""

import math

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
    strategy, rolling = _strategy(workload)
    owners = (r for r in workload["metadata"].get("ownerReferences", ()) if r.get("controller"))
    if owner := next(owners, None):
        return f"Its {owner['kind']} would undo a change of its template."
    if strategy.get("type") == "OnDelete" or rolling.get("partition"):
        return "Its update strategy does not replace all its pods."
    return None


def may_lose_all(workload: Manifest) -> bool:
    """Return whether its own rollout may leave it without a ready replica."""
    return _most_down(workload) >= _replicas(workload)


def pause_for(workload: Manifest, is_paused: bool) -> Manifest:
    """Return any fields that pause or resume a rolling update which stops a pod first."""
    fields: Manifest = {
        "Deployment": {"paused": is_paused},
        "StatefulSet": {"updateStrategy": {"rollingUpdate": {"partition": 2**30 * is_paused}}},
        "DaemonSet": {"updateStrategy": {"type": "OnDelete" if is_paused else "RollingUpdate"}},
    }
    is_of_use = 0 < _most_down(workload) < math.inf and not workload["spec"].get("paused")
    return dict(fields.get(workload["kind"], {})) if is_of_use or not is_paused else {}


def _most_down(workload: Manifest) -> float:
    (strategy, rolling), replicas = _strategy(workload), _replicas(workload)

    def count(key: str, default: int | str) -> float:
        text = str(rolling.get(key, default))
        return int(text[:-1]) * replicas / 100 if text.endswith("%") else int(text)

    defaults = ("25%", "25%") if workload["kind"] == "Deployment" else (1, 0)
    rounded = math.ceil if workload["kind"] == "DaemonSet" else math.floor
    down, surge = rounded(count("maxUnavailable", defaults[0])), count("maxSurge", defaults[1])
    return math.inf if strategy.get("type") == "Recreate" else max(down, 0 if surge else 1)


def pace_for(workload: Manifest, soak: int) -> dict[str, int] | None:
    """Return the fields of its spec with which its controller lets each new pod soak.

    Return None for a kind that has no such field.
    """
    spec = workload["spec"]
    if soak <= spec.get("minReadySeconds", 0):
        return {}
    if workload["kind"] == "LeaderWorkerSet":
        return None
    # A Deployment's limit must stay above minReadySeconds, and should still cover a pod's start.
    limits = spec.keys() & {"progressDeadlineSeconds"}
    return {"minReadySeconds": soak} | {key: min(spec[key] + soak, 2**31 - 1) for key in limits}


def _strategy(workload: Manifest) -> tuple[Manifest, Manifest]:
    """Return its strategy, and that strategy's settings for a rolling update."""
    spec = workload["spec"]
    whole = spec.get("strategy") or spec.get("updateStrategy") or spec.get("rolloutStrategy") or {}
    return whole, whole.get("rollingUpdate") or whole.get("rollingUpdateConfiguration") or {}


def _replicas(workload: Manifest) -> int:
    if workload["kind"] == "DaemonSet":
        return int((workload.get("status") or {}).get("desiredNumberScheduled", 0))
    return int(workload["spec"].get("replicas", 1))
