"""Asks the installed vLLM which MoE backend would serve a shape. Only Triton's reads our files."""

from bisect import bisect_left
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from importlib import import_module
from inspect import signature
from typing import Any, cast
from unittest.mock import patch

import torch
from vllm.model_executor.layers.fused_moe.experts.fallback import FallbackExperts
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.quantization.utils import quant_utils as keys
from vllm.platforms import current_platform

from moetune._base.errors import MoetuneError, summary
from moetune._formats.vllm import TRITON_FLAG
from moetune._kernel.setup import Backend
from moetune._kernel.shape import Shape
from moetune._worker.vllm.experts import layer_config

_MANY_TOKENS = 2**16


def serving_backend(shape: Shape, moe_backend: str, *, with_lora: bool = False) -> Backend:
    try:
        name, experts = _select(shape, moe_backend, with_lora)
    except (ValueError, NotImplementedError) as error:
        raise MoetuneError(
            f"vLLM cannot serve {shape} with --moe-backend {moe_backend}: {summary(error)}"
        ) from None
    except Exception as error:  # Choosing imports every backend, and a broken one is not ours.
        return Backend(name=f"unknown ({summary(error)[:120]})", reads_files=None, flag=TRITON_FLAG)
    if name == "BATCHED_TRITON":
        raise MoetuneError(
            "vLLM would serve with its batched Triton kernel, which reads the same file but is "
            "not the kernel that moetune times."
        )
    flag = None
    with suppress(ValueError, NotImplementedError):
        if not is_triton(experts) and is_triton(_select(shape, "triton", with_lora)[1]):
            flag = TRITON_FLAG
    return described(name, experts, shape, flag)


def is_triton(experts: Any) -> bool:
    return isinstance(experts, type) and issubclass(experts, TritonExperts)


def described(name: str, experts: Any, shape: Shape | None, flag: str | None) -> Backend:
    """Describe the backend of this class. Some hand batches to Triton, on some GPUs.

    `shape` is None if Triton cannot serve the layer.
    """
    if shape and is_triton(experts):
        return Backend(name=name, reads_files=True)
    if not (shape and isinstance(experts, type) and issubclass(experts, FallbackExperts)):
        return Backend(name=name, reads_files=False, flag=flag)
    parts = cast(Any, experts).get_clses()
    with ExitStack() as stack:  # Its two parts would want weights, and its choice needs none.
        for part in (FallbackExperts, *parts):
            stack.enter_context(patch.object(part, "__init__", lambda *args, **options: None))
        chooser = experts(None, None)
    chooser.experts, chooser.fallback_experts = (part.__new__(part) for part in parts)
    fp8 = current_platform.fp8_dtype()
    weights = [torch.empty(size, dtype=fp8, device="meta") for size in shape.weight_sizes]

    def is_its_own(tokens: int) -> bool:
        inputs = torch.empty(tokens, shape.hidden, device="meta")
        return not isinstance(chooser._select_experts_impl(inputs, *weights), TritonExperts)

    up_to = bisect_left(range(1, _MANY_TOKENS + 1), True, key=is_its_own)
    return Backend(name=name, reads_files=None if up_to else False, flag=flag, reads_up_to=up_to)


def flag_of(shape: Shape, backend: str, names: Iterable[str], *, with_lora: bool) -> str:
    """Return the one of these values of --moe-backend that selects a backend."""
    for name in names:
        with suppress(ValueError, NotImplementedError):
            is_taken = refusal(shape, name, with_lora=with_lora) is None
            if is_taken and _select(shape, name, with_lora)[0] == backend:
                return name
    raise MoetuneError("no value of --moe-backend selects it for one layer by itself")


def refusal(shape: Shape, moe_backend: str, *, with_lora: bool) -> str | None:
    """Return why a server with this flag would not use that backend, or None if it would."""
    try:
        if shape.weight_bits == 16:  # The oracle would silently fall back to auto.
            _oracle("unquantized").map_unquantized_backend(moe_backend)
        name, experts = _select(shape, moe_backend, with_lora)
    except (ValueError, NotImplementedError) as error:
        why = " ".join(str(error).split()).rpartition(" configuration since ")[2]
        if why.startswith("kernel does not support current device"):  # It says so of both.
            return "not installed, or not for this GPU"
        unfit = "Expected one of" in why or "does not support quantization scheme" in why
        return "not for these weights" if unfit else why
    if name.startswith("BATCHED"):
        return "needs all-to-all communication between GPUs"
    if is_triton(experts):
        return "runs Triton's kernel itself"
    return "does not take LoRA" if with_lora and not experts.supports_lora() else None


def _select(shape: Shape, moe_backend: str, with_lora: bool) -> tuple[str, Any]:
    layer = layer_config(shape, moe_backend, with_lora)
    if shape.weight_bits == 16:
        backend, experts = _oracle("unquantized").select_unquantized_moe_backend(layer)
    elif shape.dtype == "fp8_w8a8":
        cutlass = shape.quant_method == "compressed-tensors"
        scheme = _fp8_keys(shape, moe_backend)
        backend, experts = _oracle("fp8").select_fp8_moe_backend(layer, *scheme, cutlass)
    elif shape.group_size:
        backend, experts = _select_grouped(shape, layer)
    else:
        backend, experts = _oracle("int8").select_int8_moe_backend(layer)
    return backend.name, experts


def _oracle(name: str) -> Any:
    return import_module(f"vllm.model_executor.layers.fused_moe.oracle.{name}")


def _fp8_keys(shape: Shape, moe_backend: str) -> tuple[Any, Any]:
    if shape.block_shape:
        # Any other backend that is pinned pads the width, and keeps the checkpoint's blocks.
        block = shape.block_shape if moe_backend in ("auto", "triton") else (128, 128)
        weights = keys.create_fp8_quant_key(static=True, group_shape=keys.GroupShape(*block))
        return weights, keys.kFp8Dynamic128Sym
    if shape.per_channel:
        return keys.kFp8StaticChannelSym, keys.kFp8DynamicTokenSym
    inputs = keys.kFp8StaticTensorSym if shape.static_inputs else keys.kFp8DynamicTensorSym
    return keys.kFp8StaticTensorSym, inputs


def _select_grouped(shape: Shape, layer: Any) -> Any:
    oracle = _oracle("int_wna16")
    select = oracle.select_wna16_moe_backend
    key = keys.kInt4Static if shape.weight_bits == 4 else keys.kInt8Static
    if "quant_config" not in signature(select).parameters:
        return select(layer, key)
    checkpoint = oracle.WNA16WeightFormat(shape.weight_bits, shape.group_size)
    if shape.quant_method == "awq":  # Triton does not take this layout.
        awq = import_module("vllm.model_executor.layers.quantization.auto_awq").AutoAWQConfig
        settings = {"bits": 4, "group_size": shape.group_size, "zero_point": shape.zero_points}
        checkpoint = awq.from_config(settings)
    return select(layer, key, checkpoint, shape.zero_points, shape.bias, allow_tile_padding=True)
