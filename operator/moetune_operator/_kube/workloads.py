"""Reads Deployments and their like: pod templates, the serving container, and a pod's owner."""

from collections.abc import Mapping
from dataclasses import dataclass

from moetune._base.errors import MoetuneError
from moetune._formats.engines import EngineName
from moetune_operator._resource.names import GPU_RESOURCES, Manifest

Path = tuple[str, ...]
Workload = tuple[str, str]  # kind and name
_LWS = "leaderworkerset.sigs.k8s.io"
_MAX_OWNER = 320
_CLAIM = "persistentVolumeClaim"
_GROUP = ("spec", "leaderWorkerTemplate")
_TEMPLATES = (("spec", "template"), (*_GROUP, "leaderTemplate"), (*_GROUP, "workerTemplate"))


@dataclass(frozen=True)
class Group:
    """The pods that run one server together. Only the leader shows its arguments."""

    name: tuple[str, ...]
    is_leader: bool


def templates(workload: Manifest) -> dict[Path, Manifest]:
    found: dict[Path, Manifest] = {}
    for path in _TEMPLATES:
        node = workload
        for key in path:
            node = node.get(key) or {}
        if node.get("spec"):
            found[path] = node
    return found


def as_created(spec: Manifest, workload: Manifest) -> Manifest:
    """Return a pod template's spec with what the workload's controller adds to its first pod."""
    own, name = workload.get("spec") or {}, (workload.get("metadata") or {}).get("name")
    claims = (each["metadata"]["name"] for each in own.get("volumeClaimTemplates") or ())
    volumes = [{"name": claim, _CLAIM: {"claimName": f"{claim}-{name}-0"}} for claim in claims]
    group = own.get("leaderWorkerTemplate")
    env = [{"name": "LWS_GROUP_SIZE", "value": str(group.get("size", 1))}] if group else []
    containers = [each | {"env": [*env, *each.get("env", ())]} for each in spec["containers"]]
    return spec | {"containers": containers, "volumes": [*spec.get("volumes", ()), *volumes]}


def spec_of(pod: Manifest) -> Manifest:
    """Return a pod's spec. In a StatefulSet, it has the claims of the first replica.

    Each replica has claims of its own from `volumeClaimTemplates`, but all are one server.
    """
    spec, name = dict(pod["spec"]), pod["metadata"].get("name", "")
    if any(each["kind"] == "StatefulSet" for each in pod["metadata"].get("ownerReferences", ())):
        spec["volumes"] = [
            each | {_CLAIM: {"claimName": f"{each['name']}-{name.rpartition('-')[0]}-0"}}
            if each.get(_CLAIM, {}).get("claimName") == f"{each['name']}-{name}"
            else each
            for each in spec.get("volumes", ())
        ]
    return spec


def serving_image(workload: Manifest, name: str | None) -> str:
    """Return the image of the container that serves, or of the one with this name."""
    pods = [template["spec"] for template in templates(workload).values()]
    every = [container for pod in pods for container in pod.get("containers", ())]
    if name:
        guesses = [[c for c in every if c["name"] == name]]
    else:
        named = [c for c in every if any(name in c.get("image", "") for name in EngineName)]
        guesses = [every, list(filter(has_gpu, every)), named]
    for containers in guesses:
        if len({c.get("image") for c in containers}) == 1 and containers[0].get("image"):
            return str(containers[0]["image"])
    names = ", ".join(dict.fromkeys(container["name"] for container in every))
    if name and guesses[0]:
        raise MoetuneError(f"has no one image for its containers named {name}")
    problem = f"has no container {name}" if name else "has containers of several images"
    raise MoetuneError(f"{problem}. Set workloadRef.container to one of {names}")


def owner_of(pod: Manifest) -> Workload | None:
    labels = pod["metadata"].get("labels", {})
    if group := labels.get(f"{_LWS}/name"):
        return "LeaderWorkerSet", group
    for owner in pod["metadata"].get("ownerReferences", ()):
        if owner["kind"] in ("StatefulSet", "DaemonSet"):
            return owner["kind"], owner["name"]
        if owner["kind"] == "ReplicaSet" and "pod-template-hash" in labels:
            return "Deployment", owner["name"].rpartition("-")[0]
    return None


def owner_name(pod: Manifest) -> str:
    """Return a pod's workload as Kind/name, whatever its kind. A bare pod is its own."""
    metadata = pod["metadata"]
    owners = ((each["kind"], each["name"]) for each in metadata.get("ownerReferences", ()))
    return "/".join(owner_of(pod) or next(owners, ("Pod", metadata.get("name", ""))))[:_MAX_OWNER]


def is_replaced(pod: Manifest) -> bool:
    """Return whether a controller makes a new pod when this one is evicted, at no cost to it."""
    owners = pod["metadata"].get("ownerReferences", ())
    return any(each.get("controller") and each["kind"] not in ("Job", "Node") for each in owners)


def group_of(labels: Mapping[str, str]) -> Group | None:
    if name := labels.get(f"{_LWS}/name"):
        index = labels.get(f"{_LWS}/group-index", "")
        return Group(("LeaderWorkerSet", name, index), labels.get(f"{_LWS}/worker-index") == "0")
    if name := labels.get("ray.io/cluster"):
        return Group(("RayCluster", name), labels.get("ray.io/node-type") == "head")
    return None


def has_gpu(container: Manifest) -> bool:
    resources = container.get("resources", {})
    return "claims" in resources or any(r in resources.get("limits", ()) for r in GPU_RESOURCES)
