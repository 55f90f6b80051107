"""Tells the environment without importing the engine, which takes ten seconds or more."""

import hashlib
import os
import subprocess
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from moetune._base.errors import MoetuneError
from moetune._formats.engines import ENGINES, EngineName
from moetune._kernel.setup import Environment

_KERNEL_SOURCES = {
    EngineName.VLLM: (
        "model_executor/layers/fused_moe/fused_moe.py",
        "model_executor/layers/fused_moe/experts/triton_moe.py",
    ),
    EngineName.SGLANG: (
        "kernels/ops/moe/fused_moe_triton_kernels.py",
        "srt/layers/moe/moe_runner/triton_utils/fused_moe.py",
    ),
}


def package_of(engine: EngineName) -> Path:
    if (spec := find_spec(engine)) is None or spec.origin is None:
        extra = ", or install moetune with the extra 'gpu'" if engine is EngineName.VLLM else ""
        raise MoetuneError(
            f"{ENGINES[engine].title} is not installed for {sys.executable}. "
            f"Run moetune in the image that serves{extra}."
        )
    return Path(spec.origin).parent


def environment_with(engine: EngineName, device_name: str) -> Environment:
    package, version = package_of(engine), metadata.version(engine)
    try:
        source = b"".join((package / name).read_bytes() for name in _KERNEL_SOURCES[engine])
    except FileNotFoundError as error:
        raise MoetuneError(
            f"{ENGINES[engine].title} {version} is not supported: it has no {error.filename}."
        ) from None
    import triton  # Several distributions provide it, so only the module knows its version.

    return Environment(
        device_name=device_name,
        engine=engine.value,
        engine_version=version,
        triton_version=triton.__version__,
        torch_version=metadata.version("torch"),
        kernel_digest=hashlib.sha256(source).hexdigest()[:16],
    )


class Probe:
    def __init__(self, engine: EngineName) -> None:
        self._engine = engine

    def environment(self) -> Environment:
        """Raises unless every GPU that could be meant has the same name."""
        command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        if "CUDA_VISIBLE_DEVICES" in os.environ:
            command.append(f"--id={os.environ['CUDA_VISIBLE_DEVICES'] or 'none'}")
        (name,) = set(subprocess.check_output(command, text=True).splitlines())
        return environment_with(self._engine, name.strip())

    def installation(self) -> tuple[Path, Environment]:
        """The engine's package, and its versions. Needs no GPU."""
        return package_of(self._engine), environment_with(self._engine, "")
