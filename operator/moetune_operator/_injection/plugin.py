"""Brings vLLM's plugin from its image into a container, and removes it again.

The package is mounted beside vLLM's own, as if it were installed. A variable such as PYTHONPATH
would replace the image's value, which the webhook cannot see.
"""

from pathlib import PurePosixPath

from moetune._base.plugin_folder import METADATA, PACKAGE
from moetune_operator._injection.init_containers import LOCKED_DOWN, PAYLOAD, resources_like
from moetune_operator._resource.names import PLUGIN_CONTAINER as _NAME
from moetune_operator._resource.names import Manifest
from moetune_operator._resource.status import MountedPlugin

_TARGET = "/mnt/plugin"
_IDENTITY = ("runAsNonRoot", "runAsUser", "runAsGroup", "seccompProfile", "seLinuxOptions")


def add_plugin(spec: Manifest, container: Manifest, plugin: MountedPlugin) -> None:
    if all(each["name"] != _NAME for each in spec.get("volumes", ())):
        spec.setdefault("volumes", []).append({"name": _NAME, "emptyDir": {}})
        spec.setdefault("initContainers", []).append(_copier(container, plugin))
    container["volumeMounts"] = container.get("volumeMounts", []) + [
        {"name": _NAME, "mountPath": str(path), "subPath": path.name, "readOnly": True}
        for path in plugin_paths(plugin)
    ]


def plugin_paths(plugin: MountedPlugin) -> list[PurePosixPath]:
    return [PurePosixPath(plugin.site_packages, name) for name in (PACKAGE, METADATA)]


def remove_plugin(spec: Manifest) -> None:
    places = [(spec, "volumes"), (spec, "initContainers")]
    others = (*spec["containers"], *spec.get("initContainers", ()))
    for body, key in places + [(container, "volumeMounts") for container in others]:
        kept = [each for each in body.get(key) or () if each["name"] != _NAME]
        if kept:
            body[key] = kept
        elif body.get(key):
            del body[key]


def _copier(server: Manifest, plugin: MountedPlugin) -> Manifest:
    security = server.get("securityContext") or {}
    # AlwaysPullImages sets that before any webhook, and refuses the pod if one adds another policy.
    is_pulled = server.get("imagePullPolicy") == "Always" and plugin.pull_policy != "Never"
    return {
        "name": _NAME,
        "image": plugin.image,
        "imagePullPolicy": "Always" if is_pulled else plugin.pull_policy,
        "command": ["cp", "-R", f"{PAYLOAD}/plugin/.", _TARGET],
        "resources": resources_like(server),
        "securityContext": {key: security[key] for key in _IDENTITY if key in security}
        | LOCKED_DOWN,
        "volumeMounts": [{"name": _NAME, "mountPath": _TARGET}],
    }
