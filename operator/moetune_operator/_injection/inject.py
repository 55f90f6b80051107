"""Computes the pod spec that gives a labelled pod its job's files. It has no side effects."""

import copy
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import PurePosixPath

from moetune._base.schema import digest
from moetune._formats.engine import Feature
from moetune._formats.engines import ENGINES, EngineName
from moetune_operator._injection.server_flags import ServerFlags
from moetune_operator._injection.sglang_merge import build_merger, merged_volume
from moetune_operator._resource.images import same_image
from moetune_operator._resource.names import FILES_ANNOTATION, Manifest, variable_map_name
from moetune_operator._resource.status import Mount, Status

_ROOT = "/etc/moetune"
_OUR_VOLUME = re.compile(r"moetune-[0-9a-f]{8}")
Files = dict[str, str]  # the digest of each file's content, by its key in the ConfigMap


@dataclass(frozen=True)
class Injection:
    spec: Manifest
    warnings: list[str]
    files: Files

    def apply_to(self, pod: Manifest) -> None:
        """Write the new spec and the files annotation into a pod or a pod template."""
        pod["spec"] = self.spec
        annotations = pod.get("metadata", {}).get("annotations") or {}
        if self.files:
            annotation = {FILES_ANNOTATION: files_annotation(self.files)}
            pod.setdefault("metadata", {})["annotations"] = annotations | annotation
        else:
            annotations.pop(FILES_ANNOTATION, None)


def files_annotation(files: Files) -> str:
    return ",".join(map("=".join, sorted(files.items())))


def annotated_files(pod: Manifest) -> Files:
    annotation = (pod.get("metadata", {}).get("annotations") or {}).get(FILES_ANNOTATION, "")
    return {
        key: value
        for key, _, value in (each.partition("=") for each in annotation.split(","))
        if key
    }


def files_of(mounts: Iterable[Mount]) -> Files:
    return {file.key: file.digest for mount in mounts for file in mount.files}


def mount_for(container: Manifest, status: Status) -> Mount | None:
    image = container.get("image", "")
    return next((m for m in status.mounts if any(same_image(image, i) for i in m.images)), None)


def inject(spec: Manifest, job: str, status: Status | None) -> Injection:
    """Return the spec with the job's files mounted, and a warning for each container without.

    `status` is None if there is no such job. The function is idempotent.
    """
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
    flags = {container["name"]: ServerFlags(container) for container in new["containers"]}
    if any(each.is_batched for each in flags.values()):
        return nothing("the pod would apply them to vLLM's batched kernel, which was not timed.")
    tuned = [(c, mount) for c in new["containers"] if (mount := mount_for(c, status))]
    if not tuned:
        images = ", ".join(mount.images[0] for mount in status.mounts)
        return nothing(f"no container has an image that {job} tuned ({images}).")
    with_lora = [each for each in flags.values() if each.has_lora]
    warnings, given = [], []
    for container, mount in tuned:
        why = _skip_reason(container, mount, flags[container["name"]])
        if why := why or _lora_skip_reason(with_lora, mount, spec.get("nodeSelector", {})):
            warnings.append(f"moetune mounted no tuned configs in {container['name']}: {why}")
        else:
            _mount_files(new, container, mount, status.config_map)
            given.append(mount)
    return Injection(new, warnings, files_of(given))


def _skip_reason(container: Manifest, mount: Mount, flags: ServerFlags) -> str | None:
    engine = ENGINES[mount.engine]
    if not mount.files:
        return f"nothing beat {engine.title}'s own choice."
    if any(variable["name"] == engine.folder_variable for variable in container.get("env", ())):
        return f"it sets {engine.folder_variable} itself."
    ours = PurePosixPath(_ROOT, mount.engine)
    for path in (PurePosixPath(each["mountPath"]) for each in container.get("volumeMounts", ())):
        # A mount inside another, read-only one would keep the container from starting.
        if path.is_relative_to(ours) or ours.is_relative_to(path):
            return f"it has a mount of its own at {path}."
    if Feature.LORA in engine.features and flags.may_hide_lora and not flags.has_lora:
        return (
            "it takes flags from a file or variable, which may enable LoRA. "
            "If it does not, add --no-enable-lora."
        )
    return None


