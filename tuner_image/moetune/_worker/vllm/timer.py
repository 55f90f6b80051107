"""The `Timer` for vLLM."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

import torch
from vllm import envs
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.platforms import current_platform
from vllm.v1.worker.workspace import init_workspace_manager

from moetune._base.errors import MoetuneError, summary
from moetune._formats.vllm import ENGINE
from moetune._kernel.candidate import Prepared
from moetune._kernel.setup import BenchmarkSpec, Environment, KernelInfo
from moetune._plugin.kernels import KERNELS
from moetune._worker.gpu.benchmark import KernelBenchmark
from moetune._worker.gpu.lora_workload import LoraReference, LoraWorkload
from moetune._worker.gpu.timer import Gpu, GpuTimer, check_file_name, check_fp8, fitting
from moetune._worker.gpu.workload import Workload
from moetune._worker.probe import environment_with
from moetune._worker.vllm import lookup
from moetune._worker.vllm.backend import flag_of, serving_backend
from moetune._worker.vllm.candidates import CandidateBenchmark
from moetune._worker.vllm.experts import VllmExperts


class VllmTimer(GpuTimer):
    """Times vLLM's kernels. Code for LoRA and comparisons is imported on use, to start sooner."""

    def __init__(self, gpu: Gpu) -> None:
        if envs.VLLM_BATCH_INVARIANT:
            raise MoetuneError("VLLM_BATCH_INVARIANT is set, under which vLLM reads no config.")
        super().__init__(gpu, lookup.KERNELS)
        self._for_life = ExitStack()
        self._for_life.enter_context(set_current_vllm_config(VllmConfig()))
        init_workspace_manager(torch.device(gpu.device, 0))
        self._loaded: tuple[BenchmarkSpec, Workload] | None = None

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

    def prepare(self, backend: str) -> Prepared:
        """Build a backend's layer for the loaded shape, or raise a `MoetuneError` with why not."""
        assert isinstance(self._benchmark, CandidateBenchmark)
        with _failure_as_reason():
            return self._benchmark.prepare(backend)

    def release(self, backend: str) -> None:
        assert isinstance(self._benchmark, CandidateBenchmark)
        self._benchmark.release(backend)
        _free_memory()

    def permutes(self) -> dict[int, dict[str, float]]:
        from moetune._worker.vllm.backends.permute import Permuters, time_permutes

        assert self._loaded is not None
        (spec, workload), fp8 = self._loaded, current_platform.fp8_dtype()

        def timed(count: int) -> dict[str, float]:
            pairs = [Permuters(spec.shape, each[0].head(count), fp8) for each in workload.routings]
            return time_permutes(self._gpu.graph_timer, pairs)

        with _failure_as_reason():
            return {count: timed(count) for count in spec.tokens}

    def _load_experts(self, spec: BenchmarkSpec) -> KernelInfo:
        shape, self._functions = spec.shape, list(lookup.KERNELS)
        for kernel in KERNELS.values():
            with suppress(Exception):  # Its candidates then fail, and say why.
                self._functions += kernel.code.FUNCTIONS
        check_fp8(shape, gpu_has_fp8=current_platform.supports_fp8())
        lookup.check_support(shape)
        check_file_name(self.environment(), shape, lookup.file_name(shape))
        backend = serving_backend(shape, spec.moe_backend, with_lora=spec.with_lora)
        baseline, source = lookup.baseline(shape)
        with fitting(shape):
            workload = Workload(spec, current_platform.fp8_dtype(), self._gpu.device)
            experts = VllmExperts(shape, workload, spec.with_lora)
            experts.poison(spec.max_tokens)  # Sizes the buffers before a graph points into them.
            self._benchmark = CandidateBenchmark(spec, workload, experts, self._gpu.graph_timer)
        self._loaded = spec, workload
        return replace(
            self._kernel_info(spec, baseline, source),
            heuristic=None if source == "heuristic" else lookup.heuristic(shape),
            backend=backend,
            needed_keys=lookup.needed_keys(shape),
            optional_keys=lookup.optional_keys(shape),
            takes_small_tiles=True,
            down=None if spec.with_lora else experts.down_file(spec.tokens),
        )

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


@contextmanager
def _failure_as_reason() -> Iterator[None]:
    """Turn a missing or broken backend into a message for the user, if the GPU still works."""
    reason = None
    try:
        yield
    except Exception as error:
        reason = str(error) if isinstance(error, MoetuneError) else summary(error)
    _free_memory()  # Only now, since the error held on to the tensors.
    if reason is not None:
        raise MoetuneError(reason)


def _free_memory() -> None:
    torch.cuda.synchronize()
    gc.collect()
    torch.cuda.empty_cache()
