"""Builds what the init container brings into an engine's image. Needs `uv` on the path.

Ray and pydantic have compiled parts, so there is a folder of packages for each Python version.
Files that are the same in several are hard links, which `cp` and image layers keep.
"""

import argparse
import compileall
import hashlib
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PYTHONS = ("3.11", "3.12", "3.13", "3.14")
PROJECT = Path(__file__).resolve().parents[1]
UNUSED = (
    *("bin", "ray/jars", "ray/dashboard/client", "ray/rllib", "ray/serve", "ray/llm"),
    *("kubernetes/aio", "numpy/**/tests"),
)


def install(wheel: Path, target: Path, python: str, machine: str) -> None:
    command: list[str | Path] = ["uv", "pip", "install", "--quiet", "--only-binary=:all:"]
    command += ["--python", sys.executable, "--python-version", python, "--link-mode=copy"]
    command += ["--python-platform", f"{machine}-manylinux_2_28", "--target", target]
    command += ["--constraint", PROJECT / "constraints.txt", f"{wheel}[pod]"]
    subprocess.run(command, check=True)
    for pattern in UNUSED:
        for folder in list(target.glob(pattern)):
            shutil.rmtree(folder)


def link_duplicates(root: Path) -> None:
    seen: dict[tuple[bytes, int], Path] = {}
    for path in sorted(filter(Path.is_file, root.rglob("*"))):
        identity = hashlib.sha256(path.read_bytes()).digest(), path.stat().st_mode
        if (first := seen.setdefault(identity, path)) != path:
            path.unlink()
            path.hardlink_to(first)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--machine", default=platform.machine(), help="x86_64 or aarch64")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as dist:
        build = ["uv", "build", "--quiet", "--wheel", "--python", sys.executable, "-o", dist]
        subprocess.run([*build, str(PROJECT)], check=True)
        for python in PYTHONS:
            target = args.folder / f"python{python}"
            install(next(Path(dist).glob("*.whl")), target, python, args.machine)
    shutil.copy(Path(__file__).with_name("launch.py"), args.folder)
    link_duplicates(args.folder)
    # The plan pod runs under this image's Python, where it cannot write bytecode.
    own = args.folder / "python{}.{}".format(*sys.version_info[:2])
    compileall.compile_dir(
        own, quiet=2, workers=0, rx=re.compile("/kubernetes/client/(api|models)/")
    )


if __name__ == "__main__":
    main()
