"""Holds all the values that a shell's variables may have at one point of a script.

What else a shell remembers is kept in the same way, under names that no variable can have.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Self

from moetune._planning.command_line import UNKNOWN_FLAGS, unknown

Value = tuple[str, ...] | None  # one text, or several for an array. None if it is not set.
Options = frozenset[Value]
ARGUMENTS, YES = "@", ("yes",)
FUNCTION, READ_ONLY = "function:", "readonly:"
_MAX_VALUES = 8
_SET_BY_THE_SHELL = ("HOME", "HOSTNAME", "PATH", "PWD", "RANDOM", "UID", "USER", "SHLVL", "0")


class TooComplexError(Exception):
    """Reading a container would take too long, or its script cannot be parsed."""


@dataclass
class Budget:
    """The work that is left for one pod, so that no pod delays another's admission."""

    steps: int = 20_000
    characters: int = 2**20

    def spend(self, steps: int = 1, characters: int = 0) -> None:
        self.steps -= steps
        self.characters -= characters
        if self.steps < 0 or self.characters < 0:
            raise TooComplexError


@dataclass(frozen=True)
class Variables:
    values: Mapping[str, Options]
    is_open: bool = False  # Any other variable may be set too, as by `envFrom` or `source`.
    exported: frozenset[str] = frozenset()  # for sure

    @classmethod
    def of(cls, env: Mapping[str, str | None], *, is_open: bool) -> Self:
        every = {name: unknown(name) for name in _SET_BY_THE_SHELL} | dict(env)
        own = {k: Options({None if v is None else (v,)}) for k, v in every.items() if ":" not in k}
        return cls(own, is_open, frozenset(name for name in own if every[name] is not None))

    def options(self, name: str) -> Options:
        if name in self.values:
            return self.values[name]
        other = any_value(name) if name == ARGUMENTS else (unknown(name),)
        return frozenset({other if self.is_open and ":" not in name else None})

    def only(self, name: str) -> Value:
        options = self.options(name)
        return next(iter(options)) if len(options) == 1 else any_value(name)

    def with_value(self, name: str, *options: Value) -> Self:
        new = _few(name, frozenset(options))
        return (
            self if new == self.options(name) else replace(self, values={**self.values, name: new})
        )

    def assigned(self, name: str, *options: Value) -> Self:
        if YES in self.options(READ_ONLY + name):
            raise TooComplexError
        return self.with_value(name, *options)

    def exporting(self, name: str) -> Self:
        return replace(self, exported=self.exported | {name})

    def forgetting(self, names: Iterable[str]) -> Self:
        new = {name: frozenset({any_value(name)}) for name in names}
        values, exported = {**self.values, **new}, self.exported.difference(new)
        return replace(self, values=values, exported=exported) if new else self

    def after_anything(self) -> Self:
        """Return the variables after code that cannot be seen, which may define functions too."""
        kept = {k: v for k, v in self.values.items() if k.startswith((FUNCTION, READ_ONLY, "IFS"))}
        return type(self)(kept | {FUNCTION: frozenset({YES, None})}, is_open=True)

    def of_child(self) -> Self:
        """Return the environment of a process that the shell starts."""
        values = {name: v for name, v in self.values.items() if ":" not in name and name != "IFS"}
        # The image or `set -a` may have exported any other variable.
        unsure = (name for name in values.keys() - self.exported if values[name] != {None})
        return replace(self, values=values).forgetting(unsure)


def any_value(name: str) -> tuple[str]:
    return (UNKNOWN_FLAGS if name == ARGUMENTS else unknown(name, is_computed=True),)


def joined(budget: Budget, *every: Variables | None) -> Variables | None:
    """Return variables that may have any value that they have in one of the states."""
    states = list({id(each): each for each in every if each is not None}.values())
    if len(states) < 2:
        return states[0] if states else None
    budget.spend(sum(len(each.values) for each in states) // 12)
    values = {}
    for name in {name for each in states for name in each.values}:
        values[name] = _few(name, Options().union(*(each.options(name) for each in states)))
    exported = frozenset.intersection(*(each.exported for each in states))
    return Variables(values, any(each.is_open for each in states), exported)


def _few(name: str, options: Options) -> Options:
    is_any = len(options) > _MAX_VALUES or (any_value(name) in options and ":" not in name)
    return frozenset({any_value(name)}) if is_any else options
