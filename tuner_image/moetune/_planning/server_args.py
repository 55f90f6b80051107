"""Reads a server's arguments, and keeps only those that bear on its MoE layer or its step."""

import json
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Self

from pydantic import ValidationError

from moetune._base.errors import MoetuneError
from moetune._base.schema import explain
from moetune._formats.arguments import Flag, Kind, Role
from moetune._formats.engines import ENGINES
from moetune._kernel.layer import Parallelism
from moetune._kernel.serving import Overrides, Quantization, ServedDtype

# Private-use characters that stand in a word for text that cannot be known.
UNKNOWN = "\ue000"
UNKNOWN_FLAGS = "\ue001"  # from a variable whose name says that it holds flags
UNSET = "\ue002"  # from a variable that the pod does not set, though its image may
_MARKS = frozenset((UNKNOWN, UNKNOWN_FLAGS, UNSET))
_VALUES = {
    Kind.NUMBER: re.compile(r"[0-9]{1,6}"),
    Kind.DECIMAL: re.compile(r"[0-9]{1,6}(\.[0-9]{1,6})?"),
    Kind.WORDS: re.compile(r"\w[-\w.,]{0,255}", re.ASCII),
    Kind.WORD: re.compile(r"[-\w]{1,64}", re.ASCII),
    # No `?`, `@` or `=`, with which an address could carry credentials.
    Kind.PATH: re.compile(r"(\w+://)?[-+.\w/~ ]{1,500}"),
}
# Flags that are not listed, and are sure to take a value. After any other, a word may be a flag.
TAKES_VALUE = re.compile(
    r"(?!(no|enable|disable|use|skip|trust)-)(.*-)?(host|port|key|token|name|addr|address|rank|"
    r"size|local|len|seqs|tokens|utilization|dir|path|dtype|parser|template|config|nnodes|seed|"
    r"space|gb|bytes|backend|policy|level|static|modules|kwargs|url|timeout|interval|per-prompt)"
)
_ALSO_CALLED = {
    "half": "float16",
    "experts_int8": "int8_w8a16",
    "int8_per_channel_weight_only": "int8_w8a16",
}
_NOT_OF_A_LAYER = (Role.MODEL, Role.REVISION, Role.TOKEN_LIMIT)
OF_A_STEP = (Role.DRAFT_MODEL, Role.STEP)
_PARALLELISM = (
    *(Role.TENSOR, Role.DATA, Role.PREFILL_CONTEXT, Role.EXPERT, Role.EXPERT_SIZE),
    *(Role.BALANCING, Role.REDUNDANT_EXPERTS),
)


