"""Runs the decode kernel in place of vLLM's Triton experts, where a file chooses it."""

import functools
import inspect
import logging
from collections.abc import Mapping
from typing import Any

import torch
from vllm import envs
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import (
    MoEPrepareAndFinalizeNoDPEPModular,
)
from vllm.platforms import current_platform

from .decode_files import Choices, Layer
from .decode_kernels import Experts, Projection

_ACTIVATIONS = ("silu", "gelu", "gelu_tanh")
_INPUTS = {torch.bfloat16: "bfloat16", torch.float16: "float16"}


def install(choices: Choices) -> None:
    apply = FusedMoEKernel.apply
    if envs.VLLM_BATCH_INVARIANT or hasattr(apply, "moetune_choices"):
        return
    names = list(inspect.signature(apply).parameters)[1:]

    @functools.cache
    def table_of(layer: Layer) -> Mapping[int, Any]:
        # Not asked before the first call, since that may start CUDA in a process that forks.
        if table := choices.get((current_platform.get_device_name(0), layer), {}):
            logging.getLogger("vllm.moetune").info(
                "moetune's decode kernel is active for E=%d,N=%d at %s tokens.",
                *(layer.experts, layer.intermediate, ", ".join(map(str, sorted(table)))),
            )
        return table

    @functools.wraps(apply)
    def apply_or_decode(self: Any, *args: Any, **kwargs: Any) -> Any:
        # vLLM compiles the layer as one opaque operator. If it were traced, one graph would serve
        # all token counts.
        if not torch.compiler.is_compiling():
            call = dict(zip(names, args, strict=False)) | kwargs
            if found := recognise(self, call):
                (layer, experts), inputs = found, call["hidden_states"]
                if tiles := table_of(layer).get(len(inputs)):
                    return experts(inputs, call["topk_ids"], call["topk_weights"], tiles)
        return apply(self, *args, **kwargs)

    apply_or_decode.moetune_choices = choices  # type: ignore[attr-defined]
    FusedMoEKernel.apply = apply_or_decode


def recognise(kernel: Any, call: Mapping[str, Any]) -> tuple[Layer, Experts] | None:
    """Describe a call of `FusedMoEKernel.apply`, if the decode kernel computes the same thing.

    Nothing is cached, since vLLM changes a layer after building it, as when it reloads weights.
    """
    inputs, ids, stock = call["hidden_states"], call["topk_ids"], kernel.fused_experts
    if not (
        _is_plain(kernel)
        and not call["apply_router_weight_on_input"]
        and call["activation"].value in _ACTIVATIONS
        and inputs.dtype in _INPUTS
        and all(each.is_contiguous() for each in (inputs, ids, call["topk_weights"]))
    ):
        return None
    kind, up = _projection(call["w1"], stock.w1_scale, stock.block_shape, inputs.dtype)
    down_kind, down = _projection(call["w2"], stock.w2_scale, stock.block_shape, inputs.dtype)
    count, hidden, width = down.weights.shape
    sizes = inputs.shape, up.weights.shape
    if not kind or kind != down_kind or sizes != ((len(ids), hidden), (count, 2 * width, hidden)):
        return None
    experts = Experts(up, down, call["activation"].value, call["expert_map"], _has_pdl())
    sizes_of_layer = count, experts.routed_experts, ids.shape[1], hidden, width
    return Layer(*sizes_of_layer, experts.activation, _INPUTS[inputs.dtype], kind), experts


def _is_plain(kernel: Any) -> bool:
    """Return whether the layer only multiplies, gates and sums, all on this GPU."""
    stock = kernel.fused_experts
    return (
        type(stock) is TritonExperts  # Its subclasses emulate other types.
        and type(kernel.prepare_finalize) is MoEPrepareAndFinalizeNoDPEPModular
        and not (stock.moe_config.is_lora_enabled or stock._lora_context)
        and not (stock.quantization_emulation or stock.post_gemm2_hook)
        and not getattr(stock, "defer_finalize", False)  # since vLLM 0.36
        and stock.w1_bias is None
        and stock.w2_bias is None
        and stock.activation_config == type(stock.activation_config)()  # It has no clamp.
    )


def _projection(
    weights: torch.Tensor, scales: torch.Tensor | None, block: list[int] | None, dtype: torch.dtype
) -> tuple[str | None, Projection]:
    """Return how the weights are stored, or None if the kernel cannot read them."""
    count, rows, columns = weights.shape
    kind, size = None, (rows, columns)
    if scales is None:
        kind = "unquantized" if weights.dtype == dtype else None
    elif weights.dtype == current_platform.fp8_dtype() and scales.dtype == torch.float32:
        if block:
            size, blocks = (block[0], block[1]), (-(-rows // block[0]), -(-columns // block[1]))
            fits = scales.shape == (count, *blocks) and block[0] % 16 == 0
            kind = "fp8 by {}x{}".format(*size) if fits else None
        elif scales.numel() == count:
            kind = "fp8 by tensor"
        elif scales.shape in ((count, rows), (count, rows, 1)):
            kind, size = "fp8 by channel", (1, columns)
    is_dense = weights.stride(2) == 1 and (scales is None or scales.is_contiguous())
    # Those lie in the host's memory, from which it would read an expert anew for each token.
    is_offloaded = getattr(weights, "_vllm_is_uva_offloaded", False)
    return kind if is_dense and not is_offloaded else None, Projection(weights, scales, size)


@functools.cache
def _has_pdl() -> bool:
    return bool(current_platform.is_cuda() and current_platform.has_device_capability(90))
