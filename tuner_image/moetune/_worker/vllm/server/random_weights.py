"""Gives a model random weights of a realistic size, with which tokens spread over its experts.

vLLM's own dummy weights are so small that an expert's output would round to zero. These stand for
values that depend only on a parameter's name and unpadded size, and so are the same under every
backend.
"""

import math
import zlib
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from moetune._worker.gpu.weights import copy_padded

_SPREAD = 32  # the standard deviation of 8-bit values
_PACKED_SPREAD = 4.6  # that of random 4-bit values
_MIDDLE = 0x88  # two 4-bit zero points
# Of all other matrices. With more, small differences would soon change the routing.
_DAMPING = 0.5


def install() -> None:
    """Make vLLM's dummy loader give these weights."""
    load = DummyModelLoader.load_weights

    def load_weights(loader: Any, model: Any, config: Any) -> None:
        depth = getattr(config.hf_text_config, "num_hidden_layers", 1)
        layers = dict(model.named_modules())
        # A layer that is quantised while it loads has its weights only for that moment.
        late = {path for path, layer in layers.items() if _is_on_meta(layer)}
        for path in late:
            _fill_before_processing(layers[path], partial(_fill, path=path, depth=depth))
        load(loader, model, config)
        for path, layer in layers.items():
            if path not in late:
                _fill(layer, path, depth)

    DummyModelLoader.load_weights = wraps(load)(load_weights)


def _is_on_meta(layer: Any) -> bool:
    return any(each.is_meta for each in layer.parameters(recurse=False))


def _fill_before_processing(layer: Any, fill: Callable[[Any], None]) -> None:
    method = layer.quant_method

    def once(layer: Any) -> None:
        del method.process_weights_after_loading
        fill(layer)
        method.process_weights_after_loading(layer)

    method.process_weights_after_loading = once


def _fill(layer: Any, path: str, depth: int) -> None:
    tensors = {name: each.data for name, each in layer.named_parameters(recurse=False)}
    if isinstance(layer, RoutedExperts):
        config = layer.moe_config
        hidden, width = config.hidden_dim_unpadded, config.intermediate_size_per_partition_unpadded
        halves = 1 + config.is_act_and_mul
        # A rank with few of the experts would add too little to tell.
        share = config.num_local_experts / config.num_experts
        for prefix, size, deviation, parts in (
            ("w13_", (halves * width, hidden), hidden**-0.5, halves),
            ("w2_", (hidden, width), (width * share) ** -0.5, 1),
        ):
            own = {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}
            _fill_matrix(own, path + prefix, deviation, size, parts)
            _vary_scales(own, path + prefix, parts)
    elif isinstance(layer, VocabParallelEmbedding) and not isinstance(layer, ParallelLMHead):
        # As large as all that the layers add, so that the routing follows the token.
        _fill_matrix(tensors, path, math.sqrt(depth) / 2)
    elif "weight" in tensors and tensors["weight"].dim() == 1:  # a norm
        tensors["weight"].fill_(1)
    elif inputs := getattr(layer, "input_size_per_partition", None) or (
        "weight" in tensors and tensors["weight"].shape[-1]
    ):
        _fill_matrix(tensors, path, _DAMPING * inputs**-0.5)


def _fill_matrix(
    tensors: dict[str, torch.Tensor],
    path: str,
    deviation: float,
    unpadded: tuple[int, int] | None = None,
    halves: int = 1,
) -> None:
    """Fill a matrix and its scales, so that the values they stand for have this deviation."""
    names = [name for name in ("weight", "weight_packed", "qweight") if name in tensors]
    if not names:
        return
    values = tensors[names[0]]
    generator = torch.Generator(values.device).manual_seed(zlib.crc32(path.encode()))
    if values.dtype in (torch.int32, torch.uint8):
        values.view(torch.uint8).random_(256, generator=generator)
        spread = _PACKED_SPREAD
    else:
        spread = _SPREAD if values.itemsize == 1 else deviation
        fits = unpadded and all(map(int.__le__, unpadded, values.shape[1:]))
        size = (len(values), *unpadded) if unpadded and fits else values.shape
        new = torch.empty(size, dtype=torch.bfloat16, device=values.device)
        new = new.normal_(0, spread, generator=generator).clamp_(-127, 127).to(values.dtype)
        copy_padded(values, new, halves) if new.shape != values.shape else values.copy_(new)
    for name, tensor in tensors.items():
        if "scale" in name and tensor.is_floating_point():
            tensor.fill_(1 / _SPREAD if "input" in name else deviation / spread)
        elif "zero" in name and not tensor.is_floating_point():
            tensor.view(torch.uint8).fill_(_MIDDLE)


def _vary_scales(tensors: dict[str, torch.Tensor], path: str, halves: int) -> None:
    """Make the experts' scales differ, so that a kernel that takes the wrong one is found out.

    Each grows by a power of two, and its 8-bit values shrink by as much. They thus stand for the
    same weights in blocks of any size.
    """
    names = ("weight_scale", "weight_scale_inv", "scales")
    scales = next((tensors[name] for name in names if name in tensors), None)
    if scales is None or not scales.is_floating_point():
        return
    generator = torch.Generator(scales.device).manual_seed(zlib.crc32(path.encode()))
    factors = 2.0 ** torch.randint(3, scales.shape, generator=generator, device=scales.device)
    values = tensors.get("weight")
    if values is None or values.dtype in (torch.int32, torch.uint8):  # Packed ones are random bits.
        scales.copy_(scales.float() * factors / 2)
        return
    if values.itemsize > 1:  # They are yet to be quantised, which gives them scales of their own.
        return
    if path.endswith("w13_") and scales.dim() == 3:  # Finer blocks repeat a checkpoint's scales.
        cuts = max(128 * scales.shape[2] // values.shape[2], 1)
        factors = factors[..., torch.arange(scales.shape[2]) // cuts * cuts]
    scales.copy_(scales.float() * factors)
    factors = factors.view(*factors.shape, *[1] * (3 - factors.dim())).bfloat16()
    parts = halves if factors.shape[1] % halves == 0 else 1
    for part, divisors in zip(values.chunk(parts, 1), factors.chunk(parts, 1), strict=True):
        for axis in (1, 2):
            size, blocks = part.shape[axis], divisors.shape[axis]
            if blocks > 1:  # The last block may be cut short.
                block = 1 << (math.ceil(size / blocks) - 1).bit_length()
                divisors = divisors.repeat_interleave(block, axis).narrow(axis, 0, size)
        part.copy_(part.bfloat16() / divisors)
