"""Runs kopf in the way that the controller and the webhook both need."""

import logging
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import kopf
from prometheus_client import disable_created_metrics, start_http_server
from pydantic import ValidationError

from moetune._base.schema import explain
from moetune_operator._resource.names import OUR_LABELS
from moetune_operator._runtime.settings import SETTINGS_VARIABLE, Settings

Register = Callable[[kopf.OperatorRegistry, kopf.OperatorSettings, Settings], None]


def run(register: Register) -> None:
    try:
        settings = Settings.from_environment()
    except ValidationError as error:
        sys.exit(f"Bad {SETTINGS_VARIABLE}: {explain(error)}")
    formats = {"json": kopf.LogFormat.JSON, "text": kopf.LogFormat.FULL}
    kopf.configure(log_format=formats[settings.log_format])
    logging.captureWarnings(True)
    # kopf logs each handled event and probe, which would drown what the operator has to say.
    for name in ("kopf.objects", "aiohttp.access"):
        logging.getLogger(name).setLevel(logging.WARNING)

    kopf_settings = kopf.OperatorSettings()
    kopf_settings.posting.enabled = False  # Events are posted on change only, by the reconciler.
    # A load balancer may drop an idle watch without a word, so none is trusted for long.
    kopf_settings.watching.server_timeout = 300
    kopf_settings.watching.client_timeout = 330
    kopf_settings.watching.connect_timeout = 20
    # kopf holds a whole page of objects, and each object's last event until it has been idle.
    kopf_settings.watching.chunk_size = 20
    kopf_settings.queueing.idle_timeout = 0.05
    # kopf's own limit, under a minute, is less than a control plane's upgrade takes.
    kopf_settings.networking.error_backoffs = (1, 1, 2, *[3] * 200)
    # Limited to some namespaces, it may list neither namespaces nor resource definitions.
    kopf_settings.scanning.disabled = bool(settings.watch_namespaces)

    registry = kopf.OperatorRegistry()
    kopf.on.login(registry=registry)(_login)
    register(registry, kopf_settings, settings)
    disable_created_metrics()  # type: ignore[no-untyped-call]
    start_http_server(settings.metrics_port, settings.address)
    kopf.run(
        registry=registry,
        settings=kopf_settings,
        clusterwide=not settings.watch_namespaces,
        namespaces=settings.watch_namespaces,
        standalone=True,  # A standby kopf would serve the webhook from frozen indexes.
        liveness_endpoint=f"http://{settings.address}:{settings.health_port}/healthz",
    )


def shrink(body: kopf.Body) -> None:
    """Cut an object down to its identity and our labels, in place, once an index has read it.

    kopf keeps every listed object until all indexes are filled, and a tenant's can have 1 MiB.
    """
    for key in body.keys() - {"metadata"}:
        if isinstance(body[key], dict):
            body[key].clear()
    metadata = body["metadata"]
    labels = {key: value for key, value in body.meta.labels.items() if key in OUR_LABELS}
    for key in metadata.keys() - {"name", "namespace", "uid", "resourceVersion"}:
        del metadata[key]
    metadata["labels"] = labels


def _login(**kwargs: Any) -> kopf.ConnectionInfo | None:
    host = os.environ.get("KUBERNETES_SERVICE_HOST")
    if host is None:
        return kopf.login_with_kubeconfig(**kwargs)
    account = kopf.login_with_service_account(**kwargs)
    # Connect by address, as other clients do. kopf's default needs the cluster's DNS.
    server = f"[{host}]" if ":" in host else host
    port = os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    return replace(account, server=f"https://{server}:{port}") if account else None
