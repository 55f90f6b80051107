"""SGLang's Triton experts, called as its Triton runner calls them."""

from typing import Any

import torch
from sglang.srt.layers.moe.moe_runner import MoeRunnerConfig
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_experts, override_config

from moetune._kernel.config import Config
from moetune._kernel.setup import DownFile
from moetune._kernel.shape import Shape
from moetune._worker.gpu.reference import SITU_BETA
from moetune._worker.gpu.weights import Matrix, static_scales
from moetune._worker.gpu.workload import Batch, Workload

_ACTIVATIONS: dict[str, dict[str, Any]] = {
    "swigluoai": {"activation": "silu", "gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0},
    "situ": {"activation": "situ", "gemm1_alpha": SITU_BETA},
}
_LIMIT = 10  # the only one that SGLang takes, and above any value here


class SglangExperts:
    def __init__(self, shape: Shape, workload: Workload, down: DownFile) -> None:
        self._shape, self._workload, self._down = shape, workload, down
        self._runner = MoeRunnerConfig(
            num_experts=shape.experts + shape.remote_experts,
            num_local_experts=shape.experts,
            is_gated=shape.gated,
            inplace=False,  # A graph is replayed many times on the same inputs.
            swiglu_limit=_LIMIT if shape.clamped else None,
            **_ACTIVATIONS.get(shape.activation, {"activation": shape.activation}),
        )
        self._quantisation = _quantisation(shape, workload.up, workload.down)

    def __call__(self, config: Config, batch: Batch, copy: int = 0) -> torch.Tensor:
        ids = batch.expert_ids
        if self._shape.remote_experts:  # as SGLang's dispatcher hands them over
            ids = torch.where(ids < self._shape.experts, ids, -1)
        down = self._down.served(config, len(ids))
        with override_config(config.settings(), down.settings()):
            return fused_experts(
                batch.inputs,
                *self._workload.copies[copy],
                (batch.expert_weights, ids, None),
                self._runner,
                **self._quantisation,
            )

    def poison(self, tokens: int) -> None:
        """Fill freed memory with NaN, since torch's allocator will hand it to SGLang next."""
        shape, like = self._shape, self._workload.uneven.inputs
        widths = (shape.up_width, shape.intermediate, shape.hidden)
        sizes = [(tokens, shape.hidden), *((tokens * shape.top_k, width) for width in widths)]
        spoiled = [like.new_full(size, torch.nan) for size in sizes]
        spoiled.clear()


def _quantisation(shape: Shape, up: Matrix, down: Matrix) -> dict[str, Any]:
    settings: dict[str, Any] = {"b1": up.bias, "b2": down.bias}
    if up.scales is None or down.scales is None:
        return settings
    scales = up.scales, down.scales
    if not (shape.block_shape or shape.group_size or shape.per_channel):
        by_row = shape.input_bits == 16
        scales = tuple(each.squeeze(-1) if by_row else each.flatten() for each in scales)
    settings |= dict(zip(("w1_scale", "w2_scale"), scales, strict=True))
    settings |= dict(zip(("a1_scale", "a2_scale"), static_scales(shape, up), strict=False))
    return settings | {
        f"use_{shape.dtype}": True,
        "per_channel_quant": shape.per_channel,
        "w1_zp": up.zeros,
        "w2_zp": down.zeros,
        "block_shape": shape.scale_block,
        "w2_block_shape": list(shape.down_block_shape) if shape.down_block_shape else None,
    }
