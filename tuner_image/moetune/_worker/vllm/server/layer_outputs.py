"""Runs each MoE layer of a started engine by itself, so that two engines can be compared.

A model's logits will not do: rounding grows from layer to layer until it hides a fault. Here each
layer gets the same inputs in both engines. Each input goes mostly to one expert, and the experts
take turns, so that one wrong expert spoils whole outputs.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from unittest.mock import patch

import torch
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

# By the layer's name and the batch's tokens: a tensor of experts, their tokens, and the width.
Outputs = Mapping[str, torch.Tensor]

_MAX_TOKENS_PER_EXPERT, _BATCHES = 64, 8
# The router's logits for a token's own expert, for the others that it is to use, and for the rest.
# Under a softmax or a sigmoid, each of the others gets under a fifth of its own expert's share.
_OWN, _OTHER, _UNUSED = 0.5, -2.0, -20.0


def run_layers(config: Any, sizes: Sequence[int]) -> Outputs:
    """Run the first layer of each kind on batches of every size, and the rest on the largest."""
    outputs, kinds = {}, set()
    for name, layer in config.compilation_config.static_forward_context.items():
        if isinstance(layer, MoERunner):
            experts = layer.moe_config.num_logical_experts
            kind = experts, tuple((t.shape, t.dtype) for t in layer.routed_experts.parameters())
            counts = {
                n: min(math.ceil(_BATCHES * n / experts), _MAX_TOKENS_PER_EXPERT) for n in sizes
            }
            for size, count in ({max(sizes): 1} if kind in kinds else counts).items():
                rows = torch.cat(list(_run(config, layer, size, count * experts)))
                by_turn = rows[: count * experts].view(count, experts, -1)
                outputs[f"{name} at {size} tokens"] = by_turn.transpose(0, 1)
            kinds.add(kind)
    return outputs


def error(outputs: Outputs, expected: Outputs) -> float | None:
    """Return the worst expert's error, relative to one token's output. None if there is nothing.

    An expert's error is the spectral norm of its tokens' differences. Rounding points another way
    for each token, and adds little to that norm. A wrong row or scale points the same way for all,
    so it adds up until it shows.
    """
    errors = []
    for name, wanted in expected.items():
        # Of the experts on this rank, since those of an absent rank give zeros.
        size = float(wanted.float().square().sum(-1).mean(-1).max().sqrt())
        if not 0 < size < math.inf:
            return None
        difference = (outputs[name].float() - wanted.float()) / size
        products = difference @ difference.mT
        is_finite = bool(products.isfinite().all())
        errors.append(
            float(torch.linalg.eigvalsh(products).max()) ** 0.5 if is_finite else math.inf
        )
    return max(errors, default=None)


def _run(config: Any, layer: Any, size: int, tokens: int) -> Iterator[torch.Tensor]:
    moe, device = layer.moe_config, next(layer.routed_experts.parameters()).device
    is_latent = layer.routed_input_transform is not None
    width = config.model_config.get_hidden_size() if is_latent else moe.hidden_dim_unpadded
    rows = math.ceil(size / moe.sp_size)  # Under sequence parallelism, a rank has a part of them.
    generator = torch.Generator(device).manual_seed(size)
    ranks = config.parallel_config.data_parallel_size
    batches = torch.full((ranks,), size, dtype=torch.int32) if ranks > 1 else None
    for first in range(0, tokens, rows):
        # Only 1 and -1, which every way of quantising keeps exact.
        inputs = torch.randint(2, (rows, width), generator=generator, device=device) * 2 - 1
        turns = torch.arange(first, first + rows, device=device)
        with (
            patch.object(layer, "gate", None),  # It then takes our logits.
            set_current_vllm_config(config),
            set_forward_context(None, config, size, batches, skip_compiled=True),
        ):
            output = layer(inputs.to(moe.in_dtype), _router_logits(moe, turns), input_ids=turns)
        yield output[: tokens - first].to("cpu", copy=True)


def _router_logits(moe: Any, turns: torch.Tensor) -> torch.Tensor:
    """A token's other experts follow its own, so that they lie in groups that a router keeps."""
    experts = torch.arange(moe.num_logical_experts, device=turns.device)
    places = (experts - turns[:, None]) % len(experts)
    logits = torch.where(places < moe.experts_per_token, _OTHER, _UNUSED)
    return logits.masked_fill(places == 0, _OWN).to(moe.router_logits_dtype)
