"""Reconciles one job: observes it, decides, and applies the actions until none is left."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial

from kubernetes.dynamic.exceptions import DynamicApiError

from moetune._base.cluster_names import OWNER_LABEL
from moetune._base.errors import MoetuneError
from moetune_operator._injection.inject import Files
from moetune_operator._jobs import actions
from moetune_operator._jobs.decide import Decision, decide
from moetune_operator._jobs.observe.serving_pods import ServingPod
from moetune_operator._jobs.observe.traffic import Reading
from moetune_operator._jobs.observe.withdrawals import Withdrawal, read_withdrawals
from moetune_operator._jobs.publish.config_maps import is_as_wanted
from moetune_operator._jobs.report.events import (
    build_events,
    build_missing_job_event,
    count_restarts,
)
from moetune_operator._jobs.report.status import summarise
from moetune_operator._jobs.rollout.decide import ITS_TURN
from moetune_operator._jobs.rollout.probe import files_of_a_new_pod, try_plugin
from moetune_operator._kube.client import Api, TooLargeError
from moetune_operator._kube.name_index import NameIndex
from moetune_operator._kube.nodes import Node
from moetune_operator._kube.workloads import Workload
from moetune_operator._resource.job import TuningJob
from moetune_operator._resource.names import (
    ADDRESS_ANNOTATION,
    FILES_SUFFIX,
    KIND,
    TASK_LABEL,
    WITHDRAWALS,
    Key,
    Manifest,
)
from moetune_operator._resource.status import RolloutStatus, Status, timestamp
from moetune_operator._runtime import metrics
from moetune_operator._runtime.actions import PENDING, Delete, apply_action
from moetune_operator._runtime.restart_slots import Demand, RestartSlots
from moetune_operator._runtime.run_store import LOOKUP_SECONDS, RunStore, Stored
from moetune_operator._runtime.settings import Settings
from moetune_operator._runtime.work_queue import ReconcileResult
from moetune_operator._servers.gpu_room import GpuRequest
from moetune_operator._tasks.requests import RequestRegistry
from moetune_operator._tasks.state import TaskState

_MAX_MISSING_EVENTS = 8
_PASSES = 20  # Fetching, looking up, saving, uploading, publishing and restarting take 15.


@dataclass
class _ReconcileState:
    config_maps: dict[str, Manifest]
    withdrawals: dict[str, Withdrawal]
    errors: dict[str, str] = field(default_factory=dict)
    stored: dict[str, list[Stored]] = field(default_factory=dict)
    workloads: dict[Workload, Manifest | None] = field(default_factory=dict)
    probes: dict[str, Files] = field(default_factory=dict)
    applied: set[str] = field(default_factory=set)


def demand_of(job: TuningJob) -> Demand:
    """Return the places for restarts that a job holds and wants, by its status."""
    rollout = job.status.rollout or RolloutStatus()
    return Demand(
        group=job.policy or job.key,
        limit=job.raw_spec.get("rollout", {}).get("maxConcurrent", 1),
        restarting={e.workload: datetime.fromisoformat(e.progressed) for e in rollout.restarting},
        is_waiting=any(each.reason == ITS_TURN for each in rollout.waiting),
    )


def _outcome(decision: Decision, state: _ReconcileState, *, written: bool) -> ReconcileResult:
    # A rollout paces its own retries, and a budget that refuses an eviction is no fault.
    errors = [error for key, error in state.errors.items() if not key.startswith(actions.TRIAL)]
    # A look-up that never ends wakes nobody.
    waits = decision.status is None and PENDING in errors
    again_in = LOOKUP_SECONDS if waits else decision.again_in
    return ReconcileResult(written and all(error == PENDING for error in errors), again_in)


class JobReconciler:
    def __init__(
        self,
        api: Api,
        name_index: NameIndex,
        run_store: RunStore,
        requests: RequestRegistry,
        settings: Settings,
        slots: RestartSlots,
        wrote: Callable[[Manifest], None],
        gpu_requests: Callable[[], Mapping[str, GpuRequest]],
    ) -> None:
        """`wrote` is called with each written object whose event need not cause a reconcile."""
        self._api, self._run_store, self._requests = api, run_store, requests
        self._name_index, self._settings, self._wrote = name_index, settings, wrote
        self._slots, self._gpu_requests = slots, gpu_requests
        self.pod_setups: dict[Key, Mapping[str, str]] = {}  # by job and pod: its set-up's name

    def reconcile(
        self,
        key: Key,
        nodes: Mapping[str, Node],
        serving_pods: Sequence[ServingPod],
        traffic: Reading,
    ) -> ReconcileResult | None:
        """Reconcile the job, and return None if it no longer exists."""
        body = self._api.get(KIND, *key)
        if body is None or "deletionTimestamp" in body["metadata"]:
            self._requests.set_requests(key, [])
            self._name_index.forget(key)
            self._slots.set(key, None)
            self.pod_setups.pop(key, None)
            self._report_missing(key, serving_pods)
            return None
        job = TuningJob.of(body)
        try:
            config_maps = {c["metadata"]["name"]: c for c in self._name_index.of_job(key)}
            withdrawals = read_withdrawals(self._name_index.of_job((job.namespace, WITHDRAWALS)))
        except TooLargeError as error:
            blocker, now = TaskState("Blocked", "TooManyObjects", str(error)), datetime.now(UTC)
            self._requests.mark_synced(key)
            self._write_status(body, job, summarise(job, blocker, [], now), now)
            return ReconcileResult(done=False)
        own = {n: c for n, c in config_maps.items() if job.owns(c) or n.endswith(FILES_SUFFIX)}
        state = _ReconcileState(own, dict(withdrawals))
        demand, status = demand_of(job), job.status
        free = self._slots.free(demand.group, demand.limit)
        try:
            for _ in range(_PASSES):
                states, now = self._requests.states(key), datetime.now(UTC)
                seen = actions.Observation(job, nodes, {}, states, now, serving_pods, traffic, free)
                seen = replace(seen, gpus=self._gpu_requests(), timers=self._settings.timers)
                decision = decide(replace(seen, **vars(state)), self._settings)
                if not decision.actions:
                    self._requests.set_requests(key, decision.task_requests)
                    if decision.status:
                        self.pod_setups[key] = decision.pod_setups
                    new = decision.status or status
                    written = self._write_status(body, job, new, now)
                    status = new if written else status
                    return _outcome(decision, state, written=written)
                for action in decision.actions:
                    apply_action(action, partial(self._apply, job, state), key, state.errors)
        finally:
            self._slots.set(key, demand_of(replace(job, status=status)))
        return ReconcileResult(done=False)

    def _report_missing(self, job: Key, pods: Sequence[ServingPod]) -> None:
        """Post an event on one pod of each workload whose label names a job that does not exist."""
        by_owner = {pod.owner: pod for pod in reversed(pods) if pod.job == job[1]}
        for pod in list(by_owner.values())[:_MAX_MISSING_EVENTS]:
            self._post(build_missing_job_event(job, pod, timestamp(datetime.now(UTC))))

    def _apply(self, job: TuningJob, state: _ReconcileState, action: actions.JobAction) -> None:
        waiter = self._requests.wake_job, job.key
        match action:
            case actions.Fetch(workload=(kind, name)):
                state.workloads[kind, name] = self._api.get(kind, job.namespace, name)
            case actions.LookUp(scopes=scopes, request=request, pin=pin):
                state.stored[request + pin] = self._run_store.find(scopes, request, waiter, pin)
            case actions.SaveRun(record=record, reused=reused):
                state.config_maps[record["metadata"]["name"]] = self._create_or_restore(job, record)
                metrics.RUNS.labels("reused" if reused else "tuned").inc()
            case actions.Publish(config_maps=config_maps):
                for each in config_maps:
                    state.config_maps[each["metadata"]["name"]] = self._create_or_restore(job, each)
            case actions.Withdraw(name=name, withdrawal=withdrawal):
                body = withdrawal.manifest(job.namespace, name)
                self._name_index.add(body)
                if self._api.create(body) is None:
                    raise MoetuneError(f"the ConfigMap {name} exists and is no withdrawal.")
                state.withdrawals[name] = withdrawal
            case actions.Upload(run=run, address=address):
                # A tenant can write records, so they never go where other namespaces look.
                scope = job.namespace
                address = address or self._run_store.put(scope, run.request, run.result, waiter)
                patch = {"metadata": {"annotations": {ADDRESS_ANNOTATION: address}}}
                name = run.name(job)
                state.config_maps[name] = self._api.patch("ConfigMap", job.namespace, name, patch)
            case Delete(kind=kind, name=name):
                self._api.delete(kind, job.namespace, name)
                del state.config_maps[name]
            case _:
                self._roll_out(job, state, action)
                state.applied.add(action.key)

    def _roll_out(
        self, job: TuningJob, state: _ReconcileState, action: actions.RolloutAction
    ) -> None:
        match action:
            case actions.Probe(pod=pod):
                state.probes[pod] = files_of_a_new_pod(self._api, job.namespace, pod)
            case actions.TryPlugin():
                try_plugin(self._api, job.namespace, action)
            case actions.Claim(workload=workload):
                demand = demand_of(job)
                if not self._slots.claim(job.key, demand.group, demand.limit, workload):
                    raise MoetuneError("another workload was quicker")
            case actions.PatchTemplate(workload=(kind, name), patch=patch):
                state.workloads[kind, name] = self._api.patch(kind, job.namespace, name, patch)
            case actions.Evict(pod=pod, uid=uid, dry_run=dry_run):
                self._api.evict(job.namespace, pod, uid, dry_run=dry_run)
            case actions.DeletePod(pod=pod, uid=uid):
                self._api.delete("Pod", job.namespace, pod, uid)

    def _create_or_restore(self, job: TuningJob, wanted: Manifest) -> Manifest:
        """Create a ConfigMap or restore ours, but never overwrite somebody else's."""
        ours, name = wanted["metadata"], wanted["metadata"]["name"]
        self._name_index.add(wanted)
        if created := self._api.create(wanted):
            self._wrote(created)
            return created
        present = self._api.get("ConfigMap", job.namespace, name)
        if present is None or "deletionTimestamp" in present["metadata"]:
            raise MoetuneError(f"the ConfigMap {name} is being deleted.")
        theirs = present["metadata"]
        labels = theirs.get("labels", {})
        # An edit or a restore from a backup may have stripped it of its owner.
        published = job.status.config_map, *(each.config_map for each in job.status.mounts)
        was_published = name.removesuffix(".env") in published
        if not (job.owns(present) or labels.get(OWNER_LABEL) == job.name or was_published):
            raise MoetuneError(f"the ConfigMap {name} exists and is not this job's.")
        if present.get("immutable") and not is_as_wanted(present, wanted):
            self._api.delete("ConfigMap", job.namespace, name)
            return self._create_or_restore(job, wanted)
        labels = {key: value for key, value in labels.items() if key != TASK_LABEL}
        mended = ours | {"labels": labels | ours["labels"]}
        return self._api.replace(wanted | {"metadata": theirs | mended})

    def _write_status(self, body: Manifest, job: TuningJob, status: Status, now: datetime) -> bool:
        if status == job.status:
            return True
        if (written := self._api.write_status(body, status.manifest())) is None:
            return False
        self._wrote(written)
        count_restarts(job.status, status)
        for event in build_events(job, status, timestamp(now)):
            self._post(event)
        return True

    def _post(self, event: Manifest) -> None:
        with suppress(DynamicApiError):  # An event only repeats what the status says.
            self._api.create(event)
