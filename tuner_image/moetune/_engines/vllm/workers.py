"""The processes that tune vLLM."""

import os
from importlib import import_module

from moetune._engines.catalogue import EngineName
from moetune._engines.probe import Probe, package_of
from moetune._engines.vllm.files import FOLDER_VARIABLE
from moetune._measure.protocol import Recipe, Timer, Workers

KERNEL_MODULE = "vllm.model_executor.layers.fused_moe.fused_moe"
LORA_MODULE = "vllm.lora.ops.triton_ops.fused_moe_lora_op"

WORKERS = Workers(
    timer=Recipe(__name__, "start_timer"),
    compiler=Recipe("moetune._gpu.triton_cache", "TritonCompiler", (KERNEL_MODULE,)),
    needs_gpu=True,
    probe=Recipe(Probe.__module__, "Probe", (EngineName.VLLM,)),
)
SERVER = Recipe(__name__, "start_server")


def start_timer() -> Timer:
    # The baseline is what vLLM does without us, and not an earlier run's file.
    os.environ.pop(FOLDER_VARIABLE, None)
    _prepare()
    import_module("vllm")  # It sets variables for torch and CUDA.
    from moetune._gpu.timer import Gpu
    from moetune._gpu.triton_cache import warming_up

    with warming_up(driver=True):
        from moetune._engines.vllm.timer import VllmTimer

    return VllmTimer(Gpu.open())


def start_server() -> object:
    _prepare()
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that we drive each step
    os.environ["VLLM_LOGGING_LEVEL"] = "INFO"  # at which it says which file it loaded
    from moetune._engines.vllm.server import Server

    return Server()


def _prepare() -> None:
    package_of(EngineName.VLLM)
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
