"""Makes the calls of one task: to the API server, the bucket and the GPU queue."""

import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from kubernetes.dynamic.exceptions import DynamicApiError

from moetune._base.errors import MoetuneError
from moetune._records.result import Result
from moetune_operator._kube.client import refusal
from moetune_operator._resource.names import TASK_LABEL, Key, Manifest
from moetune_operator._runtime import metrics
from moetune_operator._runtime.run_store import Stored
from moetune_operator._tasks.attempt import Attempt, live_pod, needs_events, read_attempt
from moetune_operator._tasks.gpu_queue import GpuRequest
from moetune_operator._tasks.manifests import JobAnnotation, build_access, build_report, task_of
from moetune_operator._tasks.services import Services
from moetune_operator._tasks.state import TaskRequest, TaskState

_MAX_BACKOFF_SECONDS = 60


@dataclass(frozen=True)
class Observation:
    task_requests: Sequence[TaskRequest]
    attempts: Sequence[Attempt]  # the oldest first
    reports: Mapping[str, Mapping[str, str]]  # by the Job's name, the oldest first
    now: datetime
    suffix: str  # random, for a new Job's name
    all_synced: bool  # whether every job that might want this task has been reconciled
    contended: bool


class TaskClient:
    """It also paces the task's retries and keeps its last errors. A restart may lose those."""

    def __init__(self, task: Key, services: Services) -> None:
        self.task, self.services, self._api = task, services, services.api
        self._waiter = services.requests.wake_task, task
        self.blocker: TaskState | None = None  # from its last Job, to be shown while it waits again
        self.bucket_error = ""
        # By look-up, what the bucket answered. A queued task would lose its place by asking again.
        self.stored: dict[object, list[Stored]] = {}
        # A refused start leaves a report behind, whose event would bring the next try at once.
        self.start_error, self._delay, self.retry_at = "", 1, 0.0

    def observe(self) -> Observation:
        """Read the task's objects, and tell the GPU queue what they hold."""
        (namespace, key), services = self.task, self.services
        is_shared = namespace == services.settings.namespace
        all_synced = services.requests.has_synced(None if is_shared else namespace)
        task_requests, label = services.requests.for_task(self.task), f"{TASK_LABEL}={key}"
        # Jobs first: once one is seen complete, its report is too.
        batch_jobs = services.name_index.of_task("Job", self.task)
        reports = {
            body["metadata"]["name"]: body.get("data", {})
            for body in services.name_index.of_task("ConfigMap", self.task)
            if task_of(body["metadata"]["name"]) == key
        }
        # Pods are polled, so a stale list is corrected by the next poll.
        pods = self._api.select("Pod", namespace, label, cached="0") if batch_jobs else []
        attempts = [self._attempt(batch_job, pods, reports) for batch_job in batch_jobs]
        held = None
        if live := next((a for a in attempts if not a.is_over and a.annotation.gpus), None):
            tenant = task_requests[0].tuning_job[0] if task_requests else namespace
            is_stuck = live.state.phase == "Blocked" and live.stuck_since
            self.blocker, notes = live.state if is_stuck else None, live.annotation
            held = GpuRequest(tenant, notes.gpus, (namespace, notes.scheduling_hash), self.blocker)
        services.gpu_queue.hold(self.task, held)
        now, suffix = datetime.now(UTC), secrets.token_hex(3)
        contended = services.gpu_queue.is_contended()
        return Observation(task_requests, attempts, reports, now, suffix, all_synced, contended)

    def _attempt(self, batch_job: Manifest, pods: list[Manifest], reports: Manifest) -> Attempt:
        metadata = batch_job["metadata"]
        own = [pod for pod in pods if pod["metadata"]["labels"].get("job-name") == metadata["name"]]
        events = []
        if needs_events(batch_job, pod := live_pod(own), datetime.now(UTC)):
            about = f"involvedObject.uid={(pod or batch_job)['metadata']['uid']}"
            events = self._api.select("Event", metadata["namespace"], "", about)
        return read_attempt(batch_job, own, events, reports.get(metadata["name"], {}))

    def look_up(self, scopes: tuple[str, ...], request: str) -> list[Stored]:
        if (key := (scopes, request)) not in self.stored:
            self.stored[key] = self.services.run_store.find(scopes, request, self._waiter)
        self.bucket_error = ""
        return self.stored[key]

    def upload(self, name: str, annotation: JobAnnotation, scope: str, result: Result) -> None:
        address = self.services.run_store.put(scope, annotation.request, result, self._waiter)
        self.annotate(name, annotation.model_copy(update={"address": address}), [])

    def annotate(self, name: str, annotation: JobAnnotation, owners: list[Manifest]) -> None:
        """Write a Job's annotation. Any `owners` become those of the Job and of its report."""
        owned = {"ownerReferences": owners} if owners else {}
        if owned:
            self._api.patch("ConfigMap", self.task[0], name, {"metadata": owned})
        metadata = owned | {"annotations": annotation.annotations}
        self._api.patch("Job", self.task[0], name, {"metadata": metadata})

    def start(self, batch_job: Manifest, checkpoint: str) -> None:
        report = build_report(batch_job, checkpoint)
        self.services.name_index.add(report)
        self.services.name_index.add(batch_job)
        try:
            if (created := self._api.create(report)) is None:
                raise MoetuneError("its name is taken.")
            for manifest in [*build_access(created), batch_job]:
                self._api.create(manifest)
        except DynamicApiError as error:
            # Without the name, which is new at each try and would make each a new status.
            name = f' "{report["metadata"]["name"]}"'
            raise MoetuneError(refusal(error).replace(name, "")) from None
        metrics.JOBS_STARTED.inc()

    def note_refusal(self, error: str) -> None:
        self.start_error, self._delay = error, min(2 * self._delay, _MAX_BACKOFF_SECONDS)
        self.retry_at = time.monotonic() + self._delay
