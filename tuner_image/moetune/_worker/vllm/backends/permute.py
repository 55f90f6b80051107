"""vLLM's two pairs of kernels that sort tokens by expert and put them back.

The Triton pair serves its DeepGEMM backend, and the CUDA pair its CUTLASS backend.
"""

from collections.abc import Callable
from statistics import mean, median
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from vllm.model_executor.layers.fused_moe import deep_gemm_utils as in_triton
from vllm.model_executor.layers.fused_moe import moe_permute_unpermute as in_cuda

from moetune._base.errors import MoetuneError
from moetune._kernel.shape import Shape
from moetune._worker.gpu.graph_timer import GraphTimer, TimedGraph
from moetune._worker.gpu.reference import worst_error
from moetune._worker.gpu.workload import Batch
from moetune._worker.vllm.experts import expert_map

_BLOCK = 128  # inputs that share a scale, and rows that DeepGEMM pads each expert to
_TOLERANCE, _REPETITIONS = 0.02, 8


class Pair(NamedTuple):
    permute: Callable[[], Any]
    unpermute: Callable[[], Any]


class Permuters:
    """Builds both pairs. They sort fp8 inputs with a scale for each 128, and put back 16 bits."""

    def __init__(self, shape: Shape, batch: Batch, fp8: torch.dtype) -> None:
        if shape.hidden % _BLOCK:
            raise MoetuneError(f"the Triton kernel needs a hidden size that divides by {_BLOCK}")
        self._shape, self._batch = shape, batch
        self._map = expert_map(shape, batch.inputs.device)
        self._inputs, self._output = batch.inputs.to(fp8), torch.empty_like(batch.inputs)
        size = (len(batch.inputs), shape.hidden // _BLOCK)
        self._scales = 0.5 + torch.rand(size, device=batch.inputs.device)

    def triton(self) -> Pair:
        batch, experts = self._batch, self._shape.experts

        def permute() -> Any:
            # The alignment is all that it asks of DeepGEMM, which may not be installed.
            alignment = "get_mk_alignment_for_contiguous_layout"
            with patch.object(in_triton, alignment, lambda: [_BLOCK, _BLOCK]):
                return in_triton.deepgemm_moe_permute(
                    self._inputs, self._scales, batch.expert_ids, experts, self._map, None
                )

        rows, scales, _, places, *_ = permute()
        outputs = self._widened(rows, scales)

        def unpermute() -> None:
            in_triton.deepgemm_unpermute_and_reduce(
                outputs, batch.expert_ids, batch.expert_weights, places, self._map, self._output
            )

        return self._checked("Triton", Pair(permute, unpermute))

    def cuda(self) -> Pair:
        batch, sizes = self._batch, (self._shape.routed_experts, self._shape.experts)
        kept = {}  # A server keeps its index buffers, in the versions that can.
        if scratch := getattr(in_cuda, "get_moe_permute_scratch", None):
            device = batch.inputs.device
            kept["scratch"] = scratch(
                num_experts=sizes[0], num_local_experts=sizes[1], device=device
            )

        def permute() -> Any:
            return in_cuda.moe_permute(
                self._inputs, self._scales, batch.expert_ids, *sizes, self._map, **kept
            )

        rows, scales, offsets, places, _ = permute()
        outputs = self._widened(rows, scales)

        def unpermute() -> None:
            in_cuda.moe_unpermute(self._output, outputs, batch.expert_weights, places, offsets)

        return self._checked("CUDA", Pair(permute, unpermute))

    def _widened(self, rows: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        dtype = self._output.dtype
        return (rows.to(dtype).unflatten(1, (-1, _BLOCK)) * scales[..., None].to(dtype)).flatten(1)

    def _checked(self, name: str, pair: Pair) -> Pair:
        """Check a round trip, which multiplies a token by its local experts' weights."""
        self._output.fill_(torch.nan)
        pair.unpermute()
        local = self._batch.expert_weights * (self._batch.expert_ids < self._shape.experts)
        expected = self._widened(self._inputs, self._scales).float() * local.sum(1, keepdim=True)
        if (error := worst_error(self._output, expected)) > _TOLERANCE:
            raise MoetuneError(f"the {name} kernels' output is off by {error:.0%}")
        return pair


def time_permutes(timer: GraphTimer, pairs: list[Permuters]) -> dict[str, float]:
    """Return the microseconds of each kernel, as the mean over several batches."""
    times_us: dict[str, list[float]] = {}
    for kernels in pairs:
        calls = {
            f"{name}_{step}": call
            for name, pair in (("triton", kernels.triton()), ("cuda", kernels.cuda()))
            for step, call in pair._asdict().items()
        }
        graphs = [TimedGraph(timer.capture(call)) for call in calls.values()]
        for name, times in zip(calls, timer.time_interleaved(graphs, _REPETITIONS), strict=True):
            times_us.setdefault(name, []).append(median(times[1:]))  # The first only warms up.
    return {name: round(mean(times), 2) for name, times in times_us.items()}
