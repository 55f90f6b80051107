"""Deletes the immutable ConfigMaps of files, once no job offers them and no pod mounts them."""

from collections.abc import Iterable

from moetune_operator._kube.client import Api
from moetune_operator._resource.names import FILES_LABEL, FILES_SUFFIX, KIND, Key


def sweep(api: Api, scopes: Iterable[str], before: set[Key]) -> set[Key]:
    """Return the unused ones. Those that were unused `before` too are deleted.

    The first time is too early, since the webhook may just be giving one to a pod.
    """
    unused = set[Key]()
    for scope in scopes:
        found = (each["metadata"] for each in api.scan("ConfigMap", scope, FILES_LABEL))
        unused |= {(m["namespace"], m["name"]) for m in found if m["name"].endswith(FILES_SUFFIX)}
        for job in api.scan(KIND, scope):
            mounts = job.get("status", {}).get("mounts", ())
            unused -= {(job["metadata"]["namespace"], each.get("configMap")) for each in mounts}
    for namespace in {namespace for namespace, _ in unused}:
        volumes = (v for pod in api.scan("Pod", namespace) for v in pod["spec"].get("volumes", ()))
        unused -= {(namespace, each.get("configMap", {}).get("name")) for each in volumes}
    for key in unused & before:
        api.delete("ConfigMap", *key)
    return unused - before
