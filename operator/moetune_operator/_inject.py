"""Gives a labelled pod its job's files. Pure: it returns a new pod spec."""

import copy
import re
from dataclasses import dataclass
from pathlib import PurePosixPath

from moetune._engines.vllm.files import FOLDER_VARIABLE
from moetune._schema import digest
from moetune_operator._images import same_image
from moetune_operator._names import Manifest
from moetune_operator._status import Mount, Status

FOLDER = "/etc/moetune/vllm"
# Flags often sit in a shell string or a variable, so all of a container's text is searched.
_LORA = re.compile(r"--enable[-_]lora(?![-\w])")
_BATCHED = re.compile(r"\b(batched_triton|deepep_low_latency|nixl_ep|pplx)\b")


@dataclass(frozen=True)
class Injection:
    spec: Manifest
    warnings: list[str]


def inject(spec: Manifest, job: str, status: Status | None) -> Injection:
    """`status` is None if there is no such job. Doing this twice changes nothing more."""

    def nothing(why: str) -> Injection:
        return Injection(spec, [f"moetune mounted no tuned configs: {why}"])

    if status is None:
        return nothing(f"there is no MoeTuningJob {job} in this namespace.")
    if not status.mounts or not status.config_map:
        return nothing(
            f"the MoeTuningJob {job} has no files yet. Restart the pod once it is Ready."
        )
    if any(_mentions(_BATCHED, container) for container in spec["containers"]):
        return nothing("the pod would apply them to vLLM's batched kernel, which was not timed.")
    if any(_mentions(_LORA, container) for container in spec["containers"]):
        return nothing(f"the pod enables LoRA, whose kernels {FOLDER_VARIABLE} could slow down.")
    new = copy.deepcopy(spec)
    tuned = [(c, mount) for c in new["containers"] if (mount := _mount_for(c, status))]
    if not tuned:
        images = ", ".join(mount.images[0] for mount in status.mounts)
        return nothing(f"no container has an image that {job} tuned ({images}).")
    skipped = [(c["name"], _give(new, c, mount, status.config_map)) for c, mount in tuned]
    warnings = [
        f"moetune mounted no tuned configs in {name}: {why}" for name, why in skipped if why
    ]
    return Injection(new, warnings)


def _mount_for(container: Manifest, status: Status) -> Mount | None:
    image = container.get("image", "")
    return next((m for m in status.mounts if any(same_image(image, i) for i in m.images)), None)


def _mentions(pattern: re.Pattern[str], container: Manifest) -> bool:
    values = [variable.get("value", "") for variable in container.get("env", ())]
    return any(
        map(pattern.search, [*container.get("command", ()), *container.get("args", ()), *values])
    )


def _give(spec: Manifest, container: Manifest, mount: Mount, config_map: str) -> str | None:
    """Why the container gets nothing, if it does."""
    if not mount.files:
        return "nothing beat vLLM's own choice."
    volume = f"moetune-{digest(config_map, mount.images[0], length=8)}"
    mounts = container.get("volumeMounts", [])
    if any(existing["name"] == volume for existing in mounts):
        return None
    if any(variable["name"] == FOLDER_VARIABLE for variable in container.get("env", ())):
        return f"it sets {FOLDER_VARIABLE} itself."
    for path in (PurePosixPath(existing["mountPath"]) for existing in mounts):
        # A mount inside another, read-only one would keep the container from starting.
        if path.is_relative_to(FOLDER) or PurePosixPath(FOLDER).is_relative_to(path):
            return f"it has a mount of its own at {path}."
    if all(existing["name"] != volume for existing in spec.get("volumes", ())):
        items = [{"key": file.key, "path": file.name} for file in mount.files]
        # Optional, or a pod would hang if the job were deleted before it starts.
        source = {"name": config_map, "optional": True, "items": items}
        spec.setdefault("volumes", []).append({"name": volume, "configMap": source})
    container["volumeMounts"] = [*mounts, {"name": volume, "mountPath": FOLDER, "readOnly": True}]
    container.setdefault("env", []).append({"name": FOLDER_VARIABLE, "value": FOLDER})
    return None
