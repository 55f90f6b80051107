"""Downloads and builds what the demo and the tests need. Each step is skipped while it is fresh."""

import argparse
import asyncio
import hashlib
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import rattler

from hack import sandbox
from hack.paths import (
    CLUSTER,
    OLD_VLLMS,
    PROMETHEUS,
    PROMTOOL,
    ROOT,
    SANDBOX,
    SGLANG,
    TOOLS,
    VLLM,
    WHEELS,
)

_PROGRAMS = (
    *("kubernetes-server 1.34.*", "kubernetes-node 1.34.*", "kubernetes-client 1.34.*"),
    *("kubernetes-helm", "etcd", "minio-server", "openssl"),
    "lua",  # for Argo CD's health check
    "actionlint",
)
_PIP = (sys.executable, "-m", "pip", "--quiet")
_UV = Path(sys.executable).with_name("uv")
_CONSTRAINTS = ROOT / "constraints.txt"


def cluster() -> None:
    _step("Kubernetes, Helm and MinIO", lambda: _conda(CLUSTER, *_PROGRAMS), _PROGRAMS)


def engines() -> None:
    """Install only what importing the engines' MoE code takes, since each is over 10 GB whole."""
    requirements = ROOT / "tests" / "engine" / "requirements.txt"
    uv = (_UV, "pip", "install", "-q", "--no-deps", "-p", VLLM)

    def install() -> None:
        _run(sys.executable, "-m", "venv", "--clear", VLLM)
        torch = [line for line in requirements.read_text().split() if line.startswith("torch==")]
        _run(VLLM / "bin" / "pip", "--quiet", "install", *torch)  # its needs differ by build
        _run(*uv, "-r", requirements)

    def install_beside(folder: Path, pins: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        _run(*uv, "--target", folder, "-r", pins)

    _step("vLLM", install, [requirements])
    for what, folder, name in (
        *((f"vLLM {v}", folder, f"vllm-{v}-requirements.txt") for v, folder in OLD_VLLMS.items()),
        ("SGLang", SGLANG, "sglang-requirements.txt"),
    ):
        pins = requirements.with_name(name)
        _step(what, partial(install_beside, folder, pins), [pins])


def wheels() -> None:
    def download() -> None:
        shutil.rmtree(WHEELS, ignore_errors=True)
        _run(*_PIP, "download", "-c", _CONSTRAINTS, "-d", WHEELS, f"{ROOT}[tuner]", "hatchling")

    _step("wheels to install from", download, [_CONSTRAINTS, ROOT / "pyproject.toml"])


def promtool() -> None:
    """Unpack it and Prometheus from Debian's package, since conda-forge's lacks it."""

    def unpack() -> None:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "partial").mkdir()
            apt = ("apt-get", "-qq", f"-oDir::State::Lists={folder}", "-oAPT::Sandbox::User=root")
            _run(*apt, "update")
            subprocess.run([*apt, "download", "prometheus"], cwd=folder, check=True)
            _run("dpkg", "-x", next(Path(folder).glob("prometheus_*.deb")), folder)
            for program in (PROMTOOL, PROMETHEUS):
                shutil.copy(Path(folder, "usr/bin", program.name), program)

    if shutil.which("apt-get") and not (shutil.which("promtool") and shutil.which("prometheus")):
        _step("Prometheus", unpack, [])


def sandbox_images() -> None:
    if reason := sandbox.skip_reason():
        print(f"Not preparing the end-to-end test: {reason}")
        return
    _step("a container runtime and a base image", _runtime, [sandbox.SCRIPT])
    engine = ROOT / "tests" / "e2e" / "engine"
    stand_ins = [sandbox.SCRIPT, *engine.iterdir()]
    sources = [ROOT / "Dockerfile", ROOT / "pyproject.toml", _CONSTRAINTS, sandbox.SCRIPT]
    parts = ("operator", "tuner_image", "vllm_plugin")
    sources += [path for part in parts for path in (ROOT / part).rglob("*")]
    sources = [path for path in sources if "__pycache__" not in path.parts]
    _together(
        partial(_step, "stand-in engine images", partial(_engine_images, engine), stand_ins),
        partial(_step, "moetune's images", _product, sources),
    )


def _runtime() -> None:
    shutil.rmtree(SANDBOX, ignore_errors=True)
    sandbox.call("tools")
    sandbox.call("base")


def _engine_images(source: Path) -> None:
    for image, (python, old_packages) in sandbox.ENGINES.items():
        context = SANDBOX / "context"
        shutil.rmtree(context, ignore_errors=True)
        shutil.copytree(source, context)
        _conda(
            context / "python", f"python {python}.*", f"python_abi * *_cp{python.replace('.', '')}"
        )
        if old_packages:
            target = context / "python/bin/python3"
            _run(_UV, "pip", "install", "-q", "-p", target, "-r", source / "old-packages.txt")
        sandbox.build(image, context / "Dockerfile", context)


def _product() -> None:
    _together(
        partial(sandbox.build, sandbox.OPERATOR_IMAGE, ROOT / "Dockerfile", ROOT),
        partial(sandbox.build, sandbox.TUNER_IMAGE, ROOT / "tuner_image" / "Dockerfile", ROOT),
        partial(sandbox.build, sandbox.PLUGIN_IMAGE, ROOT / "vllm_plugin" / "Dockerfile", ROOT),
    )


def _conda(prefix: Path, *specs: str) -> None:
    async def install() -> None:
        machine = rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], specs, virtual_packages=machine)
        await rattler.install(records, prefix, show_progress=False)

    asyncio.run(install())


def _step(what: str, work: Callable[[], None], inputs: Iterable[str | Path]) -> None:
    state = hashlib.sha256()
    for item in sorted(inputs, key=str):
        state.update(item.read_bytes() if isinstance(item, Path) and item.is_file() else b"")
        state.update(str(item).encode())
    stamp = TOOLS / "stamps" / what.replace(" ", "-")
    if not stamp.exists() or stamp.read_text() != state.hexdigest():
        print(f"Preparing {what} ...", flush=True)
        stamp.unlink(missing_ok=True)
        work()
        stamp.parent.mkdir(parents=True, exist_ok=True)
        stamp.write_text(state.hexdigest())


def _together(*works: Callable[[], None]) -> None:
    """Run steps in threads, since each mostly waits for the network or the disk."""
    with ThreadPoolExecutor() as pool:
        for done in [pool.submit(work) for work in works]:
            done.result()


def _run(*command: str | Path) -> None:
    subprocess.run(command, check=True)


def main() -> None:
    steps = {"cluster": cluster, "engines": engines, "wheels": wheels, "sandbox": sandbox_images}
    steps["promtool"] = promtool
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="+", choices=steps)
    names = parser.parse_args().steps
    if "cluster" in names:  # The sandbox runs its programs.
        cluster()
    _together(*(steps[name] for name in names if name != "cluster"))


if __name__ == "__main__":
    main()
