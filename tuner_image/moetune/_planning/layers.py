"""Reads the MoE layers from a config by the names of its fields, not by its architecture."""

import re
from collections.abc import Mapping
from itertools import cycle, product
from typing import Any, get_args

from pydantic import ValidationError

from moetune._base.errors import DenseModelError, MoetuneError, UnsureError
from moetune._base.schema import explain
from moetune._kernel.layer import Layer, Weights
from moetune._kernel.serving import Overrides
from moetune._kernel.shape import Activation
from moetune._planning.checkpoint_formats import excluded_modules
from moetune._planning.fields import MAX_LAYERS, Fields
from moetune._planning.source import Description
from moetune._planning.weights import served_weights
from moetune._records.server import LayerFlags

_EXPERTS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts", "n_experts")
_TOP_K = (
    *("num_experts_per_tok", "num_experts_per_token", "moe_top_k", "experts_per_token"),
    *("top_k_experts", "moe_topk", "moe_k", "moe_router_topk", "n_experts_per_tok"),
)
_HIDDEN = ("hidden_size", "d_model", "dim", "n_embd")
# A latent MoE projects tokens down first, so its experts are narrower than the model.
_LATENT = ("moe_latent_size", "routed_expert_hidden_size", "moe_hidden_size")
_EXPERT_WIDTH = (
    *("moe_intermediate_size", "expert_intermediate_size", "expert_hidden_dim"),
    *("expert_ffn_hidden_size", "expert_inner_dim", "override_routed_hidden_dim"),
    "moe_expert_inner_dim",
)
_COMMON_WIDTH = ("ffn_hidden_size", "intermediate_size", "hidden_dim", "n_inner")
# In these families the common width is the dense layers', and so no stand-in for the experts'.
_TWO_WIDTHS = ("qwen", "deepseek", "glm", "kimi", "ernie", "bailing", "step", "gemma", "longcat")
_ACTIVATION = ("mlp_hidden_act", "hidden_activation", "hidden_act", "activation_function")
_ACTIVATIONS: dict[str, Activation] = {name: name for name in get_args(Activation)} | {
    **dict.fromkeys(["swish", "swiglu"], "silu"),
    **dict.fromkeys(["gelu_pytorch_tanh", "gelu_new"], "gelu_tanh"),
}
_LIMITS = ("swiglu_limit", "swiglu_limits", "expert_swiglu_limit_list")
# What vLLM's code for a model does, and its config does not say. By the start of model_type.
_IN_CODE: dict[str, dict[str, Any]] = {
    "gpt_oss": {"activation": "swigluoai", "bias": True},
    "minimax_m3": {"activation": "swigluoai"},
    "nemotron": {"gated": False},
    "ergo": {"activation": "relu2", "gated": False},
    "nomic_bert": {"gated": False},
    "moondream": {"activation": "gelu"},
    "kimi_linear": {"min_rank_width": 256},
    "inkling": {"pads_experts": True},
}
# For each of these, a test holds the estimate against vLLM's own answer.
TESTED_FAMILIES = (
    *("qwen3_moe", "qwen3_next", "mixtral", "phimoe", "llama4"),
    *("deepseek_v2", "deepseek_v3", "glm4_moe", "minimax_m2", "nemotron_h"),
)
_JOINED_LORA = ("gpt_oss", "gemma4", "qwen3_vl_moe", "qwen3_5", "qwen3_omni", "interns1_pro")
# The models whose shared experts SGLang serves as routed ones, on NVIDIA GPUs.
_LIKE_DEEPSEEK = ("DeepseekV3ForCausalLM", "GlmMoeDsaForCausalLM")
# These go by the start of model_type. Expert parallelism turns fusion off for the first group.
_UNDER_TENSOR, _ALWAYS = ("glm4_moe", "glm4v_moe", "glm5_next", "minimax_m3"), ("qwen3_next",)
_ENFORCEABLE = ("deepseek", "kimi_k2")


def read_model(
    description: Description, overrides: Overrides, name: str, flags: LayerFlags | None = None
) -> tuple[list[Layer], tuple[str, ...]]:
    """Return a model's distinct MoE layers, and sentences that say where they may be wrong.

    Messages call the model `name`. They advise options only where no server's `flags` are given.
    """
    has_server, flags = flags is not None, flags or LayerFlags()
    try:
        model_fields = _language_model(_changed(description.config, flags.config))
        found = dict[Layer, None]()
        blocks = _blocks(model_fields)
        kinds, doubts = served_weights(model_fields, description.quant_config, overrides, flags)
        for fields, weights in product(blocks, kinds):
            found |= dict.fromkeys(_layers(fields, weights, overrides, flags))
            if len(found) > MAX_LAYERS:
                raise MoetuneError(f"it has more than {MAX_LAYERS} kinds of layer")
        if not found:
            raise _dense()
        return list(found), (*doubts, *_family_doubts(model_fields))
    except ValidationError as error:
        problem: MoetuneError = UnsureError(f"its config is not usable: {explain(error)}")
    except RecursionError:
        problem = MoetuneError("its config is nested too deeply")
    except MoetuneError as error:
        problem = error
    advice = "" if has_server else "".join(getattr(problem, "__notes__", ()))
    raise type(problem)(f"Cannot tune {name}: {problem}{advice}.")


