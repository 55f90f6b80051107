"""Builds the init containers that bring a server the plugin, or SGLang's merged folder."""

from moetune._formats.engine import Engine
from moetune_operator._resource.names import PLUGIN_CONTAINER, Manifest
from moetune_operator._resource.status import MountedPlugin

PAYLOAD = "/opt/moetune"  # in the tuner's image, and in the plugin's
LOCKED_DOWN = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "readOnlyRootFilesystem": True,
}
_AMOUNTS = ("cpu", "memory", "ephemeral-storage")
_TARGET = "/mnt/plugin"
_IDENTITY = ("runAsNonRoot", "runAsUser", "runAsGroup", "seccompProfile", "seLinuxOptions")
# Finds the package without importing it, which would take many seconds and want a GPU.
_SCRIPT = """
import importlib.util, pathlib, shutil, sys
ours, merged = map(pathlib.Path, sys.argv[1:])
spec = importlib.util.find_spec("{name}")
bundled = [pathlib.Path(spec.origin).parent / "{package_folder}"] if spec and spec.origin else []
for root in [*bundled, ours]:
    for file in filter(pathlib.Path.is_file, (root / "{hidden_folder}").glob("**/*.json")):
        target = merged / file.relative_to(root)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target)
"""
# SGLang crashes without that folder, and no fault here may keep the server from starting.
_SHELL = 'mkdir -p "$2/{hidden_folder}"; python3 -c "$0" "$1" "$2" || true'
# With these fields it finds the same package as the server, and passes the same policies.
_ALIKE = ("image", "imagePullPolicy", "workingDir", "env", "envFrom", "securityContext")


def build_copier(server: Manifest, plugin: MountedPlugin) -> Manifest:
    security = server.get("securityContext") or {}
    # AlwaysPullImages sets that before any webhook, and refuses the pod if one adds another policy.
    is_pulled = server.get("imagePullPolicy") == "Always" and plugin.pull_policy != "Never"
    return {
        "name": PLUGIN_CONTAINER,
        "image": plugin.image,
        "imagePullPolicy": "Always" if is_pulled else plugin.pull_policy,
        "command": ["cp", "-R", f"{PAYLOAD}/plugin/.", _TARGET],
        "resources": _resources_like(server),
        "securityContext": {key: security[key] for key in _IDENTITY if key in security}
        | LOCKED_DOWN,
        "volumeMounts": [{"name": PLUGIN_CONTAINER, "mountPath": _TARGET}],
    }


def merged_volume(volume: str) -> str:
    return f"{volume}-merged"


def build_merger(server: Manifest, volume: str, engine: Engine) -> Manifest:
    """Copy our files over SGLang's bundled ones, which its folder variable would hide."""
    ours, merged = (f"/etc/moetune/{engine.name}/{folder}" for folder in ("tuned", "merged"))
    scripts = (text.format_map(vars(engine)) for text in (_SHELL, _SCRIPT))
    mounts = [
        {"name": volume, "mountPath": ours, "readOnly": True},
        {"name": merged_volume(volume), "mountPath": merged},
    ]
    return {key: server[key] for key in _ALIKE if key in server} | {
        "name": volume,
        "command": ["sh", "-c", *scripts, ours, merged],
        "resources": _resources_like(server),
        "volumeMounts": [*server.get("volumeMounts", ()), *mounts],
    }


def _resources_like(server: Manifest) -> Manifest:
    """Return the server's own CPU and memory, with which a pod's total and QoS class stay."""
    resources = {
        kind: {name: amount for name, amount in amounts.items() if name in _AMOUNTS}
        for kind, amounts in server.get("resources", {}).items()
        if kind in ("requests", "limits")
    }
    return {kind: amounts for kind, amounts in resources.items() if amounts}
