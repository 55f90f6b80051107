"""Builds the init container that copies our files over SGLang's bundled ones.

SGLang's folder variable replaces the bundled files, so the folder has to hold both.
"""

from moetune._formats.engine import Engine
from moetune_operator._injection.init_containers import resources_like
from moetune_operator._resource.names import Manifest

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


def merged_volume(volume: str) -> str:
    return f"{volume}-merged"


def build_merger(server: Manifest, volume: str, engine: Engine) -> Manifest:

    ours, merged = (f"/etc/moetune/{engine.name}/{folder}" for folder in ("tuned", "merged"))
    scripts = (text.format_map(vars(engine)) for text in (_SHELL, _SCRIPT))
    mounts = [
        {"name": volume, "mountPath": ours, "readOnly": True},
        {"name": merged_volume(volume), "mountPath": merged},
    ]
    return {key: server[key] for key in _ALIKE if key in server} | {
        "name": volume,
        "command": ["sh", "-c", *scripts, ours, merged],
        "resources": resources_like(server),
        "volumeMounts": [*server.get("volumeMounts", ()), *mounts],
    }