def _lora_skip_reason(flags: Sequence[ServerFlags], mount: Mount, selector: Manifest) -> str | None:
    """Return why a pod that enables LoRA gets no files, or None if it may get them.

    Setting the folder variable changes the LoRA kernels' configs, so only a set-up that was timed
    is served.
    """
    if not flags:
        return None
    if mount.lora is None:
        can_tune = Feature.LORA in ENGINES[mount.engine].features
        cure = " Set spec.lora in the job." if can_tune else ""
        return f"the pod enables LoRA, whose kernels the files could slow down.{cure}"
    if any(each.lora_server not in mount.lora.servers for each in flags):
        return "the pod's LoRA flags or parallelism are not plainly those that the job tuned."
    needed = mount.lora.node_selectors
    if needed is not None and not any(each.items() <= selector.items() for each in needed):
        return (
            "the pod enables LoRA, and may land on a GPU type without LoRA files. "
            "Give it the nodeSelector of a tuned device."
        )
    return None


def _mount_files(spec: Manifest, container: Manifest, mount: Mount, config_map: str) -> None:
    volume = f"moetune-{digest(config_map, mount.images[0], length=8)}"
    if all(existing["name"] != volume for existing in spec.get("volumes", ())):
        items = [{"key": file.key, "path": file.name} for file in mount.files]
        # Optional, or a pod would hang if the job were deleted before it starts.
        source = {"name": config_map, "optional": True, "items": items, "defaultMode": 0o644}
        spec.setdefault("volumes", []).append({"name": volume, "configMap": source})
        if (engine := ENGINES[mount.engine]).hidden_folder:
            spec["volumes"].append({"name": merged_volume(volume), "emptyDir": {}})
            merger = copy.deepcopy(build_merger(container, volume, engine))
            spec.setdefault("initContainers", []).append(merger)
    container.setdefault("volumeMounts", []).append(_volume_mount(volume, mount.engine))
    # One of the container's sources may set the variable, and later sources override ours.
    if container.get("envFrom"):
        container["envFrom"].insert(0, _variable_source(config_map))
    else:
        container.setdefault("env", []).append(variable_of(mount.engine))


def variable_of(engine: EngineName) -> Manifest:
    return {"name": ENGINES[engine].folder_variable, "value": f"{_ROOT}/{engine}"}


def _volume_mount(volume: str, engine: EngineName) -> Manifest:
    name = merged_volume(volume) if ENGINES[engine].hidden_folder else volume
    return {"name": name, "mountPath": f"{_ROOT}/{engine}", "readOnly": True}


def _variable_source(config_map: str) -> Manifest:
    return {"configMapRef": {"name": variable_map_name(config_map), "optional": True}}


def _without_ours(spec: Manifest) -> Manifest:
    new = copy.deepcopy(spec)
    for volume in spec.get("volumes", ()):
        if "configMap" not in volume or not _OUR_VOLUME.fullmatch(volume["name"]):
            continue
        name = volume["name"]
        for container, engine in product(new["containers"], EngineName):
            if _remove(container, "volumeMounts", _volume_mount(name, engine)):
                _remove(container, "env", variable_of(engine))
                _remove(container, "envFrom", _variable_source(volume["configMap"]["name"]))
        for merger in (each for each in spec.get("initContainers", ()) if each["name"] == name):
            _remove(new, "initContainers", merger)
        others = (*new["containers"], *new.get("initContainers", ()))
        unused = {name, merged_volume(name)}
        unused -= {each["name"] for c in others for each in c.get("volumeMounts", ())}
        for each in (each for each in spec["volumes"] if each["name"] in unused):
            _remove(new, "volumes", each)
    return new


def _remove(body: Manifest, key: str, entry: Manifest) -> bool:
    if entry not in body.get(key, ()):
        return False
    body[key].remove(entry)
    if not body[key]:
        del body[key]
    return True
