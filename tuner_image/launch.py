"""Starts the tuner from the folder that this file is in, under whichever Python runs it.

The tuner runs in an empty virtual environment that sees only the packages beside this file, so
nothing that the image has installed can break it. The engine runs in child processes of the
image's own Python, with none of ours.
"""

import os
import platform
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path


def main() -> None:
    payload = Path(__file__).resolve().parent
    python = "python{}.{}{}".format(*sys.version_info[:2], sys.abiflags)
    packages = payload / python
    if not packages.is_dir() or platform.libc_ver()[0] != "glibc":
        known = ", ".join(sorted(path.name for path in payload.glob("python3*")))
        libc = platform.libc_ver()[0] or "another C library"
        print(
            f"moetune: The image has {python} on {libc}. The tuner needs glibc and one of {known}.",
            file=sys.stderr,
        )
        sys.exit(2)

    home = Path(tempfile.mkdtemp(prefix="moetune-python-"))
    venv.EnvBuilder(symlinks=True).create(home)
    site = sysconfig.get_path("purelib", "venv", {"base": str(home)})
    Path(site, "payload.pth").write_text(f"{packages}\n")

    env = dict(os.environ)
    env.setdefault("MOETUNE_ENGINE_PYTHON", sys.executable)
    # Without bytecode, each of Ray's processes would compile Ray anew.
    for name in env.keys() & {"PYTHONPATH", "PYTHONDONTWRITEBYTECODE"}:
        env[f"MOETUNE_ENGINE_ENV_{name}"] = env.pop(name)
    # Maths libraries start a thread for each of the node's CPUs, and the pod has far fewer.
    env.setdefault("OMP_NUM_THREADS", "1")
    isolated = str(home / "bin" / "python")
    os.execve(isolated, [isolated, "-P", "-u", "-m", "moetune", *sys.argv[1:]], env)


if __name__ == "__main__":
    main()