def _changed(config: dict[str, Any], fields: Mapping[str, int]) -> dict[str, Any]:
    for path, value in fields.items():
        name, _, inner = path.partition(".")
        if not inner or isinstance(config.get(name), dict):
            config = config | {name: _changed(config[name], {inner: value}) if inner else value}
    return config


def _family_doubts(fields: Fields) -> list[str]:
    family = (fields.word("model_type") or "unnamed").removesuffix("_text")
    doubt = (
        f"The model type {family[:40]} is none that these estimates are tested on, and a model's "
        "code can change its layers in ways that its config does not show."
    )
    return [] if family in TESTED_FAMILIES else [doubt]


def _blocks(fields: Fields) -> list[Fields]:
    """Return the fields of each MoE layer, which differ in a model pruned layer by layer."""
    if len(blocks := _moe_blocks(fields)) > MAX_LAYERS:
        raise MoetuneError(f"its block_configs lists more than {MAX_LAYERS} layers")
    return [fields.within(block) for block in blocks] or [fields]


def _moe_blocks(fields: Fields) -> list[dict[str, Any]]:
    blocks = fields.get("block_configs")
    listed = blocks if isinstance(blocks, list) else ()
    return [each for each in listed if isinstance(each, dict) and each.get("block_type") == "moe"]


def _layers(
    fields: Fields, weights: Weights, overrides: Overrides, flags: LayerFlags
) -> list[Layer]:
    family = fields.word("model_type") or ""
    latent = _LATENT if fields.get(*_LATENT) else ()
    common = () if family.startswith(_TWO_WIDTHS) else _COMMON_WIDTH
    columns = [
        fields.sizes("the number of experts", *_EXPERTS),
        # Never plain top_k, which in many configs is the sampler's.
        fields.sizes("the experts per token", *_TOP_K, "topk"),
        fields.sizes("the hidden size", *latent, *_HIDDEN),
        fields.sizes("an expert's width", *_EXPERT_WIDTH, *common),
    ]
    depth = max(map(len, columns))
    if any(len(column) not in (1, depth) for column in columns):
        raise MoetuneError("its per-layer lists differ in length")
    rows = dict.fromkeys(row[1:] for row in zip(range(depth), *map(cycle, columns), strict=False))
    shared = dict(weights) | _shared_experts(fields, weights, overrides.fuse_shared_experts, flags)
    shared["joined_lora"] = family.startswith(_JOINED_LORA)
    activation = _activation(fields)
    shared |= {"activation": activation, "gated": activation != "relu2"}
    shared |= next((facts for start, facts in _IN_CODE.items() if family.startswith(start)), {})
    limits = fields.get(*_LIMITS)
    limited = any(limits) if isinstance(limits, list) else bool(limits)
    shared["clamped"] = limited and shared["gated"] and shared["activation"] == "silu"
    return [
        Layer(experts=experts, top_k=top_k, hidden=hidden, intermediate=width, **shared)
        for experts, top_k, hidden, width in rows
        if experts not in (0, 1)
    ]


def _shared_experts(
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


def _language_model(config: Mapping[str, Any]) -> Fields:
    nestings = list(Fields.nestings(config))
    for names in (_EXPERTS, _TOP_K + _EXPERT_WIDTH):  # The second leads to the missing field.
        for fields in nestings:
            if fields.defines(*names) or _moe_blocks(fields):
                if fields.get("enable_moe_block", "use_moe") is False or fields.get(*_EXPERTS) == 0:
                    raise _dense()
                return fields
    if not any(fields.defines(*_HIDDEN, "model_type", "architectures") for fields in nestings):
        raise MoetuneError("it is no model config: it has no model_type and no hidden_size")
    if not any(fields.defines(*_HIDDEN) for fields in nestings):
        return nestings[0]  # Its sizes are defaults in code, so it may well have experts.
    raise _dense()


def _dense() -> MoetuneError:
    return DenseModelError("it is a dense model, with no mixture-of-experts layer")


def _activation(fields: Fields) -> Activation:
    name = fields.word(*_ACTIVATION) or "silu"  # what vLLM's layer takes when a model names none
    if name not in _ACTIVATIONS:
        raise UnsureError(f"its activation {name[:40]!r} is none of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]
