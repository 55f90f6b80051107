"""Tells whether SGLang serves a model's shared experts as routed ones, on NVIDIA GPUs."""

import re
from typing import Any

from moetune._kernel.layer import Weights
from moetune._planning.checkpoint_formats import excluded_modules
from moetune._planning.fields import Fields
from moetune._records.server import LayerFlags

_LIKE_DEEPSEEK = ("DeepseekV3ForCausalLM", "GlmMoeDsaForCausalLM")
# These go by the start of model_type. Expert parallelism turns fusion off for the first group.
_UNDER_TENSOR, _ALWAYS = ("glm4_moe", "glm4v_moe", "glm5_next", "minimax_m3"), ("qwen3_next",)
_ENFORCEABLE = ("deepseek", "kimi_k2")


def shared_experts(
    fields: Fields, weights: Weights, fuse: bool | None, flags: LayerFlags
) -> dict[str, Any]:
    """Return the fields of a `Layer` for its shared experts. `fuse` overrides SGLang's choice."""
    count = fields.get("n_shared_experts", "num_shared_experts")
    if width := fields.get("shared_expert_intermediate_size"):
        count = int(width == fields.get("moe_intermediate_size"))
    if type(count) is not int or not 0 < count <= 8 or fuse is False:
        return {}
    family, architectures = fields.word("model_type") or "", fields.get("architectures")
    is_deepseek = isinstance(architectures, list) and any(
        name in _LIKE_DEEPSEEK for name in architectures[:1]
    )
    is_enforced = flags.enforces_fusion and (is_deepseek or family.startswith(_ENFORCEABLE))
    if fuse or is_enforced or family.startswith(_ALWAYS):
        fusion = "always"
    elif is_deepseek and (fields.get("n_routed_experts"), count) == (256, 1):
        fusion = "never" if weights.dtype == "int4_w4a16" else "tensor"
    else:
        fusion = "tensor" if family.startswith(_UNDER_TENSOR) else "never"
    unquantised = excluded_modules(Fields([fields.section("quantization_config")]))
    differs = any(re.search(r"shared_expert(?!_gate)", pattern) for pattern in unquantised)
    if differs and weights.quant_method == "compressed-tensors" and not fuse:
        fusion = "never"
    return {} if fusion == "never" else {"shared_experts": count, "shared_fusion": fusion}
