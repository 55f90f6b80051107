"""Builds another of vLLM's MoE backends, with the classes that load a checkpoint into it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, get_args
from unittest.mock import patch

import torch
from vllm.config import kernel
from vllm.distributed import parallel_state
from vllm.forward_context import ForwardContext, override_forward_context
from vllm.model_executor.layers.fused_moe.expert_map_manager import ExpertMapManager
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.utils import flashinfer
from vllm.utils.torch_utils import set_default_torch_dtype

from moetune._base.errors import MoetuneError
from moetune._kernel.setup import BenchmarkSpec
from moetune._kernel.shape import Shape
from moetune._worker.gpu.weights import Matrix, copy_padded, input_dtype, static_scales
from moetune._worker.gpu.workload import Batch
from moetune._worker.vllm.backend import refusal
from moetune._worker.vllm.backends.autotuner import autotuning_failure, forget_autotuning
from moetune._worker.vllm.experts import layer_config

_CHECKPOINT_BLOCK = 128


def other_backends() -> list[str]:
    names = get_args(getattr(kernel, "InTreeMoEBackend", kernel.MoEBackend))
    return [name for name in names if name not in ("auto", "triton")]


def checked_shape(spec: BenchmarkSpec, name: str) -> Shape:
    """Return the shape as a backend gets it, or raise a `MoetuneError` if it does not take it."""
    shape = spec.shape
    if shape.block_shape and min(shape.block_shape) < _CHECKPOINT_BLOCK:
        # Only Triton takes finer blocks. For the others, vLLM pads the width.
        width = -(-shape.intermediate // _CHECKPOINT_BLOCK) * _CHECKPOINT_BLOCK
        shape = replace(shape, intermediate=width, block_shape=(_CHECKPOINT_BLOCK,) * 2)
    if why := refusal(shape, name, with_lora=spec.with_lora):
        raise MoetuneError(why)
    return shape


class BackendLayer:
    def __init__(
        self, spec: BenchmarkSpec, shape: Shape, name: str, up: Matrix, down: Matrix
    ) -> None:
        self._shape, self._name, device = shape, name, str(up.values.device)
        config = replace(layer_config(shape, name, spec.with_lora), max_num_tokens=spec.max_tokens)
        experts = ExpertMapManager(
            *(spec.max_tokens, shape.top_k, shape.routed_experts, 0, None),
            *(config.moe_parallel_config, "linear", False),
        )
        with _as_a_rank(shape, device), _in_a_step():
            self._layer = RoutedExperts(
                *("model.layers.0.mlp.experts", input_dtype(shape), config, _checkpoint(shape)),
                expert_map_manager=experts,
                ckpt_up_proj_name="up_proj" if shape.gated else None,
                swiglu_limit=config.swiglu_limit,
            ).to(device)
            self._fill(up, down)
            self._layer.quant_method.process_weights_after_loading(self._layer)
        self.routes_by_itself: bool = self._layer.quant_method.is_monolithic

    def __call__(self, batch: Batch) -> torch.Tensor:
        with _in_a_step():
            if not self.routes_by_itself:
                arguments = batch.inputs, batch.expert_weights, batch.expert_ids
                return self._layer.forward_modular(*arguments)
            batch = batch.with_logits(self._shape) if batch.logits is None else batch
            return self._layer.forward_monolithic(batch.inputs, batch.logits)

    def warm_up(self, batch: Batch) -> None:
        """Run one batch, and let FlashInfer tune itself on it, as a server does."""
        forget_autotuning()
        with flashinfer.autotune() if self._name.startswith("flashinfer") else nullcontext():
            self(batch)
        if failure := autotuning_failure():
            raise MoetuneError(failure)

    def _fill(self, up: Matrix, down: Matrix) -> None:
        scales = (*static_scales(self._shape, up), None, None)
        for prefix, matrix, scale in (("w13", up, scales[0]), ("w2", down, scales[1])):
            for suffix, values in _stored(matrix, scale).items():
                parameter = getattr(self._layer, f"{prefix}_{suffix}", None)
                if parameter is not None and values is not None:
                    _copy(parameter.data, values, halves=2 if prefix == "w13" else 1)


def _in_a_step() -> Any:
    """Set what a server tells its layers of each step. Humming asks it for the other ranks."""
    context = ForwardContext(no_compile_layers={}, attn_metadata={}, slot_mapping={})
    return override_forward_context(context)


@contextmanager
def _as_a_rank(shape: Shape, device: str) -> Iterator[None]:
    """Pretend to be the first of the shape's ranks, which is all that loading asks of the GPUs."""
    group = SimpleNamespace(world_size=shape.ranks, rank_in_group=0, rank=0)
    with (
        patch.object(parallel_state, "_TP", group),
        set_default_torch_dtype(input_dtype(shape)),
        torch.device(device),
    ):
        yield


def _checkpoint(shape: Shape) -> Any:
    """Return vLLM's quantisation config for a shape.

    compressed-tensors also stands in for GPTQ, AWQ and others, which end in the same kernels.
    """
    if shape.weight_bits == 16:
        return None
    block = list(shape.block_shape) if shape.block_shape else None
    if shape.dtype == "fp8_w8a8" and not (shape.per_channel or shape.quant_method):
        inputs = "static" if shape.static_inputs else "dynamic"
        settings = {"quant_method": "fp8", "activation_scheme": inputs, "weight_block_size": block}
        return get_quantization_config("fp8").from_config(settings)
    kind = {"num_bits": shape.weight_bits, "type": "float" if "fp8" in shape.dtype else "int"}
    weights: dict[str, Any] = {"strategy": "tensor", "symmetric": not shape.zero_points}
    activations: dict[str, Any] = {"strategy": "tensor", "dynamic": not shape.static_inputs}
    if shape.group_size:
        weights |= {"strategy": "group", "group_size": shape.group_size}
    elif block:
        weights |= {"strategy": "block", "block_structure": block}
        activations |= {"strategy": "group", "group_size": block[1]}
    elif shape.per_channel or shape.input_bits == 16:
        weights["strategy"], activations["strategy"] = "channel", "token"
    group = {"targets": ["Linear"], "weights": kind | weights}
    group |= {"input_activations": kind | activations} if shape.input_bits == 8 else {}
    form = "pack" if shape.input_bits == 16 else kind["type"]
    whole = {"format": f"{form}-quantized", "config_groups": {"group_0": group}, "ignore": []}
    return get_quantization_config("compressed-tensors").from_config(whole)


def _stored(matrix: Matrix, input_scale: torch.Tensor | None) -> dict[str, torch.Tensor | None]:
    """Return the tensors by each name that a parameter may have. Integers are packed in 32 bits."""
    values, zeros = matrix.values, matrix.zeros
    unsigned = values.view(torch.uint8) ^ 128 if values.dtype == torch.int8 else values
    if zeros is not None:
        zeros = zeros.transpose(1, 2).contiguous().view(torch.int32).transpose(1, 2)
    return {
        "weight": values,
        "weight_packed": unsigned.view(torch.int32),
        "weight_scale": matrix.scales,
        "weight_scale_inv": matrix.scales,
        "weight_zero_point": zeros,
        "input_scale": input_scale,
        "bias": matrix.bias,
    }


def _copy(target: torch.Tensor, values: torch.Tensor, halves: int) -> None:
    if values[0].numel() == 1:  # one scale for each expert, or for all
        target.copy_(values.reshape(-1, *[1] * (target.dim() - 1)))
    elif target.shape == values.shape:
        target.copy_(values)
    else:
        copy_padded(target, values, halves)
