"""Reconciles one task: observes it, decides, and applies the actions until none is left."""

import secrets
import time
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from kubernetes.dynamic.exceptions import DynamicApiError

from moetune._base.errors import MoetuneError
from moetune_operator._kube.client import Api, refusal
from moetune_operator._kube.name_index import NameIndex
from moetune_operator._resource.names import TASK_LABEL, Key, Manifest
from moetune_operator._runtime import metrics
from moetune_operator._runtime.actions import PENDING, Delete, apply_action
from moetune_operator._runtime.background_calls import Waiter
from moetune_operator._runtime.run_store import RunStore, Stored
from moetune_operator._runtime.settings import Settings
from moetune_operator._runtime.work_queue import ReconcileResult
from moetune_operator._tasks.attempt import Attempt, live_pod, needs_events, read_attempt
from moetune_operator._tasks.decide import (
    LOOK_UP,
    START,
    AddRequesters,
    Admission,
    Decision,
    LookUp,
    Observation,
    RequestAdmission,
    Start,
    TaskAction,
    Upload,
    decide,
)
from moetune_operator._tasks.gpu_queue import GpuQueue, GpuRequest
from moetune_operator._tasks.manifests import build_access, task_of
from moetune_operator._tasks.requests import RequestRegistry
from moetune_operator._tasks.state import TaskState

_PASSES = 10  # Cancelling, looking up, admission, starting and cleaning up take seven.
_MAX_BACKOFF_SECONDS = 60


@dataclass
class _BackoffState:
    """Paces a task's retries and keeps its last errors. A restart may safely lose it."""

    blocker: TaskState | None = None  # from its last Job, to be shown while it waits again
    bucket_error: str = ""
    # By look-up, what the bucket answered. A queued task would lose its place by asking again.
    stored: dict[LookUp, list[Stored]] = field(default_factory=dict)
    # A refused start leaves a report behind, whose event would bring the next try at once.
    start_error: str = ""
    delay: float = 1
    retry_at: float = 0

    def note_refusal(self, error: str) -> None:
        self.start_error, self.delay = error, min(2 * self.delay, _MAX_BACKOFF_SECONDS)
        self.retry_at = time.monotonic() + self.delay