@dataclass(frozen=True)
class ServerArgs:
    """A server's listed flags. Every question is answered with None if it cannot be told."""

    engine: str
    values: Mapping[str, str | None] = field(default_factory=dict)  # by the flag's name
    is_complete: bool = True  # False if the server may get further flags

    @classmethod
    def parse(cls, engine: str, words: Sequence[str]) -> Self:
        """Read the words after `vllm serve` or the like."""
        parser = _Parser(engine)
        parser.read(words)
        return cls(engine, parser.values, parser.is_complete)

    @classmethod
    def of_command(cls, words: Sequence[str], engine: str) -> Self:
        """Read a server's whole command, or else only the arguments of this engine."""
        return cls.parse(*(find_launch(words) or (engine, words)))

    def get(self, role: Role) -> str | None:
        """Return the value of a role's flag, or else its default, which may be empty."""
        flags = flags_of(self.engine, role)
        given = [self.values[flag.name] for flag in flags if flag.name in self.values]
        if None in given or (flags and not given and not self.is_complete):
            return None
        default = flags[0].default if flags else ""
        return next((value for value in reversed(given) if value != default), default)

    def number(self, role: Role, default: int = 1) -> int | None:
        return None if (value := self.get(role)) is None else int(value or default)

    def is_on(self, role: Role) -> bool | None:
        if any(self.values.get(flag.name) for flag in flags_of(self.engine, role)):
            return True
        return None if self.get(role) is None else False

    @property
    def model(self) -> str | None:
        return self.get(Role.MODEL) or None

    @property
    def moe_backend(self) -> str | None:
        return (name := self.get(Role.MOE_BACKEND)) and name.lower().replace("-", "_")

    @property
    def is_expert_parallel(self) -> bool | None:
        answers = [self.is_on(Role.EXPERT)]
        answers.append(None if (size := self.number(Role.EXPERT_SIZE)) is None else size > 1)
        if ENGINES[self.engine].arguments.all_to_all_implies_expert:
            answers.append(None if (name := self.get(Role.ALL_TO_ALL)) is None else name != "none")
        return any(answers) or (None if None in answers else False)

    @property
    def has_draft_layers(self) -> bool:
        """Whether it runs the checkpoint's own multi-token prediction layers."""
        return (self.get(Role.DRAFT) or "").lower().endswith(("mtp", "nextn"))

    @property
    def draft_model(self) -> str | None:
        """The name of its separate draft model, which is empty if it has none."""
        given = (self.values.get(f.name, "") for f in flags_of(self.engine, Role.DRAFT_MODEL))
        return next((name for name in given if name not in ("", "ngram")), "")

    @property
    def config_overrides(self) -> dict[str, int]:
        given = {f.name: self.values.get(f.name) for f in flags_of(self.engine, Role.CONFIG)}
        return {name.partition(".")[2]: int(value) for name, value in given.items() if value}

    @property
    def token_limit(self) -> int | None:
        """The most tokens that a MoE layer gets at once, if a flag limits that."""
        limit, ranks = self.number(Role.TOKEN_LIMIT, 0), self.number(Role.DATA)
        return limit * ranks if limit and ranks else None

    def unknown(self, *roles: Role) -> list[str]:
        """Return the flags of these roles whose values cannot be told, or of all that matter."""
        asked = roles or (*_PARALLELISM, Role.DTYPE, Role.QUANTIZATION, Role.CONFIG)
        names = []
        for role in (role for role in asked if self.get(role) is None):
            flags = flags_of(self.engine, role)
            names.append(f"--{next((f for f in flags if f.name in self.values), flags[0]).name}")
        return names

    def parallelism(self) -> Parallelism | None:
        expert = self.is_expert_parallel
        if expert is None or self.unknown(*_PARALLELISM):
            return None
        tensor, size = self.number(Role.TENSOR), self.number(Role.EXPERT_SIZE)
        balances = self.is_on(Role.BALANCING) or not flags_of(self.engine, Role.BALANCING)
        values = {
            "tensor": tensor,
            "data": self.number(Role.DATA),
            "prefill_context": self.number(Role.PREFILL_CONTEXT),
            "expert": expert,
            "expert_size": None if size in (1, tensor) else size,
            "redundant_experts": self.number(Role.REDUNDANT_EXPERTS, 0) if balances else 0,
        }
        try:
            return Parallelism.model_validate(values)
        except ValidationError as error:
            raise MoetuneError(f"The server's parallelism is wrong: {explain(error)}.") from None

    def overrides(self) -> Overrides:
        """Return the types that the flags ask for. A checkpoint's own method means `auto`."""
        dtype, quantization = (
            _ALSO_CALLED.get(word := (self.get(role) or "").lower(), word)
            for role in (Role.DTYPE, Role.QUANTIZATION)
        )
        return Overrides(
            dtype=ServedDtype(dtype if dtype in list(ServedDtype) else "auto"),
            quantization=Quantization(
                quantization if quantization in list(Quantization) else "auto"
            ),
            fuse_shared_experts=False if self.is_on(Role.NO_FUSION) else None,
        )

    def adapters(self) -> tuple[int, int] | None:
        """Return the count and rank of its LoRA adapters, if they are of a kind that is timed."""
        count, rank = self.number(Role.MAX_LORAS), self.number(Role.LORA_RANK, 16)
        rank = rank and self.number(Role.EXPERT_LORA_RANK, rank)
        is_timed = self.is_on(Role.LORA) and self.is_on(Role.UNTIMED_LORA) is False
        return (count, rank) if is_timed and count and rank else None

    def with_values(self, values: Mapping[Role, object]) -> Self:
        """Return the arguments with these in place of their own."""
        new = self
        for role, value in values.items():
            text = ("true" if value else "") if isinstance(value, bool) else str(value)
            first = {flag.name: text for flag in flags_of(self.engine, role)[:1]}
            new = replace(new, values={**new.without(role).values, **first})
        return new

    def without(self, role: Role) -> Self:
        names = {flag.name for flag in flags_of(self.engine, role)}
        return replace(self, values={k: v for k, v in self.values.items() if k not in names})

    def with_parallelism(self, parallelism: Parallelism) -> Self:
        values = (
            *(parallelism.tensor, parallelism.data, parallelism.prefill_context),
            *(parallelism.expert, parallelism.expert_ranks),
            *(parallelism.redundant_experts > 0, parallelism.redundant_experts),
        )
        return self.with_values(dict(zip(_PARALLELISM, values, strict=True)))

    def words(self, *, with_model: bool = False, with_step: bool = False) -> tuple[str, ...]:
        """Return the known flags in one spelling and order, so that equal servers are equal.

        Those that do not shape a layer, such as the model's name, come only `with_model`. Those
        that change only the rest of a step come `with_step`.
        """
        left_out = (Role.PORT, *_NOT_OF_A_LAYER * (not with_model), *OF_A_STEP * (not with_step))
        return tuple(
            f"--{flag.name}" + ("" if flag.kind in (Kind.SWITCH, Kind.PRESENCE) else f"={value}")
            for flag in ENGINES[self.engine].arguments.flags
            if (value := self.values.get(flag.name)) and value != flag.default
            if flag.role not in left_out
        )

    def unknown_of_step(self) -> list[str]:
        """Return the flags that change a step, and are given with a value that cannot be told."""
        flags = (flag for role in OF_A_STEP for flag in flags_of(self.engine, role))
        return [f"--{flag.name}" for flag in flags if self.values.get(flag.name, "") is None]

    def for_tuner(self) -> tuple[str, ...]:
        """Return words from which `parse` gives the tuner all that it needs of the server."""
        return *self.words(with_step=True), *(f"{name}=?" for name in self.unknown_of_step())

    def keywords(self) -> dict[str, Any]:
        """Return the flags as the keyword arguments of the engine's Python class."""
        keywords: dict[str, Any] = {}
        for word in self.words(with_step=True):
            name, _, text = word.removeprefix("--").partition("=")
            outer, _, key = name.replace("-", "_").partition(".")
            value: object = int(text) if text.isdecimal() else text or True
            match ENGINES[self.engine].arguments.by_spelling[name].kind:
                case Kind.DECIMAL:
                    value = float(text)
                case Kind.WORDS:
                    value = set(text.split(","))
            keywords[outer] = keywords.get(outer, {}) | {key: value} if key else value
        return keywords


