"""Reads how each quantisation method stores one layer's experts."""

import re
import time
from collections.abc import Callable, Mapping
from typing import Any

from moetune._base.errors import MoetuneError, NothingToTuneError, UnsureError
from moetune._kernel.layer import Weights
from moetune._planning.fields import Fields
from moetune._planning.modules import MAX_SECONDS, Experts, Rules, names_routed_experts

_EXCLUDED = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules", "exclude")
_CLASSES = ("RoutedExperts", "FusedMoE", "Linear")  # that a group may target, the nearest first
_OF_A_CHECKPOINT = re.compile(
    r"(auto_)?(awq|gptq)(_marlin)?|auto-round|inc|moe_wna16|compressed[-_]tensors|quark|w4afp8"
    r"|modelopt\w*|gpt_oss_mxfp4|(fbgemm|deepseek_v4)_fp8|petit_nvfp4|blockwise_int8"
)
_Section = Mapping[str, Any]


class Checkpoint:
    """A checkpoint's `quantization_config`, with its rules for single layers."""

    def __init__(self, scheme: Fields) -> None:
        self._scheme, deadline = scheme, time.monotonic() + MAX_SECONDS
        self._method = "modelopt" if scheme.get("quant_algo") else scheme.word("quant_method") or ""
        by_substring = self._method.startswith(("modelopt", "awq"))
        excluded = ((name, dict[str, Any]()) for name in excluded_modules(scheme))
        self._excluded = Rules(excluded, deadline, "substring" if by_substring else "name")
        groups = _sections(scheme.section("config_groups")).values()
        self._targets = [(str(t), group) for group in groups for t in _list(group.get("targets"))]
        self._overrides = self._layer_rules(deadline)

    @property
    def named_layers(self) -> list[int]:
        return [*self._excluded.named_layers, *self._overrides.named_layers]

    def weights_of(self, experts: Experts) -> Weights | None:
        """Return a layer's weights, or None if the checkpoint lists its layers without this one."""
        if self._excluded.find(experts) is not None:
            return Weights()
        method, own = self._method, self._overrides.find(experts)
        if "fp4" in method or method.startswith(("mx", "w4afp8")):
            raise reads_no_config(method)
        if method == "compressed-tensors":
            by_class = (group for name in _CLASSES for t, group in self._targets if t == name)
            group = own or next(by_class, None)
            return None if group is None else _compressed_tensors(group)
        if self._scheme.word("quant_algo") == "mixed_precision":
            return None if own is None else _modelopt(Fields([own]), is_mixed=True)
        if method not in _READERS:
            raise _unknown(f"quant_method {method[:40]!r}")
        return _READERS[method](self._scheme.within(own or {}))

    def _layer_rules(self, deadline: float) -> Rules[_Section]:
        def section(name: str) -> dict[str, _Section]:
            return _sections(self._scheme.section(name))

        if self._method == "compressed-tensors":
            return Rules(self._targets, deadline, "name")
        if self._method == "quark":
            by_glob = section("layer_quant_config").items()
            return Rules(((k, {"global_quant_config": v}) for k, v in by_glob), deadline, "name")
        if self._method == "modelopt":
            return Rules(section("quantized_layers").items(), deadline, "name")
        dynamic = (
            (f"re:{key[2:]}", {"bits": 16})
            if key.startswith("-:")
            else (f"re:{key.removeprefix('+:')}", value)
            for key, value in section("dynamic").items()
        )
        return Rules([*dynamic, *section("extra_config").items()], deadline, "regex")


def excluded_modules(scheme: Fields) -> list[str]:
    return list(map(str, _list(scheme.get(*_EXCLUDED))))


def reads_no_config(weights: str) -> MoetuneError:
    why = "whose kernels read no config, so there is nothing to tune"
    return NothingToTuneError(f"its experts are {weights[:60]}, {why}")


def check_method(method: str, declared: object) -> None:
    """Raise unless a server's --quantization only names how the checkpoint says it is stored."""
    if declared and (_OF_A_CHECKPOINT.fullmatch(method) or repr(method) in str(declared).lower()):
        return
    if re.search("fp4|mxfp|lut_b|int4fp8", method):
        raise reads_no_config(method)
    raise _unknown(f"--quantization {method}")


def _fp8(scheme: Fields) -> Weights:
    if block := scheme.numbers("weight_block_size"):
        if block == [1, 32]:
            raise reads_no_config("mxfp8")
        return Weights(dtype="fp8_w8a8", block_shape=block)
    return Weights(dtype="fp8_w8a8", static_inputs=scheme.word("activation_scheme") == "static")


