"""Compiles a table's kernels, and compares each with the server's backend on the real weights."""

import math
from collections.abc import Callable
from typing import Any

import torch

from .backend_weights import BackendWeights, Call, UnsupportedError
from .kernels import KERNELS
from .layer import UNQUANTIZED, Layer
from .table import Table

# A kernel is compiled alike for every count, so one small batch stands for all ranges.
_TOKENS = 64
# Smaller outputs count as this large, for inputs of size 1. Dummy weights give only rounding.
_LEAST_SIZE = 1e-4


def check(
    weights: BackendWeights, table: Table, experts: Any, call: Call, backend: Callable[..., Any]
) -> None:
    """Raise an `UnsupportedError` if rounding does not explain the difference."""
    layer = table.layer
    trial = {**call, **_batch(layer, experts, call)}
    expected = backend(**trial).float()
    sizes = expected.norm(dim=1)
    # A token can be small by chance, or have no expert on this rank.
    sizes = sizes.maximum(sizes.mean()).clamp_min(_LEAST_SIZE * layer.hidden**0.5)
    of_backend = 0.03 if layer.weights == UNQUANTIZED else 0.15
    for _, _, name, parameters in table.ranges:
        errors = (weights.launch(trial, name, parameters) - expected).norm(dim=1) / sizes
        if not errors.max() <= (limit := math.hypot(KERNELS[name].tolerance(layer), of_backend)):
            # The limit and not the error, so that all layers of a model share one line of the log.
            raise UnsupportedError(
                f"the output of its {name} kernel for {layer} differs from that of "
                f"{weights.experts_class} by over {limit:.0%}"
            )


def _batch(layer: Layer, experts: Any, call: Call) -> Call:
    """Return tokens that take this rank's experts in turn, and a few of other ranks."""
    device, tokens = call["w1"].device, min(_TOKENS, experts.moe_config.max_num_tokens or _TOKENS)
    options = {"device": device, "generator": torch.Generator(device).manual_seed(0)}
    inputs = torch.randn(tokens, layer.hidden, **options)
    if experts.a1_scale is not None:  # A static scale would make the backend clip larger inputs.
        inputs *= (experts.a1_scale.abs().min() * 448 / inputs.abs().max()).clamp_max(1)
    turns = torch.arange(layer.routed_experts, device=device)
    if call["expert_map"] is not None:
        turns = call["expert_map"].argsort(descending=True)[: layer.experts + layer.top_k]
    ids = turns[torch.arange(tokens * layer.top_k, device=device) % len(turns)].view(tokens, -1)
    shares = torch.randn(ids.shape, **options).softmax(dim=1)
    batch = {"hidden_states": inputs, "topk_ids": ids, "topk_weights": shares}
    return {name: values.to(call[name].dtype) for name, values in batch.items()}
