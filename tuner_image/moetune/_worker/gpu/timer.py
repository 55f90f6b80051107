"""What the engines' timers have in common."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
import triton

from moetune._base.errors import MoetuneError
from moetune._kernel.benchmark import Heat, Outcome
from moetune._kernel.config import Config, Schedule
from moetune._kernel.protocol import Kernel
from moetune._kernel.setup import BaselineSource, Load, Setup
from moetune._kernel.shape import Shape
from moetune._worker.gpu.benchmark import Experts, Racer
from moetune._worker.gpu.graph_timer import Stopwatch
from moetune._worker.gpu.reference import Reference
from moetune._worker.gpu.roofline import Rates
from moetune._worker.gpu.triton_cache import noting_kernels
from moetune._worker.gpu.workload import Workload

_OWN_CONTEXT_GIB = 1.5


@dataclass(frozen=True)
class Gpu:
    device: str
    stopwatch: Stopwatch
    rates: Rates
    shared_memory: int
    shared_with: str | None

    @classmethod
    def open(cls) -> "Gpu":
        if not torch.cuda.is_available():
            raise MoetuneError(f"No GPU is usable by the engine's torch {torch.__version__}.")
        torch.set_grad_enabled(False)
        shared_with, stopwatch = _other_work(), Stopwatch()
        facts = triton.runtime.driver.active.utils.get_device_properties(0)
        rates = Rates.measure(stopwatch, facts["mem_clock_rate"], facts["mem_bus_width"])
        return cls("cuda", stopwatch, rates, facts["max_shared_mem"], shared_with)


class GpuTimer:
    def __init__(self, gpu: Gpu, functions: Sequence[Any]) -> None:
        """`functions` are the Triton kernels that a config changes."""
        self._gpu, self._functions = gpu, list(functions)
        self._racer: Racer | None = None

    def kernels(self, heat: Heat) -> dict[Config, list[Kernel]]:
        assert self._racer is not None
        needed = {}
        for config in heat.configs:
            # A config that cannot even be launched fails again in `run`, which says why.
            with noting_kernels(self._functions) as needed[config], suppress(Exception):
                self._racer.launch(config, heat.tokens)
        torch.cuda.synchronize()  # A fault belongs to this heat, not to the next.
        return needed

    def run(self, heat: Heat) -> Outcome:
        assert self._racer is not None
        return self._racer.run(heat)

    def _mount(self, shape: Shape, workload: Workload, experts: Experts) -> None:
        reference = Reference(shape, workload.up, workload.down, workload.uneven)
        copies = len(workload.copies)
        self._racer = Racer(workload.routings, experts, reference, self._gpu.stopwatch, copies)

    def _setup(self, load: Load, baseline: Schedule, source: BaselineSource) -> Setup:
        assert self._racer is not None
        batches = {n: self._racer.batches(n) for n in load.tokens}
        return Setup(
            baseline=baseline,
            baseline_source=source,
            shared_memory=self._gpu.shared_memory,
            floors={n: self._gpu.rates.floor_us(load.shape, each) for n, each in batches.items()},
            families=self._families(baseline.at(1), load.tokens),
            shared_with=self._gpu.shared_with,
        )

    def _families(self, config: Config, tokens: Sequence[int]) -> dict[int, int]:
        """Triton specialises on the token count. Nothing is compiled yet, so all is noted."""
        needs = {n: tuple(self.kernels(Heat((config,), n, 0))[config]) for n in tokens}
        distinct = list(dict.fromkeys(needs.values()))
        return {count: distinct.index(kernels) for count, kernels in needs.items()}

    def _unload(self) -> None:
        if self._racer is not None:
            self._racer = None
            for function in self._functions:
                function.device_caches.clear()
            gc.collect()
            torch.cuda.empty_cache()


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
    """By memory, since a container does not see other containers' processes."""
    free, total = torch.cuda.mem_get_info()
    used = (total - free) / 2**30
    return f"{used:.0f} GiB of its memory were in use" if used > _OWN_CONTEXT_GIB else None
