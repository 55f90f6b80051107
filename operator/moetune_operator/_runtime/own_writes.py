"""Recognises the watch events of the controller's own writes, which need no reconcile."""

from collections.abc import Mapping
from typing import Any

from moetune_operator._resource.names import DEVICE_LABEL, Manifest


class OwnWrites:
    def __init__(self) -> None:
        self._versions: dict[str, str] = {}  # by UID: the resource version that we wrote

    def add(self, body: Manifest) -> None:
        metadata = body["metadata"]
        if DEVICE_LABEL not in metadata.get("labels", ()):  # Run records are not watched.
            self._versions[metadata["uid"]] = metadata["resourceVersion"]

    def caused(self, event: Mapping[str, Any]) -> bool:
        """Return whether the event only echoes one of our writes, and forget that write."""
        metadata = event["object"]["metadata"]
        is_ours = self._versions.pop(metadata["uid"], None) == metadata["resourceVersion"]
        return is_ours and event["type"] not in (None, "DELETED")

    def clear(self) -> None:
        self._versions.clear()