class TaskReconciler:
    def __init__(
        self,
        api: Api,
        name_index: NameIndex,
        run_store: RunStore,
        requests: RequestRegistry,
        gpu_queue: GpuQueue,
        settings: Settings,
    ) -> None:
        self._api, self._run_store, self._settings = api, run_store, settings
        self._name_index, self._requests, self._gpu_queue = name_index, requests, gpu_queue
        self._backoffs: dict[Key, _BackoffState] = {}

    def reconcile(self, task: Key) -> ReconcileResult:
        backoff = self._backoffs.setdefault(task, _BackoffState())
        backing_off = time.monotonic() < backoff.retry_at
        errors = {START: backoff.start_error} if backing_off else {}
        seen = self._observe(task)
        stored: list[Stored] | None = None
        admission: Admission | None = None

        def apply(action: TaskAction) -> None:
            nonlocal stored, admission
            if isinstance(action, LookUp):
                if action not in backoff.stored:
                    found = self._run_store.find(action.scopes, action.request, self._waiter(task))
                    backoff.stored[action] = found
                stored, backoff.bucket_error = backoff.stored[action], ""
            elif isinstance(action, RequestAdmission):
                granted = self._gpu_queue.ask(task, action.gpu_request)
                blocker = (
                    self._gpu_queue.blocker(action.gpu_request.scheduling_hash) or backoff.blocker
                )
                admission = Admission(granted, blocker)
            else:
                self._change(task, action)

        for _ in range(_PASSES):
            decision = decide(
                replace(seen, errors=errors, stored=stored, admission=admission), self._settings
            )
            if not decision.actions:
                errors = {key: error for key, error in errors.items() if error != PENDING}
                if START in errors and not backing_off:
                    backoff.note_refusal(errors[START])
                backoff.bucket_error = errors.get(LOOK_UP, backoff.bucket_error)
                self._conclude(task, decision)
                delay = START in errors and backoff.retry_at - time.monotonic()
                return ReconcileResult(errors.keys() <= {START}, delay or decision.again_in)
            for action in decision.actions:
                apply_action(action, apply, task, errors)
            if not all(
                isinstance(action, LookUp | RequestAdmission) for action in decision.actions
            ):
                seen = self._observe(task)
        return ReconcileResult(done=False)

    def _observe(self, task: Key) -> Observation:
        namespace, key = task
        all_synced = self._requests.has_synced(
            None if namespace == self._settings.namespace else namespace
        )
        task_requests, label = self._requests.for_task(task), f"{TASK_LABEL}={key}"
        # Jobs first: once one is seen complete, its report is too.
        batch_jobs = self._name_index.of_task("Job", task)
        reports = {
            body["metadata"]["name"]: body.get("data", {})
            for body in self._name_index.of_task("ConfigMap", task)
            if task_of(body["metadata"]["name"]) == key
        }
        # Pods are polled, so a stale list is corrected by the next poll.
        pods = self._api.select("Pod", namespace, label, cached="0") if batch_jobs else []
        attempts = [self._attempt(batch_job, pods, reports) for batch_job in batch_jobs]
        gpu_request = None
        if live := next(
            (each for each in attempts if not each.is_over and each.annotation.gpus), None
        ):
            tenant = task_requests[0].tuning_job[0] if task_requests else namespace
            blocker = live.state if live.state.phase == "Blocked" and live.stuck_since else None
            gpu_request = GpuRequest(
                tenant, live.annotation.gpus, (namespace, live.annotation.scheduling_hash), blocker
            )
            self._backoffs[task].blocker = blocker
        self._gpu_queue.hold(task, gpu_request)
        now, suffix = datetime.now(UTC), secrets.token_hex(3)
        contended = self._gpu_queue.is_contended()
        return Observation(
            task, task_requests, attempts, reports, now, suffix, all_synced, contended
        )

    def _attempt(self, batch_job: Manifest, pods: list[Manifest], reports: Manifest) -> Attempt:
        metadata = batch_job["metadata"]
        own = [pod for pod in pods if pod["metadata"]["labels"].get("job-name") == metadata["name"]]
        events = []
        if needs_events(batch_job, pod := live_pod(own), datetime.now(UTC)):
            about = f"involvedObject.uid={(pod or batch_job)['metadata']['uid']}"
            events = self._api.select("Event", metadata["namespace"], "", about)
        return read_attempt(batch_job, own, events, reports.get(metadata["name"], {}))

    def _waiter(self, task: Key) -> Waiter:
        return self._requests.wake_task, task

    def _change(self, task: Key, action: Start | AddRequesters | Upload | Delete) -> None:
        namespace = task[0]
        match action:
            case Start(report=report, batch_job=batch_job):
                self._start(report, batch_job)
            case AddRequesters(name=name, annotation=annotation, owners=owners):
                owned = {"ownerReferences": owners} if owners else {}
                if owned:
                    self._api.patch("ConfigMap", namespace, name, {"metadata": owned})
                metadata = owned | {"annotations": annotation.annotations}
                self._api.patch("Job", namespace, name, {"metadata": metadata})
            case Upload(name=name, annotation=annotation, scope=scope, result=result):
                address = self._run_store.put(scope, annotation.request, result, self._waiter(task))
                annotations = annotation.model_copy(update={"address": address}).annotations
                self._api.patch("Job", namespace, name, {"metadata": {"annotations": annotations}})
            case Delete(kind=kind, name=name):
                self._api.delete(kind, namespace, name)

    def _start(self, report: Manifest, batch_job: Manifest) -> None:
        self._name_index.add(report)
        self._name_index.add(batch_job)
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

    def _conclude(self, task: Key, decision: Decision) -> None:
        states, backoff = decision.states, self._backoffs[task]
        for name, state in states.items():
            if state.reason == "JobRefused":
                backoff.blocker = state
            if state.phase in ("Pending", "Running") and not state.note:
                states[name] = replace(state, note=backoff.bucket_error)
        if not decision.queued:
            self._gpu_queue.leave(task)
            backoff.stored.clear()
        if all(state.phase in ("Succeeded", "Failed") for state in states.values()):
            del self._backoffs[task]
        self._requests.answer(task, states)