def largest_data_size(layouts: Iterable[ServerArgs], default: int = 1) -> int:
    """Return the data-parallel size by which the traffic of these servers is weighed."""
    return max(filter(None, (args.number(Role.DATA) for args in layouts)), default=default)


def flags_of(engine: str, role: Role) -> tuple[Flag, ...]:
    return ENGINES[engine].arguments.by_role[role]


def find_flag(engine: str, name: str) -> Flag | None:
    """Return the listed flag that a name means. Like argparse, it takes an abbreviation."""
    spellings = ENGINES[engine].arguments.by_spelling
    if name in spellings:
        return spellings[name]
    longer = {flag for each, flag in spellings.items() if each.startswith(name) and "." not in each}
    return longer.pop() if len(longer) == 1 and len(name) > len("enable-") else None


def split_command(text: str) -> list[str]:
    """Split a pasted command, whose lines may be continued. An open quote is a ValueError."""
    return shlex.split(re.sub(r"\\\r?\n", " ", text))


def is_known(word: str) -> bool:
    return _MARKS.isdisjoint(word)


class _Parser:
    def __init__(self, engine: str) -> None:
        self._engine = engine
        self.values: dict[str, str | None] = {}
        self.is_complete = True

    def read(self, words: Sequence[str]) -> None:
        (model,) = flags_of(self._engine, Role.MODEL)
        rest = list(reversed(words))
        may_be_model = True  # After a flag that is not listed, a word may be that flag's secret.
        while rest:
            word = rest.pop()
            if word.lstrip(UNSET).startswith("-"):
                may_be_model = self._flag(word.lstrip(UNSET), rest)
            elif may_be_model and word and not self.values.get(model.name):
                if word.strip(UNSET):
                    self._set(model, word)
            elif word.lstrip(UNSET).startswith(UNKNOWN):
                self._hide_flags()
            if UNKNOWN_FLAGS in word:
                self._hide_flags()

    def _flag(self, word: str, rest: list[str]) -> bool:
        """Read a flag, and take its value from `rest`. Return whether it is a listed one."""
        if level := re.fullmatch(r"-O=?([^.]*)", word):  # The only flag that may touch its value.
            word = f"--optimization-level={level[1]}".removesuffix("=")
        head, equals, attached = word.lstrip("-").partition("=")
        outer, dot, key = head.partition(".")
        outer = outer.replace("_", "-")
        if not is_known(head.rstrip(UNSET)):
            self._hide_flags()
            return False

        def value() -> str:
            if equals or not rest or rest[-1].startswith("--") or UNKNOWN_FLAGS in rest[-1]:
                return attached
            return rest.pop()

        if json_flag := ENGINES[self._engine].arguments.json_flags.get(outer):
            self._json(json_flag, key if dot else None, value())
            return True
        flag = find_flag(self._engine, outer.removeprefix("no-").rstrip(UNSET))
        if flag and flag.kind is Kind.SWITCH:
            self.values[flag.name] = "" if outer.startswith("no-") else "true"
        elif flag and not outer.startswith("no-"):
            texts = [value()]
            while flag.kind is Kind.WORDS and not equals and rest and rest[-1][:1].isalnum():
                texts.append(rest.pop())
            self._set(flag, ",".join(texts))
        elif dot or TAKES_VALUE.fullmatch(outer):
            value()
        return flag is not None and flag.kind is not Kind.PRESENCE

    def _json(self, outer: str, key: str | None, text: str) -> None:
        try:
            given = {key.partition(".")[0]: text} if key else dict(json.loads(text))
        except (ValueError, TypeError, RecursionError):
            given = None
        for name, flag in self._keys_of(outer):
            if given is None:
                self.values[flag.name] = None
            elif given.get(name) is not None:
                self._set(flag, UNKNOWN if key and "." in key else str(given[name]))

    def _keys_of(self, outer: str) -> Iterator[tuple[str, Flag]]:
        for name, flag in ENGINES[self._engine].arguments.by_spelling.items():
            if name.startswith(f"{outer}."):
                yield name.partition(".")[2], flag

    def _set(self, flag: Flag, text: str) -> None:
        if flag.role is Role.FILE:  # The command line overrides the file.
            self.is_complete = False
        elif flag.kind is Kind.PRESENCE:
            self.values[flag.name] = "true"
        else:
            is_plain = flag.kind in _VALUES and _VALUES[flag.kind].fullmatch(text)
            plain = str(int(text)) if is_plain and flag.kind is Kind.NUMBER else text
            self.values[flag.name] = plain if is_plain else None

    def _hide_flags(self) -> None:
        """Note that unknown flags may stand here, which would override all earlier ones."""
        self.is_complete = False
        (model,) = flags_of(self._engine, Role.MODEL)
        # A switch stays, since nobody turns one on only to turn it off again.
        self.values = {
            name: value if name == model.name or value in ("true", "") else None
            for name, value in self.values.items()
        }


def find_launch(words: Sequence[str]) -> tuple[str, Sequence[str]] | None:
    """Return the engine that a command starts, under whatever wrappers, and its arguments."""
    for at, (word, following) in enumerate(pairwise(words)):
        if following == "serve" and (program := word.rpartition("/")[2]) in ENGINES:
            return program, words[at + 2 :]
        for name, engine in ENGINES.items() if word == "-m" else ():
            if following in engine.arguments.modules:
                has_verb = list(words[at + 2 : at + 3]) == ["serve"]
                if has_verb or not following.endswith(".cli.main"):
                    return name, words[at + 2 + has_verb :]
    return None
