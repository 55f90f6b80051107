"""Asks the installed vLLM which MoE backend would serve a shape. Only Triton's reads our files."""

from contextlib import suppress
from typing import Any

from vllm.model_executor.layers.fused_moe.experts.fallback import FallbackExperts
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.oracle import fp8, unquantized
from vllm.model_executor.layers.quantization.utils import quant_utils

from moetune._bench import Backend
from moetune._engines.vllm.experts import layer_config
from moetune._errors import MoetuneError, summary
from moetune._shape import Shape

_FLAG = "--moe-backend triton"


def serving_backend(shape: Shape, moe_backend: str) -> Backend:
    try:
        name, experts = _select(shape, moe_backend)
    except (ValueError, NotImplementedError) as error:
        raise MoetuneError(
            f"vLLM cannot serve {shape} with --moe-backend {moe_backend}: {summary(error)}"
        ) from None
    except Exception as error:  # Choosing imports every backend, and a broken one is not ours.
        return Backend(name=f"unknown ({summary(error)[:120]})", reads_files=None, flag=_FLAG)
    if issubclass(experts, TritonExperts):
        return Backend(name=name, reads_files=True)
    flag = None
    with suppress(ValueError, NotImplementedError):
        flag = _FLAG if issubclass(_select(shape, "triton")[1], TritonExperts) else None
    # These hand some batches to Triton.
    sometimes = issubclass(experts, FallbackExperts)
    return Backend(name=name, reads_files=None if sometimes else False, flag=flag)


def _select(shape: Shape, moe_backend: str) -> tuple[str, Any]:
    layer = layer_config(shape, moe_backend)
    if shape.block_shape is None:
        backend, experts = unquantized.select_unquantized_moe_backend(layer)
        return backend.name, experts
    blocks = quant_utils.GroupShape(*shape.block_shape)
    if moe_backend not in ("auto", "triton") and shape.block_shape != (128, 128):
        blocks = quant_utils.GroupShape(128, 128)  # A pinned backend pads and does not refine.
    backend, experts = fp8.select_fp8_moe_backend(
        config=layer,
        weight_key=quant_utils.create_fp8_quant_key(static=True, group_shape=blocks),
        activation_key=quant_utils.kFp8Dynamic128Sym,
        allow_vllm_cutlass=shape.quant_method == "compressed-tensors",
    )
    return backend.name, experts
