"""Connects to the API server, for the operator and for its pods."""

import os
from typing import Any

from kubernetes import client, config, dynamic

TIMEOUT_SECONDS = 20  # The client has none, so a dropped connection would hang for ever.


def in_reach() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ or "KUBECONFIG" in os.environ


def connect() -> Any:
    """The dynamic client: the typed one takes 100 MiB more, for its models."""
    configuration = client.Configuration()
    loader: Any = config.load_kube_config
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        loader = config.load_incluster_config
    loader(client_configuration=configuration)
    connection: Any = dynamic.DynamicClient
    return connection(client.ApiClient(configuration), cache_file=os.devnull + "/none")
