"""The weights, inputs and routings for a shape."""

from dataclasses import dataclass

import torch

from moetune._bench import Load, Routing
from moetune._gpu.matrix import input_dtype, random_matrix

BATCHES = 8
# Popularity falls as rank to this power: of 128 experts, the busiest gets ten times its share.
_SKEW = 0.7
_COPIES_BYTES = 2**30


@dataclass(frozen=True)
class Batch:
    inputs: torch.Tensor
    expert_ids: torch.Tensor
    expert_weights: torch.Tensor

    def head(self, tokens: int) -> "Batch":
        return Batch(self.inputs[:tokens], self.expert_ids[:tokens], self.expert_weights[:tokens])


class Workload:
    def __init__(self, load: Load, fp8: torch.dtype, device: str) -> None:
        torch.manual_seed(load.seed)
        shape = self._shape = load.shape
        self.dtype, self._device = input_dtype(shape), device
        self.up = random_matrix(shape, shape.up_width, shape.hidden, fp8, device)
        self.down = random_matrix(shape, shape.hidden, shape.intermediate, fp8, device)
        # A server never finds a layer's weights in L2, so small ones are timed in several copies.
        size = self.up.values.nbytes + self.down.values.nbytes
        self.copies = [(self.up.values, self.down.values)] + [
            (self.up.values.clone(), self.down.values.clone())
            for _ in range(min(3, _COPIES_BYTES // size))
        ]
        inputs = torch.randn(load.max_tokens, shape.hidden, dtype=self.dtype, device=device)
        even = torch.ones(shape.routed_experts, device=device)
        skewed = even.cumsum(0) ** -_SKEW
        if load.expert_counts:
            # An idle expert keeps a slight chance, since each token needs top-k of them.
            skewed = torch.tensor(load.expert_counts, device=device).float().clamp_min(1e-3)
        flat, steep = ([self._route(inputs, p) for _ in range(BATCHES)] for p in (even, skewed))
        choices = {Routing.BOTH: [flat, steep], Routing.UNIFORM: [flat], Routing.SKEWED: [steep]}
        self.routings = choices[load.routing]
        # For checking outputs: it has both experts with many tiles and experts with part of one.
        self.uneven = steep[0]

    def _route(self, inputs: torch.Tensor, popularity: torch.Tensor) -> Batch:
        # Shuffled, since each layer has its own favourites.
        popularity = popularity[torch.randperm(len(popularity), device=self._device)]
        draws = torch.empty(len(inputs), len(popularity), device=self._device).exponential_()
        ids = (draws / popularity).topk(self._shape.top_k, largest=False).indices
        weights = torch.randn(ids.shape, device=self._device).softmax(dim=-1)
        return Batch(inputs, ids.to(torch.int32).contiguous(), weights)
