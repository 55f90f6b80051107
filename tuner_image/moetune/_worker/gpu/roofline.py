"""Computes the roofline: the time to read the weights once or to do the arithmetic."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from moetune._kernel.parameters import Vendor
from moetune._kernel.shape import Shape
from moetune._worker.gpu.graph_timer import GraphTimer, TimedGraph
from moetune._worker.gpu.workload import Batch

_ATTAINABLE = 0.93  # of the memory's rated bandwidth; the rest goes to refresh and row changes
_SIDE = 4096
# Transfers in each reported clock cycle. ROCm reports half of the clock that CUDA would for HBM3:
# an MI300X has 1,300 MHz, 8,192 bits and 5.3 TB/s. For older memory this errs on the safe side.
_TRANSFERS = {Vendor.NVIDIA: 2, Vendor.AMD: 4}


def rated_bandwidth(vendor: Vendor, memory_khz: int, bus_bits: int) -> float:
    """Return the memory's bytes per microsecond. It is infinite if the driver does not tell."""
    return _TRANSFERS[vendor] * memory_khz / 1000 * bus_bits / 8 or math.inf


@dataclass(frozen=True)
class Roofline:
    bytes_per_us: float
    flops_per_us: float  # in 16 bits

    @classmethod
    def measure(cls, graph_timer: GraphTimer, rated_bytes_per_us: float) -> "Roofline":
        square = torch.randn(_SIDE, _SIDE, dtype=torch.float16, device="cuda")
        square @ square  # cuBLAS cannot set itself up in a graph.
        (times_us,) = graph_timer.time_interleaved(
            [TimedGraph(graph_timer.capture(lambda: square @ square))], repetitions=5
        )
        return cls(rated_bytes_per_us * _ATTAINABLE, 2 * _SIDE**3 / min(times_us))

    def time_us(self, shape: Shape, batches: Sequence[Batch]) -> float:
        weights = (shape.up_width + shape.intermediate) * shape.hidden  # of one expert
        flops_per_us = self.flops_per_us * 16 / shape.input_bits
        rooflines = []
        for batch in batches:
            rows = batch.expert_ids.flatten().bincount()[: shape.experts].cpu()
            reading = int(rows.count_nonzero()) * weights * shape.weight_bits / 8
            computing = 2 * int(rows.sum()) * weights
            rooflines.append(max(reading / self.bytes_per_us, computing / flops_per_us))
        return round(sum(rooflines) / len(rooflines), 2)
