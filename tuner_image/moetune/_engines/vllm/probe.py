"""Tells the environment without importing vLLM, which takes ten seconds or more."""

import hashlib
import os
import subprocess
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from moetune._bench import Environment

_KERNEL_SOURCES = ("fused_moe.py", "experts/triton_moe.py")


def environment_with(device_name: str) -> Environment:
    spec = find_spec("vllm")
    assert spec is not None
    folder = Path(str(spec.origin)).parent / "model_executor" / "layers" / "fused_moe"
    source = b"".join((folder / name).read_bytes() for name in _KERNEL_SOURCES)
    import triton  # Several distributions provide it, so only the module knows its version.

    return Environment(
        device_name=device_name,
        engine="vllm",
        engine_version=metadata.version("vllm"),
        triton_version=triton.__version__,
        torch_version=metadata.version("torch"),
        kernel_digest=hashlib.sha256(source).hexdigest()[:16],
    )


class Probe:
    def environment(self) -> Environment:
        """Raises unless every GPU that could be meant has the same name."""
        command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        if "CUDA_VISIBLE_DEVICES" in os.environ:
            command.append(f"--id={os.environ['CUDA_VISIBLE_DEVICES'] or 'none'}")
        (name,) = set(subprocess.check_output(command, text=True).splitlines())
        return environment_with(name.strip())
