"""Reads how a checkpoint stores its experts' weights."""

import fnmatch
import re
from collections.abc import Callable, Mapping
from typing import Any

from moetune._base.errors import MoetuneError, NothingToTuneError
from moetune._kernel.layer import Weights
from moetune._kernel.serving import QUANTIZED, Overrides, Quantization, ServedDtype
from moetune._planning.fields import Fields

_EXCLUDED = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules", "exclude")
_EXPERTS = "model.layers.999.mlp.experts"  # in a layer that no list names by its number


def served_weights(
    fields: Fields, quant_config: Mapping[str, Any] | None, overrides: Overrides
) -> Weights:
    weights = QUANTIZED.get(overrides.quantization)
    # On a checkpoint that is fp8 already, vLLM's --quantization fp8 changes nothing.
    if weights is None or overrides.quantization is Quantization.FP8:
        stored = _stored(fields, quant_config)
        weights = stored if weights is None or stored.dtype == "fp8_w8a8" else weights
    half = overrides.dtype is ServedDtype.FLOAT16
    if overrides.dtype is ServedDtype.AUTO:  # vLLM serves a float32 checkpoint in bfloat16.
        half = fields.word("dtype", "torch_dtype") in ("float16", "torch.float16", "half")
    if not half:
        return weights
    if weights.dtype == "bfloat16":
        return Weights(dtype="float16")
    return weights.model_copy(update={"float16_inputs": True})


def _stored(fields: Fields, quant_config: Mapping[str, Any] | None) -> Weights:
    # DeepSeek V4 declares block fp8, but that is for its other layers.
    is_v4 = (fields.word("model_type") or "").startswith("deepseek_v4")
    if (fields.word("expert_dtype") or ("fp4" if is_v4 else None)) == "fp4":
        raise _reads_no_config("mxfp4")
    declared = fields.get("quantization_config", "compression_config") or quant_config
    if not declared:
        return Weights()
    if not isinstance(declared, dict):
        raise MoetuneError("its quantization_config is no JSON object")
    scheme = Fields([declared, _section(declared, "quantization")])
    if _excludes_experts(scheme.get(*_EXCLUDED)):
        return Weights()
    method = "modelopt" if scheme.get("quant_algo") else scheme.word("quant_method") or ""
    if "fp4" in method or method.startswith("mx"):
        raise _reads_no_config(method)
    if method not in _READERS:
        raise _unknown(f"quant_method {method[:40]!r}")
    return _READERS[method](scheme)


def _fp8(scheme: Fields) -> Weights:
    if block := scheme.get("weight_block_size"):
        if block == [1, 32]:
            raise _reads_no_config("mxfp8")
        return Weights(dtype="fp8_w8a8", block_shape=block)
    return Weights(dtype="fp8_w8a8", static_inputs=scheme.word("activation_scheme") == "static")


def _modelopt(scheme: Fields) -> Weights:
    algorithm = str(scheme.word("quant_algo"))
    if algorithm == "mixed_precision":
        layers = scheme.section("quantized_layers")
        name = next(filter(_names_routed_experts, layers), None)
        return _modelopt(Fields([_section(layers, name)])) if name else Weights()
    if "fp4" in algorithm or algorithm.startswith("mx"):
        raise _reads_no_config(algorithm)
    if algorithm == "fp8":
        return Weights(dtype="fp8_w8a8", static_inputs=True)
    if algorithm == "fp8_per_channel_per_token":
        return Weights(dtype="fp8_w8a8", per_channel=True)
    raise _unknown(f"quant_algo {algorithm[:40]!r}")


