"""Connects to the API server, for the operator and for its pods."""

import os
from functools import partial
from pathlib import Path
from typing import Any

from kubernetes import client, config, dynamic

TIMEOUT_SECONDS = 20  # The client has none, so a dropped connection would hang for ever.


def is_configured() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ or "KUBECONFIG" in os.environ


def current_namespace() -> str:
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        return Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace").read_text()
    contexts: Any = config.list_kube_config_contexts
    return str(contexts()[1]["context"].get("namespace") or "default")


def connect(kubeconfig: Path | None = None) -> Any:
    """Return the dynamic client. The typed one takes 100 MiB more, for its models."""
    configuration = client.Configuration()
    configuration.proxy = None  # HTTPS_PROXY is meant for the hub or the bucket.
    loader: Any = partial(config.load_kube_config, kubeconfig and str(kubeconfig))
    if "KUBERNETES_SERVICE_HOST" in os.environ and not kubeconfig:
        loader = config.load_incluster_config
    loader(client_configuration=configuration)
    connection: Any = dynamic.DynamicClient
    return connection(client.ApiClient(configuration), cache_file=os.devnull + "/none")
