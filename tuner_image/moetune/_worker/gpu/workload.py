"""Makes the weights, inputs and routings for a shape."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from moetune._kernel.benchmark import ROUTING_SAMPLES
from moetune._kernel.setup import BenchmarkSpec, Routing
from moetune._kernel.shape import Shape
from moetune._worker.gpu.weights import input_dtype, random_matrix

# The most tokens at which each batch of a routing sample is used. Few tokens reach few experts, so
# a sample of one batch would be too small.
_USED_UP_TO = (None, 2048, 256, 256)
# Popularity falls as rank to this power: of 128 experts, the busiest gets ten times its share.
_SKEW = 0.7
_COPIES_BYTES = 2**30


@dataclass(frozen=True)
class Batch:
    inputs: torch.Tensor
    expert_ids: torch.Tensor
    expert_weights: torch.Tensor
    adapters: torch.Tensor | None = None  # each token's, with LoRA
    logits: torch.Tensor | None = None  # that give this routing, for a kernel that routes itself

    def head(self, tokens: int) -> "Batch":
        return Batch(*(None if each is None else each[:tokens] for each in vars(self).values()))

    def slot(self) -> "Batch":
        """Return a copy whose routing `follow` can change, under a graph that points into it."""
        adapters = None if self.adapters is None else self.adapters.clone()
        return replace(self, expert_ids=self.expert_ids.clone(), adapters=adapters)

    def with_logits(self, shape: Shape) -> "Batch":
        batch = replace(self, logits=self.inputs.new_empty(len(self.inputs), shape.routed_experts))
        batch.follow(self)
        return batch

    def follow(self, other: "Batch") -> None:
        self.expert_ids.copy_(other.expert_ids)
        if self.adapters is not None:
            self.adapters.copy_(other.adapters)
        if self.logits is not None:
            logits = self.expert_weights.log().to(self.logits.dtype)
            self.logits.fill_(-1e4).scatter_(1, self.expert_ids.long(), logits)


def sample(batches: Sequence[Batch], tokens: int, index: int = 0) -> list[Batch]:
    """Return the batches of one sample of one routing."""
    own = batches[len(_USED_UP_TO) * index :][: len(_USED_UP_TO)]
    return [batch.head(tokens) for batch in own if tokens <= len(batch.inputs)]


class Traffic:
    def __init__(self, spec: BenchmarkSpec, device: str) -> None:
        torch.manual_seed(spec.seed)
        shape = self._shape = spec.shape
        self.dtype, self._device = input_dtype(shape), device
        inputs = torch.randn(spec.max_tokens, shape.hidden, dtype=self.dtype, device=device)
        even = torch.ones(shape.routed_experts, device=device)
        skewed = even.cumsum(0) ** -_SKEW
        if spec.expert_counts:
            # An idle expert keeps a slight chance, since each token needs top-k of them.
            skewed = torch.tensor(spec.expert_counts, device=device).float().clamp_min(1e-3)
        sizes = _USED_UP_TO * (1 + ROUTING_SAMPLES)
        flat, steep = ([self._route(inputs[:n], p) for n in sizes] for p in (even, skewed))
        choices = {Routing.BOTH: [flat, steep], Routing.UNIFORM: [flat], Routing.SKEWED: [steep]}
        self.routings = choices[spec.routing]
        # For checking outputs: it has both experts with many tiles and experts with part of one.
        self.uneven = steep[0]

    def _route(self, inputs: torch.Tensor, popularity: torch.Tensor) -> Batch:
        shape, shared = self._shape, self._shape.shared_experts
        # Shuffled, since each layer has its own favourites.
        popularity = popularity[torch.randperm(len(popularity), device=self._device)]
        noise = torch.empty(len(inputs), len(popularity), device=self._device).exponential_()
        ids = (noise / popularity).topk(shape.top_k - shared, largest=False).indices
        # Shared experts come after this rank's own, and before those of others.
        ids += shared * (ids >= shape.experts - shared)
        always = torch.arange(shape.experts - shared, shape.experts, device=self._device)
        ids = torch.cat([ids, always.expand(len(ids), shared)], dim=1)
        weights = torch.randn(ids.shape, device=self._device).softmax(dim=-1)
        return Batch(inputs, ids.to(torch.int32).contiguous(), weights)


class Workload(Traffic):
    def __init__(self, spec: BenchmarkSpec, fp8: torch.dtype, device: str) -> None:
        super().__init__(spec, device)
        shape = spec.shape
        self.up = random_matrix(shape, shape.up_width, shape.hidden, fp8, device)
        if shape.block_shape and (cuts := 128 // shape.block_shape[1]) > 1:
            # vLLM gets finer blocks by cutting a checkpoint's, so their scales repeat.
            scales = self.up.scales
            assert scales is not None
            scales.copy_(scales[..., torch.arange(scales.shape[2]) // cuts * cuts])
        down = replace(shape, block_shape=shape.down_block_shape or shape.block_shape)
        self.down = random_matrix(down, shape.hidden, shape.intermediate, fp8, device)
        # A server never finds a layer's weights in L2, so small ones are timed in several copies.
        size = self.up.values.nbytes + self.down.values.nbytes
        self.copies = [(self.up.values, self.down.values)] + [
            (self.up.values.clone(), self.down.values.clone())
            for _ in range(min(3, _COPIES_BYTES // size))
        ]