def _modelopt(scheme: Fields, *, is_mixed: bool = False) -> Weights:
    algorithm = str(scheme.word("quant_algo"))
    if "fp4" in algorithm or algorithm.startswith("mx"):
        raise reads_no_config(algorithm)
    if algorithm == "fp8":
        return Weights(dtype="fp8_w8a8", static_inputs=True)
    if algorithm == "fp8_per_channel_per_token":
        return Weights(dtype="fp8_w8a8", per_channel=True)
    if is_mixed and algorithm in ("fp8_pb_wo", "fp8_block_scales"):
        return Weights(dtype="fp8_w8a8", block_shape=(128, 128))
    raise _unknown(f"quant_algo {algorithm[:40]!r}")


def _compressed_tensors(group: _Section) -> Weights:
    weights, inputs = Fields([_section(group, "weights")]), _section(group, "input_activations")
    input_bits = Fields([inputs]).numbers("num_bits")
    bits = weights.numbers("num_bits")
    kind = weights.word("type")
    strategy = weights.word("strategy")
    common: dict[str, Any] = {"quant_method": "compressed-tensors"}
    if kind == "float" and (bits == 4 or strategy == "group"):
        family = "nv" if strategy == "tensor_group" else "mx"
        raise reads_no_config(f"{family}fp{bits}")
    if bits == input_bits == 8:
        return Weights(
            dtype="fp8_w8a8" if kind == "float" else "int8_w8a8",
            block_shape=weights.numbers("block_structure") if strategy == "block" else None,
            per_channel=strategy == "channel",
            static_inputs=strategy == "tensor" and not inputs.get("dynamic"),
            **common,
        )
    if kind == "int" and not inputs:
        asymmetric = weights.get("symmetric") is False
        return _grouped(bits, weights.numbers("group_size"), zero_points=asymmetric, **common)
    raise reads_no_config(f"{bits}-bit {kind} with {input_bits or 16}-bit inputs")


def _gptq(scheme: Fields) -> Weights:
    bits, listed = scheme.numbers("bits"), _list(scheme.get("modules_in_block_to_quantize"))
    if bits == 16 or (listed and not any(names_routed_experts(str(each)) for each in listed)):
        return Weights()
    if (kind := scheme.word("data_type") or "").startswith(("mx_fp", "nv_fp")):
        raise reads_no_config(f"{kind[:2]}fp{bits}")
    more = {"zero_points": scheme.get("sym") is False, "quant_method": "gptq"}
    return _grouped(bits, scheme.numbers("group_size"), **more)


def _awq(scheme: Fields) -> Weights:
    more = {"zero_points": scheme.get("zero_point") is not False, "quant_method": "awq"}
    size = scheme.numbers("group_size", "q_group_size")
    return _grouped(scheme.numbers("bits", "w_bit"), size, **more)


def _quark(scheme: Fields) -> Weights:
    overall = scheme.section("global_quant_config")
    weight, inputs = Fields([_section(overall, "weight")]), _section(overall, "input_tensors")
    dtype = weight.word("dtype") or ""
    if dtype.startswith(("fp4", "fp6")):
        raise reads_no_config(f"mx{dtype[:3]}")
    if not (dtype.startswith(("fp8", "int8")) and inputs):
        raise _unknown(f"Quark type {dtype[:40]!r}")
    per_channel = weight.word("qscheme") == "per_channel"
    return Weights(
        dtype="fp8_w8a8" if dtype.startswith("fp8") else "int8_w8a8",
        block_shape=weight.numbers("block_size"),
        per_channel=per_channel,
        static_inputs=not (per_channel or inputs.get("is_dynamic")),
    )


def _grouped(bits: Any, group_size: Any, **more: Any) -> Weights:
    if bits not in (4, 8):
        raise reads_no_config(f"{bits}-bit") if bits else _unknown("bits, which is missing")
    if group_size in (None, -1):
        raise reads_no_config(f"int{bits} without a group_size")
    return Weights(dtype="int4_w4a16" if bits == 4 else "int8_w8a16", group_size=group_size, **more)


_READERS: dict[str, Callable[[Fields], Weights]] = {
    "fp8": _fp8,
    "modelopt": _modelopt,
    "quark": _quark,
    "w8a8_int8": lambda scheme: Weights(dtype="int8_w8a8", per_channel=True),
    "blockwise_int8": lambda scheme: Weights(
        dtype="int8_w8a8", block_shape=scheme.numbers("weight_block_size")
    ),
    "experts_int8": lambda scheme: Weights(dtype="int8_w8a16"),
    **dict.fromkeys(["gptq", "gptq_marlin", "auto-round"], _gptq),
    **dict.fromkeys(["awq", "awq_marlin"], _awq),
}


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _section(parent: _Section, name: str) -> _Section:
    return Fields([parent]).section(name)


def _sections(parent: _Section) -> dict[str, _Section]:
    return {name: _section(parent, name) for name in parent}


def _unknown(what: str) -> MoetuneError:
    return UnsureError(
        f"its weights' format is not known, by its {what}. "
        "Name it with --quantization, or in a job with serving.quantization"
    )
