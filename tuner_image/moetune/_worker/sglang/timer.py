"""The `Timer` for SGLang."""

from contextlib import nullcontext
from dataclasses import replace
from importlib import import_module
from types import SimpleNamespace

import torch
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe
from sglang.srt.runtime_context import get_context

from moetune._formats.sglang import ENGINE, KERNEL_MODULE
from moetune._kernel.setup import BenchmarkSpec, Environment, KernelInfo
from moetune._worker.gpu.benchmark import KernelBenchmark
from moetune._worker.gpu.reference import Reference
from moetune._worker.gpu.timer import Gpu, GpuTimer, check_file_name, check_fp8, fitting
from moetune._worker.gpu.workload import Workload
from moetune._worker.probe import environment_with
from moetune._worker.sglang import lookup
from moetune._worker.sglang.experts import SglangExperts

_kernels = import_module(KERNEL_MODULE)


class SglangTimer(GpuTimer):
    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu, (_kernels.fused_moe_kernel, _kernels.fused_moe_kernel_gptq_awq))
        get_context().override_server_args().install()  # the flags' defaults
        # The output's buffer is asked of a group of GPUs, which one GPU does not have.
        fused_moe.get_parallel = lambda: SimpleNamespace(tp_group=None)
        fused_moe.use_symmetric_memory = lambda *args, **kwargs: nullcontext()

    def environment(self) -> Environment:
        return environment_with(ENGINE, torch.cuda.get_device_name(0))

    def load(self, spec: BenchmarkSpec) -> KernelInfo:
        self._unload()
        shape = spec.shape
        has_fp8 = bool(torch.version.hip) or torch.cuda.get_device_capability(0) >= (8, 9)
        check_fp8(shape, gpu_has_fp8=has_fp8)
        check_file_name(self.environment(), shape, lookup.file_name(shape))
        baseline, source = lookup.baseline(shape)
        down = lookup.down_file(shape)
        with fitting(shape):
            workload = Workload(spec, _fp8(), self._gpu.device)
            reference = Reference(shape, workload.up, workload.down, workload.uneven)
            experts, copies = SglangExperts(shape, workload, down), len(workload.copies)
        self._benchmark = KernelBenchmark(
            workload.routings, experts, reference, self._gpu.graph_timer, copies
        )
        return replace(
            self._kernel_info(spec, baseline, source),
            backend=lookup.serving_backend(shape, spec.moe_backend),
            optional_keys=lookup.optional_keys(shape),
            max_block_k=shape.block_shape[1] if shape.block_shape else None,
            down=down,
        )


def _fp8() -> torch.dtype:
    """Return SGLang's fp8 type, which differs between GPU vendors."""
    return import_module("sglang.kernels.ops.quantization.fp8_kernel").fp8_dtype
