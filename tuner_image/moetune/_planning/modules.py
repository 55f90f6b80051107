"""Names each layer's experts as a checkpoint does, and finds the rule that applies to them."""

import fnmatch
import math
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

import regex

from moetune._base.errors import UnsureError
from moetune._planning.fields import MAX_LAYERS, Fields

T = TypeVar("T")
# How a rule's text is read, unless it starts with `re:`.
Syntax = Literal["name", "substring", "regex"]

MAX_SECONDS = 2  # for all the patterns of one config
_MAX_PATTERN, _MAX_REPEATS = 20_000, 10_000
_ANY_LAYER, _DRAFT = 999, -1
_ROOTS = ("model", "model.language_model", "language_model.model", "backbone")
_PROJECTIONS = ("", ".0.down_proj", ".down_proj", ".0.w2")
# The module that holds the experts, by the start of model_type. For all others it is `mlp`.
_BLOCKS = {
    "block_sparse_moe": ("mixtral", "phimoe", "minimax", "kimi_linear", "granitemoe"),
    "feed_forward": ("llama4", "jamba", "lfm2"),
    "mixer": ("nemotron",),
    "moe": ("gemma4", "step"),
    "ffn": ("dbrx", "deepseek_v4"),
}
_DRAFT_LAYERS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")
_LAYER_KINDS = ("hybrid_override_pattern", "layers_block_type", "mlp_layer_types", "moe_layer_freq")
_PERIODS = ("decoder_sparse_step", "interleave_moe_layer_step", "expert_layer_period")


@dataclass(frozen=True)
class Experts:
    """The routed experts of one layer."""

    indices: tuple[int, ...]  # that the layer may have in a name
    names: tuple[str, ...]  # that the module and its weights may have
    is_certain: bool  # False if the config does not say that this layer has experts


def expert_modules(fields: Fields, named: Iterable[int]) -> list[Experts]:
    """Return the experts of each MoE layer. `named` are the layers that a rule names."""
    count = _count(fields)
    if count is None:
        indices = [*sorted(set(named) - {_DRAFT})[:MAX_LAYERS], _ANY_LAYER]
        return [_experts(fields, index, is_certain=False) for index in indices]
    is_certain = fields.get("first_k_dense_replace", *_LAYER_KINDS, *_PERIODS) is not None
    indices = [index for index in range(count) if _has_experts(fields, index)] or [_ANY_LAYER]
    return [_experts(fields, index, is_certain=is_certain) for index in indices]


def draft_module(fields: Fields) -> Experts | None:
    """Return the experts of the multi-token prediction layer, if the model has one."""
    if not fields.get(*_DRAFT_LAYERS):
        return None
    index = _count(fields) or _ANY_LAYER
    paths = (f"{layer}.{_block(fields)}" for layer in ("mtp.layers.0", f"model.layers.{index}"))
    return Experts((_DRAFT, index), _names(paths), is_certain=True)


def names_routed_experts(text: str) -> bool:
    return re.search(r"(?<!shared_)(?<!share_)experts|moe$", text[:500].lower()) is not None


class Rules(Generic[T]):
    """Values by name or pattern. The first rule that matches a layer's experts applies."""

    def __init__(self, rules: Iterable[tuple[str, T]], deadline: float, syntax: Syntax) -> None:
        """Matching raises a TimeoutError at `deadline`, since a pattern could run for ever."""
        self._deadline = deadline
        self._by_layer: dict[int | None, tuple[int, T]] = {}
        self._patterns: list[tuple[int, T, str, str]] = []
        for order, (text, value) in enumerate(rules):
            if text.startswith("re:") or (syntax == "regex" and not _is_plain(text)):
                self._patterns.append((order, value, "", text.removeprefix("re:")))
            elif "*" not in text and names_routed_experts(text):
                self._by_layer.setdefault(_layer_of(text), (order, value))
            elif "*" in text or syntax == "substring":
                glob = text if "*" in text else f"*{text}*"
                self._patterns.append((order, value, max(glob.split("*"), key=len), glob))

    @property
    def named_layers(self) -> list[int]:
        return [index for index in self._by_layer if index is not None]

    def find(self, experts: Experts) -> T | None:
        named = (self._by_layer[key] for key in (None, *experts.indices) if key in self._by_layer)
        best = min(named, key=lambda rule: rule[0], default=None)
        every = "\n".join(experts.names)
        for order, value, literal, pattern in self._patterns:
            if best and best[0] < order:
                break
            self._seconds_left()
            if literal in every and self._matches(pattern, bool(literal), experts):
                return value
        return best[1] if best else None

    def _matches(self, pattern: str, is_glob: bool, experts: Experts) -> bool:
        if is_glob or pattern == "*":
            pattern = fnmatch.translate(pattern[:_MAX_PATTERN])
        # The library unrolls counted repeats as it compiles, which no timeout covers.
        repeats = map(int, re.findall(r"\{([1-9][0-9]{0,9})", pattern[:_MAX_PATTERN]))
        if len(pattern) > _MAX_PATTERN or math.prod(repeats) > _MAX_REPEATS:
            raise UnsureError(f"its pattern {pattern[:40]!r} is too large")
        try:
            compiled = regex.compile(pattern)
        except regex.error:
            raise UnsureError(f"its pattern {pattern[:40]!r} is no regular expression") from None
        return any(compiled.match(name, timeout=self._seconds_left()) for name in experts.names)

    def _seconds_left(self) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        return left


def _is_plain(text: str) -> bool:
    return re.fullmatch(r"[\w.]*", text) is not None


def _layer_of(name: str) -> int | None:
    """Return the layer whose experts a name means, or None if it means those of all."""
    if re.search(r"(^|\.)mtp\b", name):
        return _DRAFT
    found = re.search(r"\.([0-9]{1,4})\.", name.partition("experts")[0])
    return int(found[1]) if found else None


def _count(fields: Fields) -> int | None:
    count = fields.get("num_hidden_layers", "n_layers", "num_layers")
    return min(count, MAX_LAYERS) if type(count) is int and count > 0 else None


def _has_experts(fields: Fields, index: int) -> bool:
    kinds, first = fields.get(*_LAYER_KINDS), fields.get("first_k_dense_replace")
    dense, period = fields.get("mlp_only_layers"), fields.get(*_PERIODS)
    if isinstance(kinds, str | list) and index < len(kinds):
        return kinds[index] in ("E", "moe", "sparse", 1)
    if (type(first) is int and index < first) or (isinstance(dense, list) and index in dense):
        return False
    if type(period) is not int or period < 1:
        return True
    offset = fields.get("expert_layer_offset")
    return bool(index % period == (period - 1 if offset is None else offset))


def _block(fields: Fields) -> str:
    family = fields.word("model_type") or ""
    return next((name for name, starts in _BLOCKS.items() if family.startswith(starts)), "mlp")


def _experts(fields: Fields, index: int, *, is_certain: bool) -> Experts:
    paths = (f"{root}.layers.{index}.{_block(fields)}" for root in _ROOTS)
    return Experts((index,), _names(paths), is_certain)


def _names(blocks: Iterable[str]) -> tuple[str, ...]:
    return tuple(f"{block}.experts{ending}" for block in blocks for ending in _PROJECTIONS)
