"""Observe, decide, apply: one job at a time."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime

from kubernetes.dynamic.exceptions import DynamicApiError

from moetune._errors import MoetuneError
from moetune._result import Result
from moetune._store.bucket import Bucket
from moetune._store.runs import Store
from moetune_operator._actions import (
    Action,
    Delete,
    Keep,
    LookUp,
    Observation,
    Publish,
    Start,
    Upload,
)
from moetune_operator._api import Api, refusal
from moetune_operator._decide import decide
from moetune_operator._devices import Node
from moetune_operator._events import build_events
from moetune_operator._job import TuningJob
from moetune_operator._manifests import build_access, build_report
from moetune_operator._names import ADDRESS_ANNOTATION, KIND, OWNER_LABEL, Manifest
from moetune_operator._settings import Settings
from moetune_operator._status import Status
from moetune_operator._tasks import one_line

logger = logging.getLogger("moetune")
_PASSES = 7  # Looking up, keeping, uploading, publishing and cleaning up take five at most.


class Reconciler:
    def __init__(self, api: Api, settings: Settings) -> None:
        self._api, self._settings = api, settings
        s3 = settings.s3
        self._store = Store(Bucket(s3.bucket, s3.prefix, s3.endpoint or None, s3.region or None))

    def reconcile(self, namespace: str, name: str, nodes: Sequence[Node]) -> bool:
        """False if something failed that is worth trying again."""
        body = self._api.get(KIND, namespace, name)
        if body is None or "deletionTimestamp" in body["metadata"]:
            return True
        job = TuningJob.of(body)
        faults: dict[str, str] = {}
        stored: dict[str, list[Result]] = {}
        for _ in range(_PASSES):
            seen = replace(self._observe(job, nodes), faults=faults, stored=stored)
            decision = decide(seen, self._settings)
            if not decision.actions:
                return self._report(body, job, decision.status, seen.now) and not faults
            for action in decision.actions:
                if fault := self._try(job, action, stored):
                    faults[action.key] = fault
        return False

    def _observe(self, job: TuningJob, nodes: Sequence[Node]) -> Observation:
        def labelled(kind: str) -> list[Manifest]:
            found = self._api.select(kind, job.namespace, f"{OWNER_LABEL}={job.name}")
            return [body for body in found if "deletionTimestamp" not in body["metadata"]]

        # Jobs first: once one is seen complete, its report is too.
        batch_jobs = list(filter(job.owns, labelled("Job")))
        config_maps = {c["metadata"]["name"]: c for c in labelled("ConfigMap") if job.owns(c)}
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        return Observation(job, nodes, batch_jobs, labelled("Pod"), config_maps, now)

    def _try(self, job: TuningJob, action: Action, stored: dict[str, list[Result]]) -> str | None:
        """Why it failed, if it did. One device's failure must not hold back the others."""
        try:
            self._apply(job, action, stored)
        except (DynamicApiError, MoetuneError) as error:
            fault = one_line(refusal(error) if isinstance(error, DynamicApiError) else str(error))
            logger.warning("%s/%s: cannot %s: %s", job.namespace, job.name, action.key, fault)
            return fault
        logger.info("%s/%s: %s", job.namespace, job.name, action.key)
        return None

    def _apply(self, job: TuningJob, action: Action, stored: dict[str, list[Result]]) -> None:
        match action:
            case LookUp(request=request):
                replay = bool(self._settings.replay_config_map)
                stored[request] = self._store.reusable(_folder(job, request), replay=replay)
            case Start(batch_job=batch_job):
                name = batch_job["metadata"]["name"]
                report = self._claim(job, build_report(job, name))
                for manifest in [*build_access(job, name, report["metadata"]["uid"]), batch_job]:
                    self._api.create(manifest)
            case Keep(record=config_map) | Publish(config_map=config_map):
                self._claim(job, config_map)
            case Upload(run=run):
                address = self._store.put(_folder(job, run.request), run.result)
                self._api.annotate(job.namespace, run.name(job), {ADDRESS_ANNOTATION: address})
            case Delete(kind=kind, name=name):
                self._api.delete(kind, job.namespace, name)

    def _claim(self, job: TuningJob, wanted: Manifest) -> Manifest:
        """Create a ConfigMap or restore ours, but never overwrite somebody else's."""
        present = self._api.create(wanted)
        metadata = present["metadata"]
        if not job.owns(present):
            raise MoetuneError(f"the ConfigMap {metadata['name']} exists and is not this job's.")
        labels = metadata.get("labels", {}) | wanted["metadata"]["labels"]
        if (present.get("data", {}), metadata.get("labels")) != (wanted.get("data", {}), labels):
            self._api.replace(wanted | {"metadata": metadata | {"labels": labels}})
        return present

    def _report(self, body: Manifest, job: TuningJob, status: Status, now: str) -> bool:
        if status == job.status:
            return True
        if not self._api.write_status(body, status.manifest()):
            return False
        for event in build_events(job, status, now):
            with suppress(DynamicApiError):  # The status says the same.
                self._api.create(event)
        return True


def _folder(job: TuningJob, request: str) -> str:
    """What a namespace's pods report is trusted in that namespace alone."""
    return f"{job.namespace}/{request}"
