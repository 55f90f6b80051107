"""Adds the volumes, mounts and variable for a job's files to a pod spec, and removes them."""

import copy
import re
from itertools import product

from moetune._base.schema import digest
from moetune._formats.engines import ENGINES, EngineName
from moetune_operator._injection.backend_flag import added_flag, remove_flag
from moetune_operator._injection.plugin import add_plugin, remove_plugin
from moetune_operator._injection.sglang_merge import build_merger, merged_volume
from moetune_operator._resource.names import Manifest, is_plugin_key, variable_map_name
from moetune_operator._resource.status import Mount

MOUNT_ROOT = "/etc/moetune"


_OUR_VOLUME = re.compile(r"moetune-[0-9a-f]{8}")


def add_mount(spec: Manifest, container: Manifest, mount: Mount, config_map: str) -> None:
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
    if mount.plugin and any(is_plugin_key(file.key) for file in mount.files):
        add_plugin(spec, container, mount.plugin)
    # One of the container's sources may set the variable, and later sources override ours.
    if container.get("envFrom"):
        container["envFrom"].insert(0, _variable_source(config_map))
    else:
        container.setdefault("env", []).append(variable_of(mount.engine))


def variable_of(engine: EngineName) -> Manifest:
    return {"name": ENGINES[engine].folder_variable, "value": f"{MOUNT_ROOT}/{engine}"}


def _volume_mount(volume: str, engine: EngineName) -> Manifest:
    name = merged_volume(volume) if ENGINES[engine].hidden_folder else volume
    return {"name": name, "mountPath": f"{MOUNT_ROOT}/{engine}", "readOnly": True}


def _variable_source(config_map: str) -> Manifest:
    return {"configMapRef": {"name": variable_map_name(config_map), "optional": True}}


def additions(spec: Manifest) -> object:
    """Return a value that is equal for two specs to which moetune has added the same."""

    def ours(body: Manifest, key: str) -> list[Manifest]:
        return [each for each in body.get(key) or () if each["name"].startswith("moetune-")]

    return (
        {each["name"]: each.get("configMap") for each in ours(spec, "volumes")},
        {each["name"] for each in ours(spec, "initContainers")},
        [(added_flag(c), {m["name"] for m in ours(c, "volumeMounts")}) for c in spec["containers"]],
    )


def without_mounts(spec: Manifest) -> Manifest:
    """Return a copy of the spec without anything that moetune has added."""
    new = copy.deepcopy(spec)
    remove_plugin(new)
    for container in new["containers"]:
        remove_flag(container)
    for volume in spec.get("volumes", ()):
        if "configMap" not in volume or not _OUR_VOLUME.fullmatch(volume["name"]):
            continue
        name = volume["name"]
        for container, engine in product(new["containers"], EngineName):
            if _remove(container, "volumeMounts", _volume_mount(name, engine)):
                _remove(container, "env", variable_of(engine))
                _remove(container, "envFrom", _variable_source(volume["configMap"].get("name", "")))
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
