"""Reads from a pod's status whether its server has run, and how that went."""

from dataclasses import dataclass
from typing import Self

from moetune_operator._resource.names import PLUGIN_CONTAINER, Manifest

_CANNOT_PULL = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")


@dataclass(frozen=True)
class Health:
    since: str | None = None  # when its server started or its readiness changed. None if neither.
    has_crashed: bool = False  # its server, or an init container of ours
    lacks_plugin: bool = False  # whether it is held up since the plugin's image cannot be pulled

    @classmethod
    def of(cls, pod: Manifest, container: str) -> Self:
        status = pod.get("status", {})
        own = [each for each in status.get("containerStatuses", ()) if each["name"] == container]
        inits = {each["name"]: each for each in status.get("initContainerStatuses", ())}
        ours = [each for name, each in inits.items() if name.startswith("moetune-")]
        has_crashed = any(
            each.get("restartCount") or each.get("state", {}).get("terminated", {}).get("exitCode")
            for each in (*own, *ours)
        )
        times = [pod["metadata"]["creationTimestamp"]]
        times += [
            c.get("lastTransitionTime")
            for c in status.get("conditions", ())
            if c["type"] == "Ready"
        ]
        running = [each["state"]["running"] for each in own if "running" in each.get("state", ())]
        times += [each.get("startedAt") for each in running]
        waiting = inits.get(PLUGIN_CONTAINER, {}).get("state", {}).get("waiting", {})
        since = max(filter(None, times), default=None) if running or has_crashed else None
        return cls(since, has_crashed, waiting.get("reason") in _CANNOT_PULL)
