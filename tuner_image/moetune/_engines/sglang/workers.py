"""The processes that tune SGLang."""

import os

from moetune._engines.catalogue import EngineName
from moetune._engines.probe import Probe, environment_with
from moetune._engines.sglang.files import FOLDER_VARIABLE, subfolder
from moetune._errors import MoetuneError
from moetune._measure.protocol import Recipe, Timer, Workers

KERNEL_MODULE = "sglang.kernels.ops.moe.fused_moe_triton_kernels"

WORKERS = Workers(
    timer=Recipe(__name__, "start_timer"),
    compiler=Recipe("moetune._gpu.triton_cache", "TritonCompiler", (KERNEL_MODULE,)),
    needs_gpu=True,
    probe=Recipe(Probe.__module__, "Probe", (EngineName.SGLANG,)),
    patience=180,  # SGLang builds its CUDA kernels with nvcc when it first needs each.
)


def start_timer() -> Timer:
    # The baseline is what SGLang does without us, and not an earlier run's file.
    os.environ.pop(FOLDER_VARIABLE, None)
    try:
        subfolder(environment_with(EngineName.SGLANG, "").triton_version)
    except ValueError as error:
        raise MoetuneError(f"{error}.") from None
    from moetune._gpu.timer import Gpu
    from moetune._gpu.triton_cache import warming_up

    with warming_up(driver=True):
        from moetune._engines.sglang.timer import SglangTimer

    return SglangTimer(Gpu.open())
