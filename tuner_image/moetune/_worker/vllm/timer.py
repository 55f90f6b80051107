"""The `Timer` for vLLM."""

from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from vllm import envs
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.platforms import current_platform
from vllm.v1.worker.workspace import init_workspace_manager

from moetune._base.errors import MoetuneError
from moetune._formats.vllm import ENGINE
from moetune._kernel.config import ConfigByTokens
from moetune._kernel.parameters import MIN_BLOCK_M
from moetune._kernel.setup import BenchmarkSpec, Environment, KernelInfo
from moetune._worker.gpu.benchmark import KernelBenchmark, KernelCall
from moetune._worker.gpu.lora_workload import LoraReference, LoraWorkload
from moetune._worker.gpu.timer import Gpu, GpuTimer, check_fp8, fitting
from moetune._worker.gpu.workload import Workload
from moetune._worker.probe import environment_with
from moetune._worker.vllm import lookup
from moetune._worker.vllm.backend import flag_of, serving_backend
from moetune._worker.vllm.experts import VllmExperts

if TYPE_CHECKING:
    from moetune._worker.vllm.backends.compare import BackendBenchmark


class VllmTimer(GpuTimer):
    """Times vLLM's kernels. Code for LoRA and comparisons is imported on use, to start sooner."""

    def __init__(self, gpu: Gpu) -> None:
        if envs.VLLM_BATCH_INVARIANT:
            raise MoetuneError("VLLM_BATCH_INVARIANT is set, under which vLLM reads no config.")
        super().__init__(gpu, lookup.KERNELS)
        self._for_life = ExitStack()
        self._for_life.enter_context(set_current_vllm_config(VllmConfig()))
        init_workspace_manager(torch.device(gpu.device, 0))
        self._loaded: tuple[BenchmarkSpec, Workload, VllmExperts] | None = None

    def environment(self) -> Environment:
        return environment_with(ENGINE, current_platform.get_device_name(0))

    def load(self, spec: BenchmarkSpec) -> KernelInfo:
        self._loaded = None
        self._unload()
        return self._load_lora(spec) if spec.adapters else self._load_experts(spec)

    def other_backends(self) -> list[str]:
        from moetune._worker.vllm.backends.layer import other_backends

        return other_backends()

    def flag_of(self, backend: str) -> str:
        assert self._loaded is not None
        spec = self._loaded[0]
        return flag_of(spec.shape, backend, self.other_backends(), with_lora=spec.with_lora)

    def time_backend(self, name: str, tuned: ConfigByTokens, repetitions: int) -> dict[int, float]:
        return self._backend_benchmark().time_backend(name, tuned, repetitions)

    def permutes(self, repetitions: int) -> dict[int, dict[str, float]]:
        return self._backend_benchmark().permutes(repetitions)

    def _backend_benchmark(self) -> "BackendBenchmark":
        from moetune._worker.vllm.backends.compare import BackendBenchmark

        assert self._loaded is not None
        return BackendBenchmark(self._gpu, *self._loaded)

    def _load_experts(self, spec: BenchmarkSpec) -> KernelInfo:
        shape, self._functions = spec.shape, list(lookup.KERNELS)
        check_fp8(shape, gpu_has_fp8=current_platform.supports_fp8())
        lookup.check_support(shape)
        lookup.check_file_name(shape, self.environment().device_name)
        backend = serving_backend(shape, spec.moe_backend, with_lora=spec.with_lora)
        baseline, source = lookup.baseline(shape)
        with fitting(shape):
            workload = Workload(spec, current_platform.fp8_dtype(), self._gpu.device)
            experts = VllmExperts(shape, workload, spec.with_lora)
            experts.poison(spec.max_tokens)  # Sizes the buffers before a graph points into them.
            call, why_no_decode = self._with_decode(spec, workload, experts)
            self._prepare(shape, workload, call)
        self._loaded = spec, workload, experts
        return replace(
            self._kernel_info(spec, baseline, source),
            heuristic=None if source == "heuristic" else lookup.heuristic(shape),
            backend=backend,
            needed_keys=lookup.needed_keys(shape),
            optional_keys=lookup.optional_keys(shape),
            min_block_m=MIN_BLOCK_M,
            down=None if spec.with_lora else experts.down_file(spec.tokens),
            why_no_decode=why_no_decode,
        )

    def _with_decode(
        self, spec: BenchmarkSpec, workload: Workload, experts: VllmExperts
    ) -> tuple[KernelCall, str | None]:
        """Return what to time, and why that lacks the decode kernel which the spec asks for."""
        if not spec.with_decode:
            return experts, None
        from moetune._worker.vllm.decode import DecodeOrExperts
        from moetune._worker.vllm.plugin.decode_kernels import KERNELS

        self._functions += KERNELS
        try:
            return DecodeOrExperts(spec.shape, workload, experts), None
        except MoetuneError as error:
            return experts, str(error)

    def _load_lora(self, spec: BenchmarkSpec) -> KernelInfo:
        from moetune._worker.vllm.lora import FUNCTIONS, LoraKernels

        self._functions = FUNCTIONS
        with fitting(f"{spec.shape} with {spec.adapters}"):
            adapters = LoraWorkload(spec, self._gpu.device)
            kernels, reference = LoraKernels(spec, adapters), LoraReference(adapters)
        self._benchmark = KernelBenchmark(
            adapters.routings, kernels, reference, self._gpu.graph_timer
        )
        return KernelInfo(
            baseline=kernels.baseline(),
            baseline_source="heuristic",
            lora=kernels.kernel_info(spec.tokens),
        )
