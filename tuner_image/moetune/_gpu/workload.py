"""Random weights, inputs and routings for a shape."""

from dataclasses import dataclass

import torch

from moetune._shape import Shape

BATCHES = 8
# Expert popularity falls as rank to this power: evenly, and so that of 128 experts the busiest
# gets about ten times its share, as in a served model.
SKEWS = (0.0, 0.7)
_COPIES_BYTES = 2**30


@dataclass(frozen=True)
class Matrix:
    """One projection of every expert: experts x outputs x inputs."""

    values: torch.Tensor
    scales: torch.Tensor | None = None
    block: tuple[int, int] = (1, 1)

    def expert(self, index: int) -> torch.Tensor:
        """In float32."""
        values = self.values[index].float()
        if self.scales is None:
            return values
        scales = self.scales[index].repeat_interleave(self.block[0], 0)
        scales = scales.repeat_interleave(self.block[1], 1)
        return values * scales[: values.shape[0], : values.shape[1]]


@dataclass(frozen=True)
class Batch:
    inputs: torch.Tensor
    expert_ids: torch.Tensor
    expert_weights: torch.Tensor

    def head(self, tokens: int) -> "Batch":
        return Batch(self.inputs[:tokens], self.expert_ids[:tokens], self.expert_weights[:tokens])


class Workload:
    def __init__(self, shape: Shape, max_tokens: int, fp8: torch.dtype, device: str) -> None:
        torch.manual_seed(0)
        self.dtype = torch.float16 if shape.dtype == "float16" else torch.bfloat16
        self._shape, self._fp8, self._device = shape, fp8, device
        self.up = self._matrix(shape.intermediate * (2 if shape.gated else 1), shape.hidden)
        self.down = self._matrix(shape.hidden, shape.intermediate)
        # A server never finds a layer's weights in L2, so small ones are timed in several copies.
        size = self.up.values.nbytes + self.down.values.nbytes
        self.copies = [(self.up.values, self.down.values)] + [
            (self.up.values.clone(), self.down.values.clone())
            for _ in range(min(3, _COPIES_BYTES // size))
        ]
        inputs = torch.randn(max_tokens, shape.hidden, dtype=self.dtype, device=device)
        self.routings = [[self._route(inputs, skew) for _ in range(BATCHES)] for skew in SKEWS]

    def _matrix(self, outputs: int, inputs: int) -> Matrix:
        """Scaled so that activations stay near one."""
        size = (self._shape.experts, outputs, inputs)
        if (block := self._shape.block_shape) is None:
            values = torch.empty(size, dtype=self.dtype, device=self._device)
            return Matrix(values.normal_(std=inputs**-0.5))
        values = torch.empty(size, dtype=self._fp8, device=self._device)
        for expert in values:  # One at a time, as all in float32 may not fit.
            expert.copy_(torch.randn(size[1:], device=self._device))
        blocks = (size[0], -(-outputs // block[0]), -(-inputs // block[1]))
        # Far apart, so that a kernel that takes the wrong scale is found out.
        scales = (0.25 + 1.5 * torch.rand(blocks, device=self._device)) * inputs**-0.5
        return Matrix(values, scales, block)

    def _route(self, inputs: torch.Tensor, skew: float) -> Batch:
        experts = self._shape.routed_experts
        popularity = (torch.randperm(experts, device=self._device) + 1.0) ** -skew
        race = torch.empty(len(inputs), experts, device=self._device).exponential_() / popularity
        ids = race.topk(self._shape.top_k, largest=False).indices
        weights = torch.randn(ids.shape, device=self._device).softmax(dim=-1)
        return Batch(inputs, ids.to(torch.int32).contiguous(), weights)
