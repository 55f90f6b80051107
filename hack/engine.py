"""This machine's vLLM, which takes the place of the engine's image for pods that are processes."""

import os
import shutil
from dataclasses import dataclass

from moetune._runner.process import ENGINE_PYTHON

# Of our own variables, only these describe the engine's installation.
_INHERITED = (
    *("PYTHONPATH", "LD_LIBRARY_PATH", "CUDA_", "TRITON_", "FLASHINFER_", "VLLM_"),
    "RAY_OVERRIDE_RESOURCES",
)
_ON_LOOPBACK = {
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


@dataclass(frozen=True)
class Engine:
    python: str

    @property
    def vllm(self) -> list[str]:
        return [shutil.which(self.python) or self.python, "-m", "vllm.entrypoints.cli.main"]

    @property
    def env(self) -> dict[str, str]:
        own = {name: value for name, value in os.environ.items() if name.startswith(_INHERITED)}
        return own | _ON_LOOPBACK | {ENGINE_PYTHON: self.vllm[0]}
