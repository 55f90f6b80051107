"""Writes a pod's report to its ConfigMap."""

import sys
import time
from collections.abc import Mapping
from typing import Any

from moetune._base import kubernetes
from moetune._base.errors import EngineError, summary
from moetune._base.progress import Progress
from moetune._records.task import CHECKPOINT, ERROR, OUTPUT, PROGRESS, SKIPPED, Task

_PROGRESS_SECONDS = 5
_MAX_CHECKPOINT = 900_000  # A ConfigMap holds 1 MiB.
_DELAYS = (1, 2, 4, 8, 15, 30, 60)  # long enough for an API server to restart


class Reporter:
    def __init__(self, task: Task) -> None:
        self._path = f"/api/v1/namespaces/{task.namespace}/configmaps/{task.report}"
        self._client: Any = None
        self._next_progress = 0.0
        self._checkpoint = ""  # as the report last had it
        self._latest: str | None = None

    def start(self) -> None:
        """Clear an earlier pod's report except its checkpoint. This proves that we can write."""
        if not kubernetes.is_configured():
            print("This is no pod, so nothing is reported to an operator.", file=sys.stderr)
        self._deliver(dict.fromkeys((PROGRESS, ERROR, OUTPUT, SKIPPED)))

    def progress(self, progress: Progress) -> None:
        if time.monotonic() >= self._next_progress:
            unsaved = {} if self._latest in (None, self._checkpoint) else {CHECKPOINT: self._latest}
            failed = self._patch({PROGRESS: progress.model_dump_json(), **unsaved})
            self._next_progress = time.monotonic() + (60 if failed else _PROGRESS_SECONDS)

    def read(self) -> str:
        """Return the checkpoint that an earlier pod of this Job left."""
        return self._checkpoint

    def write(self, text: str) -> None:
        """Queue a checkpoint for the next progress report. One that is too large is skipped."""
        if len(text) <= _MAX_CHECKPOINT:
            self._latest = text

    def fail(self, message: str) -> None:
        self._patch({ERROR: message})  # If this is lost, the operator reads the log's end.

    def finish(self, outcome: Mapping[str, str]) -> None:
        self._deliver({**outcome, CHECKPOINT: None})

    def _deliver(self, data: Mapping[str, str | None]) -> None:
        for delay in (0, *_DELAYS):
            time.sleep(delay)
            if (problem := self._patch(data)) is None:
                return
            print(f"Cannot write the report: {problem}", file=sys.stderr)
        raise EngineError(f"Cannot write the report: {problem}")

    def _patch(self, data: Mapping[str, str | None]) -> str | None:
        """Patch the report, and return the problem if that fails."""
        if not kubernetes.is_configured():
            return None
        try:
            self._client = self._client or kubernetes.connect()
            report = self._client.request(
                "patch",
                self._path,
                body={"data": dict(data)},
                content_type="application/merge-patch+json",
                _request_timeout=kubernetes.TIMEOUT_SECONDS,
            )
        except Exception as error:  # The client raises its own errors and urllib3's.
            return summary(error)
        self._checkpoint = report.to_dict().get("data", {}).get(CHECKPOINT, "")
        return None
