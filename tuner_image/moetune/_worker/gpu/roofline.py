"""The time that no config can beat: that of reading the weights once, or of the arithmetic."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from moetune._kernel.shape import Shape
from moetune._worker.gpu.graph_timer import Runner, Stopwatch
from moetune._worker.gpu.workload import Batch

_ATTAINABLE = 0.93  # of the memory's rated bandwidth; the rest goes to refresh and row changes
_SIDE = 4096


@dataclass(frozen=True)
class Rates:
    bytes_per_us: float
    flops_per_us: float  # in 16 bits

    @classmethod
    def measure(cls, stopwatch: Stopwatch, memory_khz: int, bus_bits: int) -> "Rates":
        square = torch.randn(_SIDE, _SIDE, dtype=torch.float16, device="cuda")
        square @ square  # cuBLAS cannot set itself up in a graph.
        (laps,) = stopwatch.race([Runner(stopwatch.capture(lambda: square @ square))], rounds=5)
        rated = 2 * memory_khz / 1000 * bus_bits / 8
        return cls(rated * _ATTAINABLE, 2 * _SIDE**3 / min(laps))

    def floor_us(self, shape: Shape, batches: Sequence[Batch]) -> float:
        weights = (shape.up_width + shape.intermediate) * shape.hidden  # of one expert
        flops_per_us = self.flops_per_us * 16 / shape.input_bits
        floors = []
        for batch in batches:
            rows = batch.expert_ids.flatten().bincount()[: shape.experts].cpu()
            reading = int(rows.count_nonzero()) * weights * shape.weight_bits / 8
            computing = 2 * int(rows.sum()) * weights
            floors.append(max(reading / self.bytes_per_us, computing / flops_per_us))
        return round(sum(floors) / len(floors), 2)
