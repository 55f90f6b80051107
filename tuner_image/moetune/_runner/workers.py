"""The processes that tune each engine."""

from collections.abc import Mapping

from moetune._formats import sglang, vllm
from moetune._formats.engines import EngineName
from moetune._kernel.protocol import Recipe, Workers

_COMPILER = "moetune._worker.gpu.triton_cache", "TritonCompiler"
VLLM_WORKERS = Workers(
    timer=Recipe("moetune._worker.vllm.start", "start_timer"),
    compiler=Recipe(*_COMPILER, (vllm.KERNEL_MODULE,)),
    needs_gpu=True,
    probe=Recipe("moetune._worker.probe", "Probe", (EngineName.VLLM,)),
)
VLLM_SERVER = Recipe("moetune._worker.vllm.start", "start_server")
SGLANG_WORKERS = Workers(
    timer=Recipe("moetune._worker.sglang.start", "start_timer"),
    compiler=Recipe(*_COMPILER, (sglang.KERNEL_MODULE,)),
    needs_gpu=True,
    probe=Recipe("moetune._worker.probe", "Probe", (EngineName.SGLANG,)),
    patience=180,  # SGLang builds its CUDA kernels with nvcc when it first needs each.
)
WORKERS: Mapping[str, Workers] = {EngineName.VLLM: VLLM_WORKERS, EngineName.SGLANG: SGLANG_WORKERS}
