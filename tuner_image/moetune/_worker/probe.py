"""Tells the environment without importing the engine, which takes ten seconds or more."""

import hashlib
import os
import subprocess
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from moetune._base.errors import MoetuneError
from moetune._formats.engine import Engine
from moetune._formats.engines import ENGINES
from moetune._kernel.setup import Environment


def package_of(engine: Engine) -> Path:
    if (spec := find_spec(engine.name)) is None or spec.origin is None:
        extra = f", or {engine.install_hint}" if engine.install_hint else ""
        raise MoetuneError(
            f"{engine.title} is not installed for {sys.executable}. "
            f"Run moetune in the image that serves{extra}."
        )
    return Path(spec.origin).parent


def environment_with(engine: Engine, device_name: str) -> Environment:
    package, version = package_of(engine), metadata.version(engine.name)
    try:
        source = b"".join((package / name).read_bytes() for name in engine.kernel_sources)
    except FileNotFoundError as error:
        raise MoetuneError(
            f"{engine.title} {version} is not supported: it has no {error.filename}."
        ) from None
    import triton  # Several distributions provide it, so only the module knows its version.

    return Environment(
        device_name=device_name,
        engine=engine.name,
        engine_version=version,
        triton_version=triton.__version__,
        torch_version=metadata.version("torch"),
        kernel_digest=hashlib.sha256(source).hexdigest()[:16],
    )


class Probe:
    def __init__(self, engine_name: str) -> None:
        self._engine = ENGINES[engine_name]

    def environment(self) -> Environment:
        """Return the environment. Raise unless all visible GPUs have the same name."""
        command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        if "CUDA_VISIBLE_DEVICES" in os.environ:
            command.append(f"--id={os.environ['CUDA_VISIBLE_DEVICES'] or 'none'}")
        (name,) = set(subprocess.check_output(command, text=True).splitlines())
        return environment_with(self._engine, name.strip())

    def installation(self) -> tuple[Path, Environment]:
        """Return the engine's package folder and its versions. This needs no GPU."""
        return package_of(self._engine), environment_with(self._engine, "")
