"""Registers the webhook's kopf handlers, which answer from the jobs' statuses in memory."""

import logging
from pathlib import Path
from typing import Any, cast

import kopf

from moetune._base.cluster_names import GROUP
from moetune_operator._injection.inject import annotated_files, inject
from moetune_operator._resource.names import JOB_LABEL, PLURAL, VERSION, Manifest
from moetune_operator._resource.status import Status
from moetune_operator._runtime import metrics
from moetune_operator._runtime.kopf_setup import shrink
from moetune_operator._runtime.settings import Settings

logger = logging.getLogger("moetune")


def register(
    registry: kopf.OperatorRegistry, kopf_settings: kopf.OperatorSettings, settings: Settings
) -> None:
    certificates = Path(settings.certificate_folder)
    kopf_settings.admission.server = kopf.WebhookServer(
        addr=settings.address,
        port=settings.webhook_port,
        certfile=certificates / "tls.crt",
        pkeyfile=certificates / "tls.key",
        file_check_interval=5,  # A renewed certificate may come with a new authority.
    )
    kopf.index(GROUP, VERSION, PLURAL, id="statuses", registry=registry)(_index_status)
    kopf.on.mutate("", "v1", "pods", id="pods", operations=["CREATE"], registry=registry)(_mutate)


async def _index_status(body: kopf.Body, **_: Any) -> dict[tuple[str, str], Status]:
    key = body["metadata"]["namespace"], body["metadata"]["name"]
    served = {name: body.status[name] for name in ("configMap", "mounts") if name in body.status}
    status = Status.model_validate(served)
    shrink(body)
    return {key: status}


async def _mutate(body: kopf.Body, patch: kopf.Patch, warnings: list[str], **kwargs: Any) -> None:
    try:
        job = body.meta.labels.get(JOB_LABEL)
        if job is None:
            return
        known = kwargs["statuses"].get((body.meta.namespace, job), ())
        injection = inject(body["spec"], job, next(iter(known), None), body.meta.annotations)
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
