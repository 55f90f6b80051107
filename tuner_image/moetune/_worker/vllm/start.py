"""Builds the workers that tune vLLM, ask it for a server's layers, and time a whole server."""

import os
from importlib import import_module

from moetune._formats.vllm import ENGINE, FOLDER_VARIABLE
from moetune._kernel.protocol import Timer
from moetune._worker.probe import package_of


def start_timer() -> Timer:
    # The baseline is what vLLM does without us, and not an earlier run's file.
    os.environ.pop(FOLDER_VARIABLE, None)
    _prepare()
    import_module("vllm")  # It sets variables for torch and CUDA.
    from moetune._worker.gpu.timer import Gpu
    from moetune._worker.gpu.triton_cache import warming_up

    with warming_up(driver=True):
        from moetune._worker.vllm.timer import VllmTimer

    return VllmTimer(Gpu.open())


def start_server() -> object:
    _prepare()
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that we drive each step
    os.environ["VLLM_LOGGING_LEVEL"] = "INFO"  # at which it says which file it loaded
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    from moetune._worker.vllm.server.server import Server

    return Server()


def start_asker() -> object:
    _prepare()
    os.environ.update(HF_HUB_OFFLINE="1", VLLM_HOST_IP="127.0.0.1")
    from moetune._worker.vllm.ask import Asker

    return Asker()


def _prepare() -> None:
    package_of(ENGINE)
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
