"""The init container that lays our files over SGLang's own, which its variable would hide."""

from moetune._formats.sglang import PACKAGE_FOLDER
from moetune_operator._resource.names import Manifest

_OURS, _MERGED = "/etc/moetune/sglang/tuned", "/etc/moetune/sglang/merged"
# Finds the package without importing it, which would take many seconds and want a GPU.
_SCRIPT = f"""
import importlib.util, pathlib, shutil, sys
ours, merged = map(pathlib.Path, sys.argv[1:])
spec = importlib.util.find_spec("sglang")
bundled = [pathlib.Path(spec.origin).parent / "{PACKAGE_FOLDER}"] if spec and spec.origin else []
for root in [*bundled, ours]:
    for file in filter(pathlib.Path.is_file, (root / "configs").glob("**/*.json")):
        target = merged / file.relative_to(root)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target)
"""
# SGLang crashes without that folder, and no fault here may keep the server from starting.
_SHELL = 'mkdir -p "$2/configs"; python3 -c "$0" "$1" "$2" || true'
# With these it finds the files that the server would, and passes the same policies.
_ALIKE = ("image", "imagePullPolicy", "workingDir", "env", "envFrom", "securityContext")
_AMOUNTS = ("cpu", "memory", "ephemeral-storage")


def merged_volume(volume: str) -> str:
    return f"{volume}-merged"


def build_merger(server: Manifest, volume: str) -> Manifest:
    """With the server's own CPU and memory, so that the pod's needs and class stay as they are."""
    resources = {
        kind: {name: amount for name, amount in amounts.items() if name in _AMOUNTS}
        for kind, amounts in server.get("resources", {}).items()
        if kind in ("requests", "limits")
    }
    mounts = [
        {"name": volume, "mountPath": _OURS, "readOnly": True},
        {"name": merged_volume(volume), "mountPath": _MERGED},
    ]
    return {key: server[key] for key in _ALIKE if key in server} | {
        "name": volume,
        "command": ["sh", "-c", _SHELL, _SCRIPT, _OURS, _MERGED],
        "resources": {kind: amounts for kind, amounts in resources.items() if amounts},
        "volumeMounts": [*server.get("volumeMounts", ()), *mounts],
    }
