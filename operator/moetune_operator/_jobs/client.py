"""Makes the calls of one job's reconcile, and keeps what it has read in step with its writes."""

from datetime import datetime

from moetune._base.cluster_names import OWNER_LABEL
from moetune._base.errors import MoetuneError
from moetune_operator._jobs.observe.run_records import Run, build_record
from moetune_operator._jobs.observe.withdrawals import Withdrawal, read_withdrawals
from moetune_operator._resource.job import TuningJob
from moetune_operator._resource.names import (
    ADDRESS_ANNOTATION,
    FILES_SUFFIX,
    TASK_LABEL,
    WITHDRAWALS,
    Manifest,
)
from moetune_operator._resource.status import RolloutStatus
from moetune_operator._runtime import metrics
from moetune_operator._runtime.actions import ActionPlan
from moetune_operator._runtime.restart_slots import Demand
from moetune_operator._runtime.run_store import Stored
from moetune_operator._tasks.services import Services

TRIAL = "try "  # starts the key of a dry run, which may well be refused
ITS_TURN = "It waits for other workloads to restart."


def demand_of(job: TuningJob) -> Demand:
    """Return the places for restarts that a job holds and wants, by its status."""
    rollout = job.status.rollout or RolloutStatus()
    return Demand(
        group=job.policy or job.key,
        limit=job.raw_spec.get("rollout", {}).get("maxConcurrent", 1),
        restarting={e.workload: datetime.fromisoformat(e.progressed) for e in rollout.restarting},
        is_waiting=any(each.reason == ITS_TURN for each in rollout.waiting),
    )


def is_as_wanted(present: Manifest | None, wanted: Manifest) -> bool:
    fields = "data", "binaryData", "immutable"
    return present is not None and all(
        (present.get(f) or None) == (wanted.get(f) or None) for f in fields
    )


class JobClient:
    """A decision calls its writing methods only through `plan`."""

    def __init__(self, job: TuningJob, services: Services) -> None:
        self.job, self.services, self.api = job, services, services.api
        self.plan, self._demand = ActionPlan(job.key), demand_of(job)
        found = {each["metadata"]["name"]: each for each in services.name_index.of_job(job.key)}
        own = (name for name in found if job.owns(found[name]) or name.endswith(FILES_SUFFIX))
        self.config_maps = {name: found[name] for name in own}
        withdrawals = services.name_index.of_job((job.namespace, WITHDRAWALS))
        self.withdrawals = dict(read_withdrawals(withdrawals))  # by ConfigMap name
        self.free_restarts = services.slots.free(self._demand.group, self._demand.limit)
        self._waiter = services.requests.wake_job, job.key
        self._patched: dict[tuple[str, str], Manifest] = {}

    def read(self, kind: str, name: str) -> Manifest | str | None:
        """Return a user's object, or None if there is none, or why it cannot be read."""
        if patched := self._patched.get((kind, name)):
            return patched
        body = self.plan.ask(f"read {kind} {name}", self.api.get, kind, self.job.namespace, name)
        return f"cannot be read: {body}" if isinstance(body, str) else body

    def patch(self, kind: str, name: str, patch: Manifest) -> None:
        self._patched[kind, name] = self.api.patch(kind, self.job.namespace, name, patch)

    def claim(self, workload: str) -> None:
        """Take one of the places for workloads that restart."""
        group, limit = self._demand.group, self._demand.limit
        if not self.services.slots.claim(self.job.key, group, limit, workload):
            raise MoetuneError("another workload was quicker")

    def look_up(self, scopes: tuple[str, ...], request: str, pin: str) -> list[Stored]:
        return self.services.run_store.find(scopes, request, self._waiter, pin)

    def save(self, run: Run, address: str | None) -> None:
        self.write(build_record(self.job, run, address))
        metrics.RUNS.labels("reused" if run.reused else "tuned").inc()

    def upload(self, run: Run, address: str | None) -> None:
        """With `address`, its task has uploaded it, and that only has to be noted."""
        # A tenant can write records, so they never go where other namespaces look.
        namespace, name, put = self.job.namespace, run.name(self.job), self.services.run_store.put
        address = address or put(namespace, run.request, run.result, self._waiter)
        patch = {"metadata": {"annotations": {ADDRESS_ANNOTATION: address}}}
        self.config_maps[name] = self.api.patch("ConfigMap", namespace, name, patch)

    def withdraw(self, name: str, withdrawal: Withdrawal) -> None:
        body = withdrawal.manifest(self.job.namespace, name)
        self.services.name_index.add(body)
        if self.api.create(body) is None:
            raise MoetuneError(f"the ConfigMap {name} exists and is no withdrawal.")
        self.withdrawals[name] = withdrawal

    def delete(self, name: str) -> None:
        self.api.delete("ConfigMap", self.job.namespace, name)
        del self.config_maps[name]

    def write(self, *config_maps: Manifest) -> None:
        for each in config_maps:
            self.config_maps[each["metadata"]["name"]] = self._create_or_restore(each)

    def _create_or_restore(self, wanted: Manifest) -> Manifest:
        """Create a ConfigMap or restore ours, but never overwrite somebody else's."""
        job, ours, name = self.job, wanted["metadata"], wanted["metadata"]["name"]
        self.services.name_index.add(wanted)
        if created := self.api.create(wanted):
            self.services.own_writes.add(created)
            return created
        present = self.api.get("ConfigMap", job.namespace, name)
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
            self.api.delete("ConfigMap", job.namespace, name)
            return self._create_or_restore(wanted)
        labels = {key: value for key, value in labels.items() if key != TASK_LABEL}
        mended = ours | {"labels": labels | ours["labels"]}
        return self.api.replace(wanted | {"metadata": theirs | mended})
