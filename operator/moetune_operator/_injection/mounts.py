"""Adds the volumes, mounts and variable for a set-up to a pod spec, and removes them."""

import copy
import re
from itertools import product
from pathlib import PurePosixPath

from moetune._base.plugin_folder import METADATA, PACKAGE
from moetune._base.schema import digest
from moetune._formats.engines import ENGINES, EngineName
from moetune_operator._injection.backend_flag import added_flag, remove_flag
from moetune_operator._injection.init_containers import build_copier, build_merger, merged_volume
from moetune_operator._resource.names import (
    PLUGIN_CONTAINER,
    Manifest,
    is_plugin_key,
    variable_map_name,
)
from moetune_operator._resource.status import Mount, MountedPlugin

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


def add_plugin(spec: Manifest, container: Manifest, plugin: MountedPlugin) -> None:
    """Mount the package beside vLLM's own, as if it were installed.

    A variable such as PYTHONPATH would replace the image's value, which the webhook cannot see.
    """
    if all(each["name"] != PLUGIN_CONTAINER for each in spec.get("volumes", ())):
        spec.setdefault("volumes", []).append({"name": PLUGIN_CONTAINER, "emptyDir": {}})
        spec.setdefault("initContainers", []).append(build_copier(container, plugin))
    container["volumeMounts"] = container.get("volumeMounts", []) + [
        {"name": PLUGIN_CONTAINER, "mountPath": str(path), "subPath": path.name, "readOnly": True}
        for path in plugin_paths(plugin)
    ]


def plugin_paths(plugin: MountedPlugin) -> list[PurePosixPath]:
    return [PurePosixPath(plugin.site_packages, name) for name in (PACKAGE, METADATA)]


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
    ours = {
        each["name"]: each["configMap"].get("name", "")
        for each in spec.get("volumes", ())
        if "configMap" in each and _OUR_VOLUME.fullmatch(each["name"])
    }
    for container in new["containers"]:
        remove_flag(container)
        for (volume, config_map), engine in product(ours.items(), EngineName):
            if _remove(container, "volumeMounts", _volume_mount(volume, engine)):
                _remove(container, "env", variable_of(engine))
                _remove(container, "envFrom", _variable_source(config_map))
    _remove_named(new, "initContainers", {*ours, PLUGIN_CONTAINER})
    unused = {*ours, *map(merged_volume, ours), PLUGIN_CONTAINER}
    for container in (*new["containers"], *new.get("initContainers", ())):
        _remove_named(container, "volumeMounts", {PLUGIN_CONTAINER})
        unused -= {each["name"] for each in container.get("volumeMounts", ())}
    _remove_named(new, "volumes", unused)
    return new


def _remove_named(body: Manifest, key: str, names: set[str]) -> None:
    for entry in [each for each in body.get(key) or () if each["name"] in names]:
        _remove(body, key, entry)


def _remove(body: Manifest, key: str, entry: Manifest) -> bool:
    if entry not in body.get(key, ()):
        return False
    body[key].remove(entry)
    if not body[key]:
        del body[key]
    return True