def _compressed_tensors(scheme: Fields) -> Weights:
    by_name = scheme.section("config_groups")
    groups = [_section(by_name, name) for name in by_name]
    for_experts = [group for group in groups if _names_routed_experts(str(group.get("targets")))]
    group = next(iter(for_experts or groups), {})
    weights, inputs = Fields([_section(group, "weights")]), _section(group, "input_activations")
    bits, kind, strategy = weights.get("num_bits"), weights.word("type"), weights.word("strategy")
    common: dict[str, Any] = {"quant_method": "compressed-tensors"}
    if kind == "float" and (bits == 4 or strategy == "group"):
        family = "nv" if strategy == "tensor_group" else "mx"
        raise _reads_no_config(f"{family}fp{bits}")
    if bits == inputs.get("num_bits") == 8:
        return Weights(
            dtype="fp8_w8a8" if kind == "float" else "int8_w8a8",
            block_shape=weights.get("block_structure") if strategy == "block" else None,
            per_channel=strategy == "channel",
            static_inputs=strategy == "tensor" and not inputs.get("dynamic"),
            **common,
        )
    if kind == "int" and not inputs:
        asymmetric = weights.get("symmetric") is False
        return _grouped(bits, weights.get("group_size"), zero_points=asymmetric, **common)
    raise _reads_no_config(f"{bits}-bit {kind} with {inputs.get('num_bits', 16)}-bit inputs")


def _gptq(scheme: Fields) -> Weights:
    more = {"zero_points": scheme.get("sym") is False, "quant_method": "gptq"}
    return _grouped(scheme.get("bits"), scheme.get("group_size"), **more)


def _awq(scheme: Fields) -> Weights:
    more = {"zero_points": scheme.get("zero_point") is not False, "quant_method": "awq"}
    return _grouped(scheme.get("bits", "w_bit"), scheme.get("group_size", "q_group_size"), **more)


def _quark(scheme: Fields) -> Weights:
    overall = scheme.section("global_quant_config")
    weight, inputs = Fields([_section(overall, "weight")]), _section(overall, "input_tensors")
    dtype = weight.word("dtype") or ""
    if dtype.startswith(("fp4", "fp6")):
        raise _reads_no_config(f"mx{dtype[:3]}")
    if not (dtype.startswith(("fp8", "int8")) and inputs):
        raise _unknown(f"Quark type {dtype[:40]!r}")
    per_channel = weight.word("qscheme") == "per_channel"
    return Weights(
        dtype="fp8_w8a8" if dtype.startswith("fp8") else "int8_w8a8",
        block_shape=weight.get("block_size"),
        per_channel=per_channel,
        static_inputs=not (per_channel or inputs.get("is_dynamic")),
    )


def _grouped(bits: Any, group_size: Any, **more: Any) -> Weights:
    if bits not in (4, 8):
        raise _reads_no_config(f"{bits}-bit") if bits else _unknown("bits, which is missing")
    if group_size in (None, -1):
        raise _reads_no_config(f"int{bits} without a group_size")
    return Weights(dtype="int4_w4a16" if bits == 4 else "int8_w8a16", group_size=group_size, **more)


_READERS: dict[str, Callable[[Fields], Weights]] = {
    "fp8": _fp8,
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
    "quark": _quark,
    "experts_int8": lambda scheme: Weights(dtype="int8_w8a16"),
    **dict.fromkeys(["gptq", "gptq_marlin", "auto-round"], _gptq),
    **dict.fromkeys(["awq", "awq_marlin"], _awq),
}


def _excludes_experts(patterns: Any) -> bool:
    names = (_EXPERTS, f"{_EXPERTS}.0.down_proj")
    for pattern in patterns if isinstance(patterns, list) else ():
        # A regular expression is read as a glob: run as it is, a hostile one would never end.
        glob = str(pattern).removeprefix("re:").replace(".*", "*").replace("\\", "").strip("^$")
        if _names_routed_experts(glob) and any(fnmatch.fnmatch(n, f"*{glob}") for n in names):
            return True
    return False


def excludes_shared_experts(fields: Fields) -> bool:
    """Return whether the shared experts are left unquantised, unlike the routed ones."""
    patterns = Fields([fields.section("quantization_config")]).get(*_EXCLUDED)
    return isinstance(patterns, list) and bool(re.search(r"shared_expert(?!_gate)", str(patterns)))


def _names_routed_experts(text: str) -> bool:
    return re.search(r"(?<!shared_)(?<!share_)experts|moe$", text.lower()) is not None


def _section(parent: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    return Fields([parent]).section(name)


def _reads_no_config(weights: str) -> MoetuneError:
    why = "whose kernels read no config, so there is nothing to tune"
    return NothingToTuneError(f"its experts are {weights[:60]}, {why}")


def _unknown(what: str) -> MoetuneError:
    return MoetuneError(
        f"its weights' format is not known, by its {what}. "
        "Name it with --quantization, or in a job with serving.quantization"
    )
