"""The processes that tune vLLM."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec

from moetune._engines.vllm.files import FOLDER_VARIABLE
from moetune._errors import MoetuneError
from moetune._measure.protocol import Recipe, Timer, Workers

KERNEL_MODULE = "vllm.model_executor.layers.fused_moe.fused_moe"

WORKERS = Workers(
    timer=Recipe(__name__, "start_timer"),
    compiler=Recipe("moetune._gpu.triton_cache", "TritonCompiler", (KERNEL_MODULE,)),
    needs_gpu=True,
    probe=Recipe("moetune._engines.vllm.probe", "Probe"),
)
SERVER = Recipe(__name__, "start_server")


def start_timer() -> Timer:
    # The baseline is what vLLM does without us, and not an earlier run's file.
    os.environ.pop(FOLDER_VARIABLE, None)
    _prepare()
    import_module("vllm")  # It sets variables for torch and CUDA.
    from moetune._gpu.triton_cache import warming_up

    with warming_up(driver=True):
        from moetune._engines.vllm.timer import VllmTimer

    return VllmTimer()


def start_server() -> object:
    _prepare()
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that we drive each step
    os.environ["VLLM_LOGGING_LEVEL"] = "INFO"  # at which it says which file it loaded
    from moetune._engines.vllm.server import Server

    return Server()


def _prepare() -> None:
    if find_spec("vllm") is None:
        raise MoetuneError(
            f"vLLM is not installed for {sys.executable}. Tune in the image that serves, "
            "or install moetune with the extra 'gpu'."
        )
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
