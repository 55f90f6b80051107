"""Reads the shape and the backend from the MoE layers that vLLM has built."""

import copy
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, get_args
from unittest.mock import patch

import torch
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from moetune._formats.vllm import TRITON_FLAG
from moetune._kernel.setup import Backend, ServedLayer
from moetune._kernel.shape import Activation, Shape
from moetune._worker.vllm.backend import described, is_triton

_LIKE = {"swigluoai_uninterleave": "swigluoai", "swiglustep": "silu"}
_METHODS = {"CompressedTensors": "compressed-tensors", "GPTQ": "gptq", "AWQ": "awq"}


class BuiltLayer(NamedTuple):
    layer: Any
    moe_config: Any  # as the constructor got it
    before: Sequence[Any]  # the constructor's other arguments
    after: Sequence[Any]
    keywords: Mapping[str, Any]


def served_layers(built: Sequence[BuiltLayer]) -> list[ServedLayer]:
    kinds = [_kind(each.layer) for each in built]
    counts, examples = Counter(kinds), dict(zip(kinds, built, strict=True))
    found: Counter[tuple[Shape | None, Backend]] = Counter()
    for kind, example in examples.items():
        shapes: list[Shape | None] = list(_shapes(example))
        for shape in shapes or [None]:
            found[shape, _backend(example.layer.quant_method, shape)] += counts[kind]
    return [ServedLayer(*key, count) for key, count in found.items()]


def _kind(layer: Any) -> object:
    """Return a value that is equal for layers that need not be looked at twice."""
    config, method = layer.moe_config, layer.quant_method
    tensors = tuple((name, each.shape, each.dtype) for name, each in layer.named_parameters())
    traits = config.experts_per_token, config.activation, bool(layer.swiglu_limit)
    return type(method), getattr(method, "experts_cls", None), traits, tensors


def _backend(method: Any, shape: Shape | None) -> Backend:
    names = (value.name for key, value in vars(method).items() if _is_backend(key, value))
    name, experts = next(names, type(method).__name__), getattr(method, "experts_cls", None)
    return described(name, experts, shape, TRITON_FLAG if shape else None)


def _is_backend(key: str, value: Any) -> bool:
    return key.endswith("backend") and hasattr(value, "name")


def _shapes(built: BuiltLayer) -> Iterator[Shape]:
    """Yield the layer's shapes under the Triton backend: two, if ranks differ in their experts."""
    layer, schemes = _under_triton(built)
    if layer is None or (weights := _weights(layer, *schemes)) is None:
        return
    config, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    name = config.activation.value.removesuffix("_no_mul")
    activation: Any = _LIKE.get(name, name)
    if activation not in get_args(Activation):
        raise NotImplementedError(f"moetune cannot time the activation {name}")
    gated = config.is_act_and_mul
    shape = Shape(
        experts=config.num_local_experts,
        top_k=config.experts_per_token,
        hidden=config.hidden_dim,
        intermediate=config.intermediate_size_per_partition,
        gated=gated,
        activation=activation,
        clamped=bool(layer.swiglu_limit) and gated and activation == "silu",
        bias=config.has_bias,
        ranks=parallel.tp_size * parallel.ep_size,
        remote_experts=max(config.num_experts - config.num_local_experts, 0),
        **weights,
    )
    yield shape
    if config.num_experts % parallel.ep_size:
        yield replace(shape, experts=shape.experts - 1, remote_experts=shape.remote_experts + 1)


def _under_triton(built: BuiltLayer) -> tuple[Any, tuple[Any, Any]]:
    """Build the layer again with the Triton backend pinned. Return it, or None if that fails.

    Also return the schemes of its weights and inputs. Every quantisation method states them in
    the same terms only when it asks whether a backend supports them.
    """
    config, schemes = copy.copy(built.moe_config), [(None, None)]
    config.moe_backend = "triton"
    is_supported = TritonExperts.is_supported_config

    def record(experts: Any, layer: Any, weights: Any, inputs: Any, *args: Any) -> Any:
        schemes.append((weights, inputs))
        return is_supported(experts, layer, weights, inputs, *args)

    try:
        with patch.object(TritonExperts, "is_supported_config", staticmethod(record)):
            layer = RoutedExperts(*built.before, config, *built.after, **built.keywords)
    except (ValueError, NotImplementedError, AssertionError):
        return None, schemes[-1]
    experts = getattr(layer.quant_method, "experts_cls", None)
    return layer if is_triton(experts) else None, schemes[-1]


def _weights(layer: Any, weights: Any, inputs: Any) -> dict[str, Any] | None:
    """Return the fields of a `Shape` that describe its weights, or None if moetune has none."""
    is_half = layer.moe_config.in_dtype == torch.float16
    if weights is None:
        return {"dtype": "float16" if is_half else "bfloat16"}
    method, group = layer.quant_method, weights.scale.group_shape
    maker = next((name for part, name in _METHODS.items() if part in type(method).__name__), None)
    fields = {"float16_inputs": is_half, "quant_method": maker}
    if not isinstance(weights.dtype, torch.dtype):
        grouped = _grouped(layer, weights)
        return grouped and fields | grouped
    if weights.dtype == torch.int8:
        # The method that quantises while loading states int8 inputs, but leaves them as they are.
        both = inputs and "Online" not in type(method).__name__
        eight = {"dtype": "int8_w8a8", "per_channel": True} if both else {"dtype": "int8_w8a16"}
        return fields | eight if group.col < 0 or group.row < 0 else None
    if "float8" not in str(weights.dtype) or inputs is None or group.row == 1 < group.col:
        return None
    blocks = (group.row, group.col) if min(group) > 1 else None
    per_channel = not blocks and not group.is_per_tensor()
    static = inputs.scale.static and not per_channel
    scales = {"block_shape": blocks, "per_channel": per_channel, "static_inputs": static}
    return fields | {"dtype": "fp8_w8a8"} | scales


def _grouped(layer: Any, weights: Any) -> dict[str, Any] | None:
    method, bits = layer.quant_method, weights.dtype.size_bits
    owners: list[Any] = [layer, method, getattr(method, "quant_config", None)]
    size = next((each.group_size for each in owners if hasattr(each, "group_size")), -1)
    if bits not in (4, 8) or weights.dtype.is_floating_point() or (size < 0 and bits == 4):
        return None
    symmetric = (getattr(each, name, True) for each in owners for name in ("is_sym", "symmetric"))
    has_zeros = any(getattr(each, "has_zp", False) for each in owners)
    return {
        "dtype": "int4_w4a16" if bits == 4 else "int8_w8a16",
        "group_size": size if size > 0 else None,
        "zero_points": has_zeros or not (weights.symmetric and all(symmetric)),
    }
