"""Reads Deployments and their like: pod templates, the serving container, and a pod's owner."""

from dataclasses import dataclass

from moetune._base.errors import MoetuneError
from moetune._formats.engines import EngineName
from moetune_operator._resource.names import GPU_RESOURCES, Manifest

Path = tuple[str, ...]
Workload = tuple[str, str]  # kind and name
_GROUP = ("spec", "leaderWorkerTemplate")
_TEMPLATES = (("spec", "template"), (*_GROUP, "leaderTemplate"), (*_GROUP, "workerTemplate"))


@dataclass(frozen=True)
class Followed:
    image: str
    pull_policy: str | None
    pull_secrets: tuple[str, ...]


def templates(workload: Manifest) -> dict[Path, Manifest]:
    found: dict[Path, Manifest] = {}
    for path in _TEMPLATES:
        node = workload
        for key in path:
            node = node.get(key) or {}
        if node.get("spec"):
            found[path] = node
    return found


def follow(workload: Manifest, name: str | None) -> Followed:
    """Return the image of the container that serves, and how it is pulled."""
    pods = [template["spec"] for template in templates(workload).values()]
    every = [container for pod in pods for container in pod.get("containers", ())]
    if name:
        guesses = [[c for c in every if c["name"] == name]]
    else:
        named = [c for c in every if any(name in c.get("image", "") for name in EngineName)]
        guesses = [every, list(filter(_has_gpu, every)), named]
    for containers in guesses:
        if len({c.get("image") for c in containers}) == 1 and containers[0].get("image"):
            secrets = {s.get("name") for pod in pods for s in pod.get("imagePullSecrets", ())}
            image, policy = containers[0]["image"], containers[0].get("imagePullPolicy")
            return Followed(image, policy, tuple(sorted(filter(None, secrets))))
    names = ", ".join(dict.fromkeys(container["name"] for container in every))
    if name and guesses[0]:
        raise MoetuneError(f"has no one image for its containers named {name}")
    problem = f"has no container {name}" if name else "has containers of several images"
    raise MoetuneError(f"{problem}. Set workloadRef.container to one of {names}")


def owner_of(pod: Manifest) -> Workload | None:
    labels = pod["metadata"].get("labels", {})
    if group := labels.get("leaderworkerset.sigs.k8s.io/name"):
        return "LeaderWorkerSet", group
    for owner in pod["metadata"].get("ownerReferences", ()):
        if owner["kind"] in ("StatefulSet", "DaemonSet"):
            return owner["kind"], owner["name"]
        if owner["kind"] == "ReplicaSet" and "pod-template-hash" in labels:
            return "Deployment", owner["name"].rpartition("-")[0]
    return None


def _has_gpu(container: Manifest) -> bool:
    resources = container.get("resources", {})
    return "claims" in resources or any(r in resources.get("limits", ()) for r in GPU_RESOURCES)
