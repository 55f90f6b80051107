"""Reads how a checkpoint stores its experts' weights."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from moetune._errors import MoetuneError
from moetune._models.fields import Fields
from moetune._shape import Dtype, QuantMethod


class WeightFormat(NamedTuple):
    dtype: Dtype
    block_shape: Any = None  # as the config gives it; `Layer` checks it
    quant_method: QuantMethod | None = None


def weight_format(fields: Fields, quant_config: Mapping[str, Any] | None) -> WeightFormat:
    if fields.word("expert_dtype") == "fp4" or _defaults_to_fp4(fields):
        raise _unsupported("mxfp4")
    declared = fields.get("quantization_config", "compression_config") or quant_config
    if not declared:
        # vLLM serves a float32 checkpoint in bfloat16.
        half = fields.word("dtype", "torch_dtype") in ("float16", "torch.float16", "half")
        return WeightFormat("float16" if half else "bfloat16")
    if not isinstance(declared, dict):
        raise MoetuneError("its quantization_config is no JSON object")
    scheme = Fields([declared, _section(declared, "quantization")])
    method = scheme.word("quant_algo", "quant_method")
    if method == "fp8" and scheme.get("weight_block_size"):
        return WeightFormat("fp8_w8a8", scheme.get("weight_block_size"), "fp8")
    if method == "compressed-tensors":
        return _compressed_tensors(_section(declared, "config_groups"))
    raise _unsupported("per-tensor fp8" if method == "fp8" else method or "quantised somehow")


def _defaults_to_fp4(fields: Fields) -> bool:
    """DeepSeek V4 declares block fp8, but that is for its other layers."""
    return fields.word("model_type") == "deepseek_v4" and not fields.get("expert_dtype")


def _compressed_tensors(groups: Mapping[str, Any]) -> WeightFormat:
    named = [_section(groups, name) for name in groups]
    for_experts = [group for group in named if "expert" in str(group.get("targets")).lower()]
    group = next(iter(for_experts or named), {})
    weights = Fields([_section(group, "weights")])
    bits, kind, strategy = weights.get("num_bits"), weights.word("type"), weights.word("strategy")
    if (bits, kind, strategy) == (8, "float", "block") and group.get("input_activations"):
        return WeightFormat("fp8_w8a8", weights.get("block_structure"), "compressed-tensors")
    raise _unsupported(f"{'fp' if kind == 'float' else kind}{bits} with per-{strategy} scales")


def _section(parent: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    section = parent.get(name)
    return section if isinstance(section, dict) else {}


def _unsupported(weights: str) -> MoetuneError:
    return MoetuneError(
        f"its experts are {weights[:60]}, and moetune tunes bf16, fp16 and block-fp8 weights"
    )
