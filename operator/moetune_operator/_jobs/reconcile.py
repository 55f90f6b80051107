"""Reconciles one job: observes it, decides, and applies the writes until none is left."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime

from kubernetes.dynamic.exceptions import DynamicApiError

from moetune_operator._jobs.client import TRIAL, JobClient, demand_of
from moetune_operator._jobs.decide import Decision, decide
from moetune_operator._jobs.draft import Observation
from moetune_operator._jobs.observe.serving_pods import ServingPod
from moetune_operator._jobs.observe.traffic import Reading
from moetune_operator._jobs.report import events
from moetune_operator._jobs.report.status import summarise
from moetune_operator._kube.client import TooLargeError
from moetune_operator._kube.nodes import Node
from moetune_operator._resource.job import TuningJob
from moetune_operator._resource.names import KIND, Key, Manifest
from moetune_operator._resource.status import Status
from moetune_operator._runtime.actions import PENDING, ActionPlan
from moetune_operator._runtime.run_store import LOOKUP_SECONDS
from moetune_operator._runtime.work_queue import ReconcileResult
from moetune_operator._servers.gpu_room import GpuRequest
from moetune_operator._tasks.services import Services
from moetune_operator._tasks.state import TaskState

_PASSES = 20  # Saving, uploading, publishing and restarting take far fewer.


class JobReconciler:
    def __init__(self, services: Services, gpus: Callable[[], Mapping[str, GpuRequest]]) -> None:
        self._services, self._requests, self._gpus = services, services.requests, gpus
        self.pod_setups: dict[Key, Mapping[str, str]] = {}  # by job and pod: its set-up's name

    def reconcile(
        self, key: Key, nodes: Mapping[str, Node], pods: Sequence[ServingPod], traffic: Reading
    ) -> ReconcileResult | None:
        """Reconcile the job, and return None if it no longer exists."""
        body, now = self._services.api.get(KIND, *key), datetime.now(UTC)
        if body is None or "deletionTimestamp" in body["metadata"]:
            self._requests.set_requests(key, [])
            self._services.name_index.forget(key)
            self._services.slots.set(key, None)
            self.pod_setups.pop(key, None)
            self._post(events.of_missing_job(key, pods, now))
            return None
        job = TuningJob.of(body)
        try:
            client = JobClient(job, self._services)
        except TooLargeError as error:
            blocker = TaskState("Blocked", "TooManyObjects", str(error))
            self._requests.mark_synced(key)
            self._write_status(body, job, summarise(job, blocker, [], now), now)
            return ReconcileResult(done=False)
        plan, status = client.plan, job.status
        try:
            for _ in range(_PASSES):
                states, now = self._requests.states(key), datetime.now(UTC)
                seen = Observation(nodes, pods, traffic, self._gpus(), states, now)
                calls = len(plan.results | plan.errors)
                decision = decide(client, seen)
                if not plan.writes:
                    self._requests.set_requests(key, decision.task_requests)
                    if decision.status:
                        self.pod_setups[key] = decision.pod_setups
                    new = decision.status or status
                    written = self._write_status(body, job, new, now)
                    status = new if written else status
                    return _outcome(decision, plan, written=written)
                # While it waited for a read, a pod may have come that would take a freed GPU.
                if len(plan.results | plan.errors) > calls:
                    plan.writes.clear()
                plan.apply()
        finally:
            self._services.slots.set(key, demand_of(replace(job, status=status)))
        return ReconcileResult(done=False)

    def _write_status(self, body: Manifest, job: TuningJob, status: Status, now: datetime) -> bool:
        if status == job.status:
            return True
        if (written := self._services.api.write_status(body, status.manifest())) is None:
            return False
        self._services.own_writes.add(written)
        events.count_restarts(job.status, status)
        self._post(events.of_change(job, status, now))
        return True

    def _post(self, new_events: Sequence[Manifest]) -> None:
        for event in new_events:
            with suppress(DynamicApiError):  # An event only repeats what the status says.
                self._services.api.create(event)


def _outcome(decision: Decision, plan: ActionPlan, *, written: bool) -> ReconcileResult:
    # A rollout paces its own retries, and a budget that refuses an eviction is no fault.
    errors = [error for key, error in plan.errors.items() if not key.startswith(TRIAL)]
    # A look-up that never ends wakes nobody.
    waits = decision.status is None and PENDING in errors
    again_in = LOOKUP_SECONDS if waits else decision.again_in
    return ReconcileResult(written and all(error == PENDING for error in errors), again_in)
