"""Finds the kinds of weights that a server holds for a model's experts."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from moetune._base.errors import MoetuneError, NothingToTuneError, UnsureError
from moetune._kernel.layer import Weights
from moetune._kernel.serving import QUANTIZED, Overrides, Quantization, ServedDtype
from moetune._planning.checkpoint_formats import Checkpoint, check_method, reads_no_config
from moetune._planning.fields import Fields
from moetune._planning.modules import MAX_SECONDS, draft_module, expert_modules
from moetune._records.server import LayerFlags

_UNLISTED = "Layers that the checkpoint's quantisation does not list were taken to have no experts."

_Served = tuple[list[Weights], tuple[str, ...]]  # with sentences that say where they may be wrong


def served_weights(
    fields: Fields, quant_config: Mapping[str, Any] | None, overrides: Overrides, flags: LayerFlags
) -> _Served:
    """Return the distinct weights of the MoE layers, and of the draft layer if that runs."""
    declared = fields.get("quantization_config", "compression_config") or quant_config
    asked = QUANTIZED.get(overrides.quantization)
    if asked is None and flags.quant_method:
        check_method(flags.quant_method, declared)
    if asked is None or overrides.quantization is Quantization.FP8:
        stored, doubts = _stored(fields, declared, draft=flags.draft)
        # On a checkpoint that is fp8 already, vLLM's --quantization fp8 changes nothing.
        kinds = [w if asked is None or w.dtype == "fp8_w8a8" else asked for w in stored]
    else:
        is_online = bool(asked.block_shape) and not declared
        kinds, doubts = [asked.model_copy(update={"pads_to_blocks": is_online})], ()
    half = overrides.dtype is ServedDtype.FLOAT16
    if overrides.dtype is ServedDtype.AUTO:  # vLLM serves a float32 checkpoint in bfloat16.
        half = fields.word("dtype", "torch_dtype") in ("float16", "torch.float16", "half")
    return list(dict.fromkeys(map(_half, kinds) if half else kinds)), doubts


def _half(weights: Weights) -> Weights:
    if weights.dtype == "bfloat16":
        return Weights(dtype="float16")
    return weights.model_copy(update={"float16_inputs": True})


def _stored(fields: Fields, declared: Any, *, draft: bool) -> _Served:
    # DeepSeek V4 declares block fp8, but that is for its other layers.
    is_v4 = (fields.word("model_type") or "").startswith("deepseek_v4")
    if (fields.word("expert_dtype") or ("fp4" if is_v4 else None)) == "fp4":
        raise reads_no_config("mxfp4")
    if not declared:
        return [Weights()], ()
    if not isinstance(declared, dict):
        raise MoetuneError("its quantization_config is no JSON object")
    checkpoint = Checkpoint(Fields([declared, Fields([declared]).section("quantization")]))
    try:
        return _by_layer(fields, checkpoint, draft=draft)
    except TimeoutError:
        raise UnsureError(
            f"the patterns of its quantization_config take over {MAX_SECONDS} s to match. "
            "Name its format with --quantization, or in a job with serving.quantization"
        ) from None


def _by_layer(fields: Fields, checkpoint: Checkpoint, *, draft: bool) -> _Served:
    modules = expert_modules(fields, checkpoint.named_layers)
    modules += filter(None, [draft_module(fields)] * draft)
    kinds: list[Weights] = []
    refusals: list[NothingToTuneError] = []
    unlisted = []
    for experts in modules:
        try:
            if (weights := checkpoint.weights_of(experts)) is None:
                unlisted.append(experts)
            else:
                kinds.append(weights)
        except NothingToTuneError as error:
            refusals.append(error)
    # A layer that is not listed is unquantised if it has experts, but it is more often dense.
    is_doubtful = bool(unlisted and (kinds or refusals))
    if any(experts.is_certain or not is_doubtful for experts in unlisted):
        kinds, is_doubtful = [*kinds, Weights()], False
    if not kinds:
        refusals[0].add_note(_draft_hint(fields, checkpoint))
        raise refusals[0]
    return kinds, (_UNLISTED,) * is_doubtful


def _draft_hint(fields: Fields, checkpoint: Checkpoint) -> str:
    """Return a further sentence if the draft layer alone has weights that can be tuned."""
    with suppress(MoetuneError):
        if (experts := draft_module(fields)) and (weights := checkpoint.weights_of(experts)):
            names = (name for name, known in reversed(QUANTIZED.items()) if known == weights)
            if name := next(names, None):
                return (
                    f". Its draft (MTP) layer is {weights.dtype}, which reads a config. "
                    f"For a server that runs that layer, tune with --quantization {name}"
                )
    return ""
