"""Gives a labelled pod its job's files. Pure: it returns a new pod spec."""

import copy
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath

from moetune._engines.vllm.files import FOLDER_VARIABLE
from moetune._schema import digest
from moetune_operator._images import same_image
from moetune_operator._names import FILES_ANNOTATION, Manifest, variable_map_name
from moetune_operator._status import Mount, Status

FOLDER = "/etc/moetune/vllm"
_VARIABLE = {"name": FOLDER_VARIABLE, "value": FOLDER}
_OUR_VOLUME = re.compile(r"moetune-[0-9a-f]{8}")
# Flags often sit in a shell string or a variable, so all of a container's text is searched.
_LORA = re.compile(r"--enable[-_]lora(?![-\w])")
_BATCHED = re.compile(r"\b(batched_triton|deepep_low_latency|nixl_ep|pplx)\b")
Files = dict[str, str]  # the digest of each file's content, by its key in the ConfigMap


@dataclass(frozen=True)
class Injection:
    spec: Manifest
    warnings: list[str]
    files: Files

    def apply_to(self, pod: Manifest) -> None:
        """A pod or a pod template."""
        pod["spec"] = self.spec
        annotations = pod.get("metadata", {}).get("annotations") or {}
        if self.files:
            note = {FILES_ANNOTATION: note_of(self.files)}
            pod.setdefault("metadata", {})["annotations"] = annotations | note
        else:
            annotations.pop(FILES_ANNOTATION, None)


def note_of(files: Files) -> str:
    return ",".join(map("=".join, sorted(files.items())))


def noted_files(pod: Manifest) -> Files:
    note = (pod.get("metadata", {}).get("annotations") or {}).get(FILES_ANNOTATION, "")
    return {
        key: value for key, _, value in (each.partition("=") for each in note.split(",")) if key
    }


def files_of(mounts: Iterable[Mount]) -> Files:
    return {file.key: file.digest for mount in mounts for file in mount.files}


def mount_for(container: Manifest, status: Status) -> Mount | None:
    image = container.get("image", "")
    return next((m for m in status.mounts if any(same_image(image, i) for i in m.images)), None)


def inject(spec: Manifest, job: str, status: Status | None) -> Injection:
    """`status` is None if there is no such job. Doing this twice changes nothing more."""
    # A copied pod, or one whose image a later webhook changed, may have another image's files.
    new = _without_ours(spec)

    def nothing(why: str) -> Injection:
        return Injection(new, [f"moetune mounted no tuned configs: {why}"], {})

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
    tuned = [(c, mount) for c in new["containers"] if (mount := mount_for(c, status))]
    if not tuned:
        images = ", ".join(mount.images[0] for mount in status.mounts)
        return nothing(f"no container has an image that {job} tuned ({images}).")
    warnings, given = [], []
    for container, mount in tuned:
        if why := _objection(container, mount):
            warnings.append(f"moetune mounted no tuned configs in {container['name']}: {why}")
        else:
            _give(new, container, mount, status.config_map)
            given.append(mount)
    return Injection(new, warnings, files_of(given))


def _mentions(pattern: re.Pattern[str], container: Manifest) -> bool:
    values = [variable.get("value", "") for variable in container.get("env", ())]
    return any(
        map(pattern.search, [*container.get("command", ()), *container.get("args", ()), *values])
    )


def _objection(container: Manifest, mount: Mount) -> str | None:
    if not mount.files:
        return "nothing beat vLLM's own choice."
    if any(variable["name"] == FOLDER_VARIABLE for variable in container.get("env", ())):
        return f"it sets {FOLDER_VARIABLE} itself."
    for path in (PurePosixPath(each["mountPath"]) for each in container.get("volumeMounts", ())):
        # A mount inside another, read-only one would keep the container from starting.
        if path.is_relative_to(FOLDER) or PurePosixPath(FOLDER).is_relative_to(path):
            return f"it has a mount of its own at {path}."
    return None


def _give(spec: Manifest, container: Manifest, mount: Mount, config_map: str) -> None:
    volume = f"moetune-{digest(config_map, mount.images[0], length=8)}"
    if all(existing["name"] != volume for existing in spec.get("volumes", ())):
        items = [{"key": file.key, "path": file.name} for file in mount.files]
        # Optional, or a pod would hang if the job were deleted before it starts.
        source = {"name": config_map, "optional": True, "items": items, "defaultMode": 0o644}
        spec.setdefault("volumes", []).append({"name": volume, "configMap": source})
    place = {"name": volume, "mountPath": FOLDER, "readOnly": True}
    container.setdefault("volumeMounts", []).append(place)
    if container.get("envFrom"):  # That may set the variable, unseen. The first source yields.
        container["envFrom"].insert(0, _variable_source(config_map))
    else:
        container.setdefault("env", []).append(dict(_VARIABLE))


def _variable_source(config_map: str) -> Manifest:
    return {"configMapRef": {"name": variable_map_name(config_map), "optional": True}}


def _without_ours(spec: Manifest) -> Manifest:
    new = copy.deepcopy(spec)
    for volume in spec.get("volumes", ()):
        if "configMap" not in volume or not _OUR_VOLUME.fullmatch(volume["name"]):
            continue
        place = {"name": volume["name"], "mountPath": FOLDER, "readOnly": True}
        for container in new["containers"]:
            if _remove(container, "volumeMounts", place):
                _remove(container, "env", _VARIABLE)
                _remove(container, "envFrom", _variable_source(volume["configMap"]["name"]))
        others = (*new["containers"], *new.get("initContainers", ()))
        if all(m["name"] != volume["name"] for c in others for m in c.get("volumeMounts", ())):
            _remove(new, "volumes", volume)
    return new


def _remove(body: Manifest, key: str, entry: Manifest) -> bool:
    if entry not in body.get(key, ()):
        return False
    body[key].remove(entry)
    if not body[key]:
        del body[key]
    return True
