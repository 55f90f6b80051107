"""Observe, decide, apply: one job at a time."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial

from kubernetes.dynamic.exceptions import DynamicApiError

from moetune._base.cluster_names import OWNER_LABEL
from moetune._base.errors import MoetuneError
from moetune_operator._jobs import actions
from moetune_operator._jobs.decide import decide
from moetune_operator._jobs.events import build_event, build_events
from moetune_operator._jobs.publish import is_as_wanted
from moetune_operator._jobs.serving_pods import Server
from moetune_operator._jobs.status import timestamp
from moetune_operator._kube.client import Api
from moetune_operator._kube.name_index import Directory
from moetune_operator._kube.nodes import Node
from moetune_operator._kube.workloads import Workload
from moetune_operator._resource.job import TuningJob
from moetune_operator._resource.names import (
    ADDRESS_ANNOTATION,
    JOB_LABEL,
    KIND,
    TASK_LABEL,
    Key,
    Manifest,
)
from moetune_operator._resource.status import Status
from moetune_operator._runtime import metrics
from moetune_operator._runtime.actions import Delete, carry_out
from moetune_operator._runtime.run_store import Archive, Stored
from moetune_operator._runtime.settings import Settings
from moetune_operator._runtime.work_queue import Outcome
from moetune_operator._tasks.requests import Board

_PASSES = 10  # Fetching, looking up, keeping, uploading, publishing and restarting take eight.


@dataclass
class _Learnt:
    config_maps: dict[str, Manifest]
    faults: dict[str, str] = field(default_factory=dict)
    stored: dict[str, list[Stored]] = field(default_factory=dict)
    workloads: dict[Workload, Manifest | None] = field(default_factory=dict)


class JobReconciler:
    def __init__(
        self,
        api: Api,
        directory: Directory,
        archive: Archive,
        board: Board,
        settings: Settings,
        wrote: Callable[[Manifest], None],
    ) -> None:
        """`wrote` is told of objects whose event need not bring another reconcile."""
        self._api, self._archive, self._board = api, archive, board
        self._directory, self._settings, self._wrote = directory, settings, wrote

    def reconcile(self, key: Key, nodes: Mapping[str, Node], pods_at: str) -> Outcome | None:
        """None if it is gone. `pods_at` is a version to list its pods at, if it has any."""
        body = self._api.get(KIND, *key)
        if body is None or "deletionTimestamp" in body["metadata"]:
            self._board.wish(key, [])
            self._directory.forget(key)
            return None
        job, label = TuningJob.of(body), f"{JOB_LABEL}={key[1]}"
        pods = self._api.select("Pod", job.namespace, label, cached=pods_at) if pods_at else ()
        servers = list(filter(None, map(Server.of, pods)))
        learnt = _Learnt(
            {c["metadata"]["name"]: c for c in self._directory.of_job(key) if job.owns(c)}
        )
        for _ in range(_PASSES):
            states, now = self._board.states(key), datetime.now(UTC)
            seen = actions.Observation(job, nodes, {}, states, now, servers)
            decision = decide(replace(seen, **vars(learnt)), self._settings)
            if not decision.actions:
                self._board.wish(key, decision.wishes)
                written = decision.status is None or self._report(body, job, decision.status, now)
                return Outcome(written and not learnt.faults, decision.again_in)
            for action in decision.actions:
                carry_out(action, partial(self._apply, job, learnt), key, learnt.faults)
        return Outcome(done=False)

    def _apply(self, job: TuningJob, learnt: _Learnt, action: actions.JobAction) -> None:
        match action:
            case actions.Fetch(workload=(kind, name)):
                learnt.workloads[kind, name] = self._api.get(kind, job.namespace, name)
            case actions.LookUp(scopes=scopes, request=request):
                learnt.stored[request] = self._archive.find(scopes, request)
            case actions.Keep(record=record, reused=reused):
                learnt.config_maps[record["metadata"]["name"]] = self._claim(job, record)
                metrics.RUNS.labels("reused" if reused else "tuned").inc()
            case actions.Publish(config_maps=config_maps):
                for each in config_maps:
                    learnt.config_maps[each["metadata"]["name"]] = self._claim(job, each)
            case actions.Upload(run=run):
                # A tenant can write records, so they never go where other namespaces look.
                address = self._archive.put(job.namespace, run.request, run.result)
                patch = {"metadata": {"annotations": {ADDRESS_ANNOTATION: address}}}
                name = run.name(job)
                learnt.config_maps[name] = self._api.patch("ConfigMap", job.namespace, name, patch)
            case actions.Restart(workload=(kind, name), patch=patch):
                self._api.patch(kind, job.namespace, name, patch)
                del learnt.workloads[kind, name]
                metrics.RESTARTS.inc()
                message = f"Restarted the {kind} {name}, since its files changed."
                self._post(
                    build_event(job, False, "Restarted", message, timestamp(datetime.now(UTC)))
                )
            case Delete(kind=kind, name=name):
                self._api.delete(kind, job.namespace, name)
                del learnt.config_maps[name]

    def _claim(self, job: TuningJob, wanted: Manifest) -> Manifest:
        """Create a ConfigMap or restore ours, but never overwrite somebody else's."""
        ours, name = wanted["metadata"], wanted["metadata"]["name"]
        self._directory.note(wanted)
        if created := self._api.create(wanted):
            self._wrote(created)
            return created
        present = self._api.get("ConfigMap", job.namespace, name)
        if present is None or "deletionTimestamp" in present["metadata"]:
            raise MoetuneError(f"the ConfigMap {name} is being deleted.")
        theirs = present["metadata"]
        labels = theirs.get("labels", {})
        # An edit or a restore from a backup may have stripped it of its owner.
        was_published = job.status.config_map in (name, name.rpartition(".")[0])
        if not (job.owns(present) or labels.get(OWNER_LABEL) == job.name or was_published):
            raise MoetuneError(f"the ConfigMap {name} exists and is not this job's.")
        if present.get("immutable") and not is_as_wanted(present, wanted):
            self._api.delete("ConfigMap", job.namespace, name)
            return self._claim(job, wanted)
        labels = {key: value for key, value in labels.items() if key != TASK_LABEL}
        mended = ours | {"labels": labels | ours["labels"]}
        return self._api.replace(wanted | {"metadata": theirs | mended})

    def _report(self, body: Manifest, job: TuningJob, status: Status, now: datetime) -> bool:
        if status == job.status:
            return True
        if (written := self._api.write_status(body, status.manifest())) is None:
            return False
        self._wrote(written)
        for event in build_events(job, status, timestamp(now)):
            self._post(event)
        return True

    def _post(self, event: Manifest) -> None:
        with suppress(DynamicApiError):  # The status says the same.
            self._api.create(event)
