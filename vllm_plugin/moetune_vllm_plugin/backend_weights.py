"""Reads a backend's weights in place, from the calls of vLLM's `FusedMoEKernel.apply`."""

from collections.abc import Mapping
from typing import Any

import torch
from vllm import envs
from vllm.v1.worker.workspace import current_workspace_manager

from .kernels import KERNELS, Parameters
from .kernels.tensors import Form, Layout, Tensors
from .layer import BY_CHANNEL, BY_TENSOR, UNQUANTIZED, Layer
from .table import TRITON_EXPERTS

Call = Mapping[str, Any]  # the arguments of `FusedMoEKernel.apply`, by name

# By the exact class of the experts, since tensors look alike and subclasses emulate other types.
LAYOUTS = {
    TRITON_EXPERTS: Layout(),
    "TritonOrCutlassExperts": Layout(),
    "FlashInferCuteDSLSm90Experts": Layout(gate_first=False, run=32),
    "FlashInferExperts": Layout(gate_first=False),
}
_ALIGNMENT = 16  # Triton compiles anew for a tensor that does not start at a multiple of it.
_LEAST_BORROWED = 2**25  # Smaller buffers take nothing to speak of from the KV cache.


class UnsupportedError(Exception):
    """The plugin leaves a layer to the backend. The message says why."""


class BackendWeights:
    """Launches the plugin's kernels on one layer.

    It keeps no tensor, and takes them from each call. So it follows vLLM when that reloads the
    weights, wakes from sleep or moves experts between ranks.
    """

    def __init__(self, kernel: Any, call: Call) -> None:
        """`kernel` is the layer's `FusedMoEKernel`. Raise an `UnsupportedError` if it is unfit."""
        self._experts, self._traits = kernel.fused_experts, _traits(call)
        self.experts_class = type(self._experts).__name__
        if self.experts_class not in LAYOUTS:
            raise UnsupportedError(f"it cannot read the weights of {self.experts_class}")
        if what := _more_than_experts(kernel, call):
            raise UnsupportedError(f"it does not take {what}")
        self.form = _form(self._experts, self._tensors(call), call["activation"].value)
        if why := self.form.layer.why_unreadable():
            raise UnsupportedError(why)

    def takes(self, call: Call) -> bool:
        """Return whether a call is like the first, so that no kernel is compiled for it."""
        batch = call["hidden_states"], call["topk_ids"], call["topk_weights"]
        is_dense = all(each.is_contiguous() and not each.data_ptr() % _ALIGNMENT for each in batch)
        return is_dense and _traits(call) == self._traits

    def launch(self, call: Call, kernel: str, parameters: Parameters) -> torch.Tensor:
        return KERNELS[kernel].code.launch(self.form, self._tensors(call), parameters)

    def _tensors(self, call: Call) -> Tensors:
        names = "hidden_states", "topk_ids", "topk_weights", "expert_map", "w1", "w2"
        scales = self._experts.w1_scale, self._experts.w2_scale
        return Tensors._make((*(call[name] for name in names), *scales, _borrow))


def _borrow(size: int) -> torch.Tensor | None:
    """Lend the workspace that the backend would have used. Growing it would cost KV cache."""
    if size < _LEAST_BORROWED:
        return None
    manager = current_workspace_manager()
    whole = manager._current_workspaces[manager._get_workspace_id()]
    fits = whole is not None and size + 256 <= whole.nbytes  # It rounds sizes up.
    return manager.get_simultaneous(((size,), torch.uint8))[0] if fits else None


def _traits(call: Call) -> tuple[object, ...]:
    batch = call["hidden_states"], call["topk_ids"], call["topk_weights"]
    return (
        [(each.dtype, each.shape[1:]) for each in batch],
        [(each.dtype, each.shape, each.stride()) for each in (call["w1"], call["w2"])],
        None if call["expert_map"] is None else call["expert_map"].shape,
        (call["activation"], call["apply_router_weight_on_input"]),
    )


