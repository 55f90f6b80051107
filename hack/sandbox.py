"""Drives sandbox.sh, the one-node cluster with a real kubelet."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

from hack.paths import CLUSTER, ROOT, SANDBOX

SCRIPT = ROOT / "hack" / "sandbox.sh"
OPERATOR_IMAGE, TUNER_IMAGE = "localhost/moetune-operator:e2e", "localhost/moetune-tuner:e2e"
PLUGIN_IMAGE = "localhost/moetune-plugin:e2e"
# Stand-ins for an engine's image: its Python, and whether it has old copies of our packages.
ENGINES = {"localhost/engine:3.14": ("3.14", False), "localhost/engine:3.12-old": ("3.12", True)}
ENV = {"SANDBOX_DIR": str(SANDBOX), "SANDBOX_PROGRAMS": str(CLUSTER / "bin")}


def skip_reason() -> str | None:
    """Why the sandbox cannot run on this machine, if it cannot."""
    if platform.system() != "Linux" or os.geteuid() != 0:
        return "it needs Linux and root"
    system = platform.freedesktop_os_release().get("VERSION_CODENAME"), platform.machine()
    if system != ("bookworm", "x86_64"):
        return "it unpacks the container runtime of Debian 12 for x86-64"
    if not Path("/sys/fs/cgroup/cpuset/tasks").exists():
        return "it needs cgroup v1"
    if missing := [name for name in ("ip", "unshare", "pgrep") if not shutil.which(name)]:
        return f"it needs the program {missing[0]}"
    if subprocess.run(["unshare", "-nmpf", "true"], capture_output=True).returncode:
        return "it may not create namespaces here"
    return None


def call(*args: str | Path) -> None:
    subprocess.run([SCRIPT, *args], env=os.environ | ENV, check=True)


def build(image: str, dockerfile: Path, context: Path) -> None:
    bases = "--build-arg=BASE=localhost/base:1", "--build-arg=SMALL_BASE=localhost/busybox:1"
    call("build", image, "--quiet", *bases, "-f", dockerfile, context)
