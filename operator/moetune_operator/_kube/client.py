"""Makes the operator's calls to the API server, on plain manifests."""

import json
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from kubernetes.config import ConfigException
from kubernetes.dynamic.exceptions import (
    BadRequestError,
    ConflictError,
    DynamicApiError,
    ForbiddenError,
    NotFoundError,
)
from urllib3.exceptions import HTTPError

from moetune._base import kubernetes
from moetune._base.errors import MoetuneError, summary
from moetune_operator._resource.names import API_VERSION, KIND, POLICY_KIND, POLICY_PLURAL, Manifest

API_VERSIONS = {
    **dict.fromkeys(["ConfigMap", "Event", "Pod", "Secret", "ServiceAccount"], "v1"),
    **dict.fromkeys(["Namespace", "Node"], "v1"),
    **dict.fromkeys(["DaemonSet", "Deployment", "StatefulSet"], "apps/v1"),
    **dict.fromkeys(["Role", "RoleBinding"], "rbac.authorization.k8s.io/v1"),
    "Job": "batch/v1",
    "Lease": "coordination.k8s.io/v1",
    "LeaderWorkerSet": "leaderworkerset.x-k8s.io/v1",
    "MutatingWebhookConfiguration": "admissionregistration.k8s.io/v1",
    **dict.fromkeys([KIND, POLICY_KIND], API_VERSION),
}
_PAGE = 200
MAX_MIB = 16  # that is read at once, since tenants decide how large their objects are
_WATCH_SECONDS = 300  # A load balancer may drop an idle watch without a word.
_LOG_SECONDS = 5


class TooLargeError(MoetuneError):
    """The objects would take too much memory."""


class NotLeaderError(Exception):
    """This controller may not write, since it could not renew its Lease."""