def _more_than_experts(kernel: Any, call: Call) -> str | None:
    """Return what the call does beyond multiplying, gating and summing on this GPU."""
    experts, weights = kernel.fused_experts, (call["w1"], call["w2"])
    found = {
        "batch-invariant mode": envs.VLLM_BATCH_INVARIANT,
        # Every other class sends tokens to other GPUs, and some also run the shared experts. This
        # one only quantises the inputs, which a kernel gets as they were before.
        "data parallelism or all-to-all": type(kernel.prepare_finalize).__name__
        != "MoEPrepareAndFinalizeNoDPEPModular",
        "LoRA": experts.moe_config.is_lora_enabled or getattr(experts, "_lora_context", None),
        "emulated quantisation": getattr(experts, "quantization_emulation", False),
        "a model that sums its experts itself": experts.post_gemm2_hook
        or getattr(experts, "defer_finalize", False),
        "experts with a bias": experts.w1_bias is not None or experts.w2_bias is not None,
        "router weights on the input": call["apply_router_weight_on_input"],
        # Those lie in the host's memory, where a kernel's timings say nothing.
        "offloaded weights": any(getattr(w, "_vllm_is_uva_offloaded", False) for w in weights),
    }
    return next((what for what, is_so in found.items() if is_so), None)


def _form(experts: Any, given: Tensors, activation: str) -> Form:
    (count, hidden, width), dtype = given.down.shape, given.inputs.dtype
    kind = _kind(given.up, given.up_scales, experts.block_shape, dtype)
    if kind is None or kind != _kind(given.down, given.down_scales, experts.block_shape, dtype):
        raise UnsupportedError("it takes only 16-bit weights, and fp8 by tensor, channel or block")
    if (given.up.shape, given.inputs.shape[1:]) != ((count, 2 * width, hidden), (hidden,)):
        raise UnsupportedError("it takes only gated experts that are as wide as their inputs")
    layout = LAYOUTS[type(experts).__name__]
    if width % (layout.run or 1):
        raise UnsupportedError(f"the experts' width is no multiple of {layout.run}")
    limit = experts.activation_config.clamp_limit if activation == "silu" else None
    routed = count if given.expert_map is None else len(given.expert_map)
    sizes = count, routed, given.ids.shape[1], hidden, width
    layer = Layer(*sizes, activation, str(dtype).removeprefix("torch."), kind, bool(limit))
    is_nvidia = given.up.is_cuda and not torch.version.hip
    major, minor = torch.cuda.get_device_capability(given.up.device) if is_nvidia else (0, 0)
    equal = _equal_scales(given.up_scales, 128 // layer.block[1]) if layer.block else 1
    return Form(layer, layout, float(limit) if limit else None, 10 * major + minor, equal)


def _equal_scales(scales: torch.Tensor, count: int) -> int:
    """Return `count` if the scales repeat so often along each row, and else 1."""
    repeats = count > 1 and all(
        scales[..., ::count].equal(scales[..., at::count]) for at in range(1, count)
    )
    return count if repeats else 1


def _kind(
    weights: torch.Tensor, scales: torch.Tensor | None, block: list[int] | None, dtype: torch.dtype
) -> str | None:
    """Return how the weights are stored, or None if no kernel can read them."""
    if weights.dim() != 3 or weights.stride(2) != 1:
        return None
    if scales is None:
        return UNQUANTIZED if weights.dtype == dtype else None
    is_fp8 = weights.dtype in (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
    if not (is_fp8 and scales.dtype == torch.float32 and scales.is_contiguous()):
        return None
    count, rows, columns = weights.shape
    if block:
        blocks = count, -(-rows // block[0]), -(-columns // block[1])
        return f"fp8 by {block[0]}x{block[1]}" if scales.shape == blocks else None
    if scales.numel() == count:
        return BY_TENSOR
    return BY_CHANNEL if scales.shape in ((count, rows), (count, rows, 1)) else None
