"""Finds the listed flags among a server's arguments, by the rules of the engines' own parsers."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

from moetune._formats.arguments import Flag, Kind, Role
from moetune._formats.engines import ENGINES
from moetune._planning.command_line import UNKNOWN, UNKNOWN_FLAGS, UNKNOWN_WORDS, UNSET, is_known

_NUMBER = re.compile(r"\s*\+?([0-9][0-9_]{0,12}(?:\.[0-9]{1,9}(?=[km]))?)([kKmM]?)\s*")
_FACTORS = {"": 1, "k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}
# Flags that are not listed, and are sure to take a value. After any other, a word may be a flag.
TAKES_VALUE = re.compile(
    r"(?!(no|enable|disable|use|skip|trust)-)(.*-)?(host|port|key|token|name|addr|address|rank|"
    r"size|local|len|seqs|tokens|utilization|dir|path|dtype|parser|template|config|nnodes|seed|"
    r"space|gb|bytes|backend|policy|level|static|modules|kwargs|url|timeout|interval|per-prompt)"
)
# The fields of a model's config that can change its MoE layers.
_OF_A_LAYER = re.compile(
    r"(?!.*(vision|audio|rope))"
    r".*(expert|moe|hidden_(size|act|dim)|intermediate|ffn|swiglu|quantization|dtype|model_type)"
)


def flags_of(engine: str, role: Role) -> tuple[Flag, ...]:
    return ENGINES[engine].arguments.by_role[role]


def find_spelling(engine: str, name: str) -> str | None:
    """Return the listed spelling that a name means. Like argparse, it takes an abbreviation."""
    spellings = ENGINES[engine].arguments.spellings
    if name in spellings:
        return name
    longer = {meaning: each for each, meaning in spellings.items() if each.startswith(name)}
    return longer.popitem()[1] if len(longer) == 1 else None


class FlagParser:
    """After `read`, `values` has each listed flag by its name. None is a value that is unknown."""

    def __init__(self, engine: str) -> None:
        self._engine, self._arguments = engine, ENGINES[engine].arguments
        (self._model,) = flags_of(engine, Role.MODEL)
        self._dotted: dict[str, list[str]] = {}  # by JSON flag: the spellings that had a key
        self.values: dict[str, str | None] = {}
        self.is_complete = True

    def read(self, words: Sequence[str]) -> None:
        rest, model = list(reversed(words)), ""
        may_be_model = True  # After a flag that is not listed, a word may be that flag's secret.
        while rest:
            word = rest.pop()
            if word == "--":  # No flag follows.
                del rest[:-1]
                may_be_model = bool(rest) and not rest[0].startswith("-")
                rest = rest if may_be_model else []
            elif word.lstrip(UNSET).startswith("-"):
                may_be_model = self._flag(word.lstrip(UNSET), rest)
            elif may_be_model and not (model or self.values.get(self._model.name)):
                model = word if word.strip(UNSET) else ""
                if word.startswith(UNKNOWN_WORDS) and "/" not in word:
                    self._hide_flags()
            elif word.lstrip(UNSET).startswith((UNKNOWN, UNKNOWN_WORDS)):
                self._hide_flags()
            if UNKNOWN_FLAGS in word:
                self._hide_flags()
        if model:
            self._set(self._model, model)

    def _flag(self, word: str, rest: list[str]) -> bool:
        """Read a flag, and take its value from `rest`. Return whether it is a listed one."""
        if touching := re.fullmatch(r"-([Oqn])=?([^.]+)", word):
            word = f"-{touching[1]}={touching[2]}"
        head, equals, attached = word.lstrip("-").partition("=")
        outer, dot, key = head.partition(".")
        outer = outer.replace("_", "-").rstrip(UNSET)
        if not is_known(outer + key):
            self._hide_flags()
            return False

        def value() -> str:
            if equals or not rest or re.match(r"-[^0-9.]", rest[-1]) or UNKNOWN_FLAGS in rest[-1]:
                return attached if equals else UNKNOWN
            return rest.pop()

        spelling = find_spelling(self._engine, outer) if word.startswith("--") else outer
        name, is_on = self._arguments.spellings.get(spelling or "", ("", False))
        if not name:
            if dot or TAKES_VALUE.fullmatch(outer):
                value()
            return False
        if name in self._arguments.json_flags:
            self._json(name, outer, key, value())
            return True
        flag = self._arguments.by_name[name]
        if flag.kind is Kind.SWITCH:
            self.values[name] = "true" if is_on else ""
            return True
        texts = [value()]
        while flag.kind is Kind.WORDS and not equals and rest and rest[-1][:1].isalnum():
            texts.append(rest.pop())
        self._set(flag, ",".join(texts))
        return flag.kind is not Kind.PRESENCE

    def _json(self, name: str, spelling: str, key: str, text: str) -> None:
        """Read a flag that takes JSON, or one of its keys.

        vLLM joins the keys of each spelling into one more such flag after all others. The last
        replaces the earlier ones whole.
        """
        keys, dotted = self._arguments.json_flags[name], self._dotted.setdefault(name, [])
        is_new = spelling not in dotted if key else not dotted
        dotted += [spelling] if key and is_new else []
        if is_new:
            self.values = {k: v for k, v in self.values.items() if k not in keys}
        elif not key or spelling != dotted[-1]:
            return
        given: Any = text
        with suppress(ValueError, RecursionError):
            given = json.loads(text)
        if not (key or isinstance(given, dict) or text in ("", "None")):
            self.values |= dict.fromkeys(keys)
        for path, leaf in _leaves(f"{name}.{key}".rstrip(".+"), given):
            if path in keys and path != name and not key.endswith("+"):
                self._set(self._arguments.by_name[path], "" if leaf is None else str(leaf))
            elif path != name:  # It may be a part of a listed key, or stand for several.
                related = (k for k in keys if f"{path}.".startswith(f"{k}.") and k != name)
                self.values |= dict.fromkeys(related)
                if name in keys and (_OF_A_LAYER.match(path) or not is_known(str(leaf))):
                    self.values[name] = None

    def _set(self, flag: Flag, text: str) -> None:
        if flag.kind is Kind.NUMBER and (number := _NUMBER.fullmatch(text)):
            text = str(int(Decimal(number[1].replace("_", "")) * _FACTORS[number[2]]))
        if flag.role is Role.FILE:  # The command line overrides the file.
            self.is_complete = False
        elif text in ("", flag.default) or (text == "None" and "." not in flag.name):
            self.values[flag.name] = flag.default
        elif flag.kind is Kind.PRESENCE:
            self.values[flag.name] = "true"
        else:
            is_plain = isinstance(form := flag.kind.value, re.Pattern) and form.fullmatch(text)
            self.values[flag.name] = text if is_plain else None

    def _hide_flags(self) -> None:
        """Note that unknown flags may stand here, which would override all earlier ones."""
        self.is_complete = False
        # A switch stays, since nobody turns one on only to turn it off again.
        self.values = {
            name: value if name == self._model.name or value in ("true", "") else None
            for name, value in self.values.items()
        }


def _leaves(path: str, value: Any, depth: int = 4) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and value and depth:
        for key, each in value.items():
            yield from _leaves(f"{path}.{key[:64]}", each, depth - 1)
    else:
        yield path, value
