"""The few calls that the reconciler makes to the API server, on plain manifests."""

import json
from contextlib import suppress
from typing import Any

from kubernetes.dynamic.exceptions import ConflictError, DynamicApiError, NotFoundError

from moetune import _kubernetes
from moetune_operator._names import API_VERSION, KIND, Manifest

_KINDS = {
    "v1": ("ConfigMap", "Event", "Pod", "ServiceAccount"),
    "batch/v1": ("Job",),
    "rbac.authorization.k8s.io/v1": ("Role", "RoleBinding"),
    API_VERSION: (KIND,),
}
_CALL: dict[str, Any] = {
    "serializer": lambda client, body: body,
    "_request_timeout": _kubernetes.TIMEOUT_SECONDS,
}


class Api:
    def __init__(self) -> None:
        self._client = _kubernetes.connect()
        self._kinds = {
            kind: self._client.resources.get(api_version=version, kind=kind)
            for version, kinds in _KINDS.items()
            for kind in kinds
        }

    def get(self, kind: str, namespace: str, name: str) -> Manifest | None:
        try:
            body: Manifest = self._kinds[kind].get(name=name, namespace=namespace, **_CALL)
        except NotFoundError:
            return None
        return body

    def select(self, kind: str, namespace: str, selector: str) -> list[Manifest]:
        found = self._kinds[kind].get(namespace=namespace, label_selector=selector, **_CALL)
        return list(found["items"])

    def create(self, body: Manifest) -> Manifest:
        """The new object, or the one that already has its name."""
        try:
            created: Manifest = self._kinds[body["kind"]].create(body=body, **_CALL)
        except ConflictError:
            metadata = body["metadata"]
            if body["kind"] != "ConfigMap":  # The operator may read no other kind that it creates.
                return body
            return self.get("ConfigMap", metadata["namespace"], metadata["name"]) or body
        return created

    def replace(self, body: Manifest) -> None:
        self._kinds[body["kind"]].replace(body=body, **_CALL)

    def annotate(self, namespace: str, config_map: str, annotations: dict[str, str]) -> None:
        patch = {"metadata": {"annotations": annotations}}
        self._kinds["ConfigMap"].patch(body=patch, name=config_map, namespace=namespace, **_CALL)

    def delete(self, kind: str, namespace: str, name: str) -> None:
        with suppress(NotFoundError):
            # A Job's default is to leave its pods running.
            options = {"propagationPolicy": "Background"}
            self._kinds[kind].delete(name=name, namespace=namespace, body=options, **_CALL)

    def write_status(self, job: Manifest, status: Manifest) -> bool:
        """False if the job has changed since it was read: its own event then follows."""
        resource = self._kinds[KIND].subresources["status"]
        try:
            self._client.replace(resource, body=job | {"status": status}, **_CALL)
        except (ConflictError, NotFoundError):
            return False
        return True


def refusal(error: DynamicApiError) -> str:
    """The API server's own words."""
    try:
        return str(json.loads(error.body or "")["message"])
    except (TypeError, ValueError, KeyError):
        return f"{error.status} {error.reason}"