class Api:
    def __init__(
        self, kubeconfig: Path | None = None, may_write: Callable[[], bool] = lambda: True
    ) -> None:
        self._client, self._may_write = kubernetes.connect(kubeconfig), may_write

    def get(self, kind: str, namespace: str, name: str) -> Manifest | None:
        try:
            # A label may be empty, and without a name the path would be that of a list.
            return self._call("get", _path(kind, namespace, name)) if name else None
        except NotFoundError:
            return None

    def data_of(self, namespace: str, name: str) -> dict[str, str] | None:
        """Return a ConfigMap's data, or None if it is missing or forbidden."""
        try:
            body = self.get("ConfigMap", namespace, name)
        except (BadRequestError, ForbiddenError):
            return None
        return dict(body.get("data", {})) if body else None

    def select(
        self, kind: str, namespace: str, labels: str, fields: str = "", *, cached: str = ""
    ) -> list[Manifest]:
        """List the matching objects, the oldest first.

        With `cached`, the API server answers from its cache, at that resource version or later.
        """
        options = {"label_selector": labels, "field_selector": fields, "resource_version": cached}
        found = self._call("get", _path(kind, namespace), None, **options)["items"]
        return sorted(found, key=lambda body: body["metadata"]["creationTimestamp"])

    def watch(self, kind: str, namespace: str, labels: str, version: str) -> Iterator[Manifest]:
        """Yield the events after a resource version, for some minutes."""
        response = self._client.request(
            *("get", _path(kind, namespace)),
            label_selector=labels,
            resource_version=version,
            watch=True,
            allow_watch_bookmarks=True,
            timeout_seconds=_WATCH_SECONDS,
            serialize=False,
            _request_timeout=(kubernetes.TIMEOUT_SECONDS, _WATCH_SECONDS + 30),
        )
        with closing(response):
            yield from map(json.loads, response)

    def log(self, namespace: str, pod: str, container: str, limit_bytes: int) -> bytes:
        """Return the start of a container's log."""
        response = self._client.request(
            *("get", f"{_path('Pod', namespace, pod)}/log"),
            query_params=[("container", container), ("limitBytes", limit_bytes)],
            serialize=False,
            _request_timeout=_LOG_SECONDS,
        )
        with closing(response):
            return bytes(response.read(limit_bytes))

    def scan(self, kind: str, namespace: str = "", labels: str = "") -> Iterator[Manifest]:
        """List objects a page at a time, for lists that may be large."""
        return (each for page in self.pages(kind, namespace, labels) for each in page["items"])

    def pages(self, kind: str, namespace: str, labels: str) -> Iterator[Manifest]:
        path, token, limit = _path(kind, namespace), None, _PAGE
        while True:
            try:
                page = self._call("get", path, label_selector=labels, limit=limit, _continue=token)
            except TooLargeError:
                if limit == 1:
                    raise
                limit = max(limit // 5, 1)
                continue
            yield page
            if not (token := page["metadata"].get("continue")):
                return

    def create(self, body: Manifest, dry_run: str = "") -> Manifest | None:
        """Create an object. Return None if its name is taken."""
        try:
            path = _path(body["kind"], body["metadata"].get("namespace", ""))
            return self._call("post", path, body, dry_run=dry_run)
        except ConflictError as error:
            if _answer(error).get("reason") != "AlreadyExists":  # A quota's count can conflict too.
                raise
            return None

    def replace(self, body: Manifest) -> Manifest:
        path = _path(body["kind"], body["metadata"].get("namespace", ""), body["metadata"]["name"])
        return self._call("put", path, body)

    def patch(
        self, kind: str, namespace: str, name: str, patch: Manifest, part: str = ""
    ) -> Manifest:
        path = f"{_path(kind, namespace, name)}/{part}".rstrip("/")
        return self._call("patch", path, patch, content_type="application/merge-patch+json")

    def delete(self, kind: str, namespace: str, name: str, uid: str = "") -> None:
        """Delete an object. With `uid`, a later one of the same name is left alone."""
        # A Job's default is to leave its pods running.
        options = {"propagationPolicy": "Background"} | _only(uid)
        with suppress(NotFoundError, *[ConflictError] * bool(uid)):
            self._call("delete", _path(kind, namespace, name), options)

    def evict(self, namespace: str, name: str, uid: str, *, dry_run: bool) -> None:
        """Delete a pod if its disruption budget allows that."""
        head = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        options = _only(uid) | ({"dryRun": ["All"]} if dry_run else {})
        with suppress(NotFoundError, ConflictError):
            path = f"{_path('Pod', namespace, name)}/eviction"
            self._call("post", path, head | {"deleteOptions": options}, dry_run="All" * dry_run)

    def write_status(self, body: Manifest, status: Manifest) -> Manifest | None:
        """Write an object's status. Return None if the object has changed since it was read."""
        metadata = body["metadata"]
        path = _path(body["kind"], metadata.get("namespace", ""), metadata["name"]) + "/status"
        try:
            return self._call("put", path, body | {"status": status})
        except (ConflictError, NotFoundError):
            return None

    def _call(self, verb: str, path: str, body: Manifest | None = None, **options: Any) -> Manifest:
        if verb != "get" and not self._may_write():
            raise NotLeaderError
        response = self._client.request(
            verb,
            path,
            body=body,
            serialize=False,
            _request_timeout=kubernetes.TIMEOUT_SECONDS,
            **{name: value for name, value in options.items() if value},
        )
        if len(data := response.read(MAX_MIB * 2**20 + 1)) > MAX_MIB * 2**20:
            response.close()
            raise TooLargeError(f"the answer to {path} is larger than {MAX_MIB} MiB")
        answer: Manifest = json.loads(data)
        return answer


@contextmanager
def as_user() -> Iterator[None]:
    """Turn the failures of a command's calls into messages for its user."""
    try:
        yield
    except DynamicApiError as error:
        raise MoetuneError(f"The API server refused: {refusal(error)}") from None
    except (ConfigException, HTTPError) as error:
        raise MoetuneError(f"Cannot reach a cluster: {summary(error)}") from None


def new_object(kind: str, metadata: Manifest, **fields: object) -> Manifest:
    return {"apiVersion": API_VERSIONS[kind], "kind": kind, "metadata": metadata, **fields}


def plural(kind: str) -> str:
    return POLICY_PLURAL if kind == POLICY_KIND else f"{kind.lower()}s"


def _path(kind: str, namespace: str, name: str = "") -> str:
    root = "api" if API_VERSIONS[kind] == "v1" else "apis"
    scope = f"namespaces/{namespace}/" if namespace else ""
    return f"/{root}/{API_VERSIONS[kind]}/{scope}{plural(kind)}/{quote(name, safe='')}".rstrip("/")


def _only(uid: str) -> Manifest:
    return {"preconditions": {"uid": uid}} if uid else {}


def _answer(error: DynamicApiError) -> Manifest:
    try:
        return dict(json.loads(error.body or ""))
    except (TypeError, ValueError):
        return {}


def refusal(error: DynamicApiError) -> str:
    """Return the API server's own message for an error."""
    return str(_answer(error).get("message") or f"{error.status} {error.reason}")
