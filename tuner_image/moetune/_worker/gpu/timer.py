"""Provides the part of a `Timer` that is the same for all engines."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
import triton

from moetune._base.errors import MoetuneError, NothingToTuneOnGpuError
from moetune._formats.engines import ENGINES
from moetune._kernel.benchmark import BenchmarkRequest, Outcome
from moetune._kernel.candidate import Candidate
from moetune._kernel.config import Config, ConfigByTokens
from moetune._kernel.parameters import Vendor
from moetune._kernel.protocol import Kernel
from moetune._kernel.setup import BaselineSource, BenchmarkSpec, Environment, KernelInfo
from moetune._kernel.shape import Shape
from moetune._worker.gpu.benchmark import KernelBenchmark
from moetune._worker.gpu.graph_timer import GraphTimer
from moetune._worker.gpu.roofline import Roofline, rated_bandwidth
from moetune._worker.gpu.triton_cache import noting_kernels

_OWN_CONTEXT_GIB = 1.5


@dataclass(frozen=True)
class Gpu:
    device: str
    graph_timer: GraphTimer
    roofline: Roofline
    shared_memory: int
    shared_with: str | None
    vendor: Vendor = Vendor.NVIDIA
    warp_size: int = 32

    @classmethod
    def open(cls) -> "Gpu":
        if not torch.cuda.is_available():
            raise MoetuneError(f"No GPU is usable by the engine's torch {torch.__version__}.")
        torch.set_grad_enabled(False)
        shared_with, graph_timer = _other_work(), GraphTimer()
        facts = triton.runtime.driver.active.utils.get_device_properties(0)
        vendor = Vendor.AMD if torch.version.hip else Vendor.NVIDIA
        bandwidth = rated_bandwidth(vendor, facts["mem_clock_rate"], facts["mem_bus_width"])
        roofline, memory = Roofline.measure(graph_timer, bandwidth), facts["max_shared_mem"]
        return cls("cuda", graph_timer, roofline, memory, shared_with, vendor, facts["warpSize"])


class GpuTimer:
    def __init__(self, gpu: Gpu, functions: Sequence[Any]) -> None:
        """`functions` are the Triton kernels that a config changes."""
        self._gpu, self._functions = gpu, list(functions)
        self._benchmark: KernelBenchmark | None = None

    def kernels(self, request: BenchmarkRequest) -> dict[Candidate, list[Kernel]]:
        assert self._benchmark is not None
        needed: dict[Candidate, list[Kernel]] = {}
        for config in request.configs:
            # A config that cannot even be launched fails again in `run`, which says why.
            with noting_kernels(self._functions) as needed[config], suppress(Exception):
                self._benchmark.launch(config, request.tokens)
        torch.cuda.synchronize()  # A fault belongs to this request, not to the next.
        return needed

    def run(self, request: BenchmarkRequest) -> Outcome:
        assert self._benchmark is not None
        return self._benchmark.run(request)

    def _kernel_info(
        self, spec: BenchmarkSpec, baseline: ConfigByTokens, source: BaselineSource
    ) -> KernelInfo:
        assert self._benchmark is not None
        batches = {n: self._benchmark.batches(n) for n in spec.tokens}
        return KernelInfo(
            baseline=baseline,
            baseline_source=source,
            shared_memory=self._gpu.shared_memory,
            rooflines={
                n: self._gpu.roofline.time_us(spec.shape, each) for n, each in batches.items()
            },
            specializations=self._specializations(baseline.at(1), spec.tokens),
            shared_with=self._gpu.shared_with,
            vendor=self._gpu.vendor,
            warp_size=self._gpu.warp_size,
        )

    def _specializations(self, config: Config, tokens: Sequence[int]) -> dict[int, int]:
        """Group the token counts by the kernels that Triton compiles for them."""
        needs = {n: tuple(self.kernels(BenchmarkRequest((config,), n, 0))[config]) for n in tokens}
        distinct = list(dict.fromkeys(needs.values()))
        return {count: distinct.index(kernels) for count, kernels in needs.items()}

    def _unload(self) -> None:
        if self._benchmark is not None:
            self._benchmark = None
            for function in self._functions:
                function.device_caches.clear()
            gc.collect()
            torch.cuda.empty_cache()


def check_file_name(environment: Environment, shape: Shape, expected: str) -> None:
    """Raise if the engine looks for another name than ours, since it would ignore the file."""
    engine = ENGINES[environment.engine]
    if expected != (ours := engine.file_name(shape, environment.device_name)):
        raise MoetuneError(
            f"This {engine.title} looks for {expected}, but moetune would write {ours}. "
            f"This version of {engine.title} is not supported."
        )


def check_fp8(shape: Shape, *, gpu_has_fp8: bool) -> None:
    if shape.dtype == "fp8_w8a8" and not gpu_has_fp8:
        raise NothingToTuneOnGpuError(
            "There is nothing to tune on this GPU. It has no fp8 arithmetic, so the engine serves "
            "these weights with a kernel that reads no config."
        )


@contextmanager
def fitting(what: object) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise MoetuneError(
            f"The GPU has too little free memory for {what}. "
            "Free it, or tune fewer tokens or a larger TP."
        ) from None


def _other_work() -> str | None:
    """Return a sign of other work on the GPU. A container sees its memory, not its processes."""
    if torch.cuda.get_device_properties(0).is_integrated:
        return None  # Its memory is the host's, as on a GB10, so some is always in use.
    free, total = torch.cuda.mem_get_info()
    used = (total - free) / 2**30
    return f"{used:.0f} GiB of its memory were in use" if used > _OWN_CONTEXT_GIB else None
