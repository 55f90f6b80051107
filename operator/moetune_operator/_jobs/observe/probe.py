"""Asks the API server what a new pod would really get, by creating one as a dry run."""

from kubernetes.dynamic.exceptions import ForbiddenError

from moetune._base.errors import MoetuneError
from moetune_operator._injection.inject import Files, annotated_files, annotations_of
from moetune_operator._injection.mounts import add_plugin, without_mounts
from moetune_operator._kube.client import Api, new_object, refusal
from moetune_operator._kube.workloads import has_gpu
from moetune_operator._resource.names import (
    FILES_ANNOTATION,
    GPU_RESOURCES,
    IGNORE_ANNOTATION,
    Manifest,
)
from moetune_operator._resource.status import MountedPlugin

# The scheduler, a debugger or admission has put these into the running pod.
_NOT_OF_A_NEW_POD = ("nodeName", "ephemeralContainers", "priority", "preemptionPolicy", "overhead")


def files_of_a_new_pod(api: Api, namespace: str, name: str) -> Files:
    if (pod := api.get("Pod", namespace, name)) is None:
        raise MoetuneError(f"the pod {name} is gone")
    # A quota that the running pods fill would refuse one more, though it admits a replacement.
    try:
        admitted = api.create(_like(pod, free=GPU_RESOURCES), dry_run="All")
    except ForbiddenError:
        admitted = api.create(_like(pod, free=None), dry_run="All")
    return annotated_files(admitted or {})


def try_plugin(
    api: Api, namespace: str, name: str, stand_in: Manifest, plugin: MountedPlugin
) -> None:
    """Raise unless a pod like this one, or else like `stand_in`, is admitted with the plugin."""
    pod = _like(api.get("Pod", namespace, name) or stand_in, free=())
    # Otherwise the webhook would take out a plugin that is not yet offered.
    pod["metadata"]["annotations"][IGNORE_ANNOTATION] = "true"
    pod["metadata"]["namespace"] = namespace
    add_plugin(pod["spec"], max(pod["spec"]["containers"], key=has_gpu), plugin)
    try:
        api.create(pod, dry_run="All")
    except ForbiddenError as error:
        # Quotas are checked last, and a replacement has the share of the pod before it.
        if " quota: " not in refusal(error):
            raise


def _like(pod: Manifest, free: tuple[str, ...] | None) -> Manifest:
    """Return a new pod like this one. It asks for none of the `free` resources, or of any."""
    spec, theirs = without_mounts(pod["spec"]), pod.get("metadata", {})
    for container in (*spec["containers"], *spec.get("initContainers", ())):
        for kind in ("requests", "limits"):
            amounts = container.get("resources", {}).get(kind, {})
            amounts |= {key: "0" for key in amounts if free is None or key in free}
    owners = theirs.get("ownerReferences", ())
    metadata = {
        "name": "moetune-dry-run",  # A random one would be in each refusal, and change the status.
        "namespace": theirs.get("namespace"),
        "labels": theirs.get("labels", {}),
        "annotations": {k: v for k, v in annotations_of(pod).items() if k != FILES_ANNOTATION},
        "ownerReferences": [each | {"blockOwnerDeletion": False} for each in owners],
    }
    spec = {key: value for key, value in spec.items() if key not in _NOT_OF_A_NEW_POD}
    return new_object("Pod", metadata, spec=spec)
