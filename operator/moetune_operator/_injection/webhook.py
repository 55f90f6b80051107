"""Registers the webhook's kopf handlers, which answer from the jobs' statuses in memory."""

import asyncio
import logging
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, NamedTuple, cast

import kopf

from moetune._base.cluster_names import GROUP
from moetune_operator._injection.inject import annotated_files, inject_first
from moetune_operator._injection.pod_facts import PodFacts, is_ignored
from moetune_operator._kube.workloads import group_of, owner_name, owner_of, spec_of
from moetune_operator._resource.names import JOB_LABEL, PLURAL, VERSION, Manifest
from moetune_operator._resource.selector import Selector
from moetune_operator._resource.status import Status
from moetune_operator._runtime import metrics
from moetune_operator._runtime.kopf_setup import shrink
from moetune_operator._runtime.settings import Settings

logger = logging.getLogger("moetune")
_SERVED_FIELDS = ("configMap", "mounts", "withheldFrom")
_DEFINITIONS = "apiextensions.k8s.io", "v1", "customresourcedefinitions"
_SELECTING = "/"  # in place of a job's name: all jobs of a namespace that select pods
_MAX_SELECTING = 8  # that are tried for one pod


class _Job(NamedTuple):
    name: str
    status: Status
    selector: Selector | None


def register(
    registry: kopf.OperatorRegistry, kopf_settings: kopf.OperatorSettings, settings: Settings
) -> None:
    certificates = Path(settings.certificate_folder)
    server = kopf.WebhookServer(
        addr=settings.address,
        port=settings.webhook_port,
        certfile=certificates / "tls.crt",
        pkeyfile=certificates / "tls.key",
        file_check_interval=5,  # A renewed certificate may come with a new authority.
    )
    indexed = asyncio.Event()

    async def note_indexed(**_: Any) -> None:
        indexed.set()

    async def serve(answer: kopf.WebhookFn) -> AsyncIterator[kopf.WebhookClientConfig]:
        await indexed.wait()  # The open port is what makes the pod ready.
        async with server:
            async for config in server(answer):
                yield config

    # kopf holds back all events until its index is full. The jobs' definition is sure to have one.
    kopf.on.event(*_DEFINITIONS, registry=registry)(note_indexed)
    kopf_settings.watching.field_selectors[_DEFINITIONS] = f"metadata.name={PLURAL}.{GROUP}"
    kopf_settings.admission.server = serve
    kopf.index(GROUP, VERSION, PLURAL, id="statuses", registry=registry)(_index_status)
    kopf.on.mutate("", "v1", "pods", id="pods", operations=["CREATE"], registry=registry)(_mutate)


async def _index_status(body: kopf.Body, **_: Any) -> dict[tuple[str, str], _Job]:
    namespace, name = body["metadata"]["namespace"], body["metadata"]["name"]
    served = {key: body.status[key] for key in _SERVED_FIELDS if key in body.status}
    job = _Job(name, Status.model_validate(served), Selector.of(dict(body.spec)))
    shrink(body)
    # A policy has many jobs in a namespace, so each is found by its server.
    selecting = job.selector and (namespace, _SELECTING + (job.selector.server or ""))
    return {(namespace, name): job} | ({selecting: job} if selecting else {})


def _jobs_for(pod: Manifest, facts: PodFacts, index: Any) -> list[tuple[str, Status | None]]:
    """Return the job that the pod's label names, or else those that select it, a policy's last."""
    namespace, labels = pod["metadata"]["namespace"], pod["metadata"].get("labels") or {}
    if (name := labels.get(JOB_LABEL)) is not None:
        job = next(iter(index.get((namespace, name), ())), None)
        return [(name, job and job.status)]
    workload = owner_of(pod)
    for server in ("", facts.server_id(owner_name(pod), group_of(labels))):
        jobs = index.get((namespace, _SELECTING + server), ())
        if jobs := [job for job in jobs if job.selector.matches(labels, workload)]:
            first = min(job.selector.rank for job in jobs)
            found = {job.name: job.status for job in jobs if job.selector.rank == first}
            return [(name, found[name]) for name in sorted(found)[:_MAX_SELECTING]]
    return []


async def _mutate(body: kopf.Body, patch: kopf.Patch, warnings: list[str], **kwargs: Any) -> None:
    try:
        if is_ignored(body.meta.annotations):
            return
        pod = PodFacts.of(spec_of(dict(body)), body.meta.annotations)
        if not (jobs := _jobs_for(dict(body), pod, kwargs["statuses"])):
            return
        injection = inject_first(body["spec"], pod, jobs, group_of(body.meta.labels))
        warnings.extend(injection.warnings)
        # kopf copies and compares the whole pod for a patch, even for one that changes nothing.
        if injection.spec != body["spec"] or injection.files != annotated_files(dict(body)):
            patch.fns.append(lambda pod: injection.apply_to(cast(Manifest, pod)))
        metrics.ADMISSIONS.labels("mounted" if injection.files else "unchanged").inc()
    except Exception:
        # To kopf an exception is a denial, whatever the webhook's failure policy.
        metrics.ADMISSIONS.labels("failed").inc()
        logger.exception("Cannot give a pod its files")
        warnings.append("moetune mounted no tuned configs: its webhook failed.")
