"""Kernel configs, and which one serves each token count. Imports only the standard library."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import groupby, pairwise
from operator import itemgetter
from typing import Generic, NamedTuple, TypeVar

from moetune._kernel.parameters import KEYS

_C = TypeVar("_C")
Settings = dict[str, int | bool]
Extra = tuple[tuple[str, int | bool], ...]
# The entry of vLLM's `_down` file that makes the down projection use the main config.
DOWN_OFF: Settings = {"USE_TMA": False}
# vLLM's heuristic has its last step at 129 tokens for each expert, and takes under 1,024 experts.
_PROBES = (*range(1, 1024), *range(1024, 2**18, 128))


class Config(NamedTuple):
    """One launch configuration of the kernel. Its first six fields are the table's `KEYS`.

    Zero means that the key is left out, as vLLM's heuristic for weight-only types does with most.
    """

    block_m: int
    block_n: int
    block_k: int
    group_m: int
    warps: int
    stages: int
    # Keys that only some kernels or versions take.
    extra: Extra = ()
    # The down projection's settings, which go in a second file. Empty leaves them to the engine.
    down: Extra = ()

    @classmethod
    def from_settings(cls, settings: Mapping[str, int]) -> "Config":
        extra = sorted((key, value) for key, value in settings.items() if key not in KEYS)
        m, n, k, group, warps, stages = (settings.get(key, 0) for key in KEYS)
        return cls(m, n, k, group, warps, stages, tuple(extra))

    def settings(self) -> Settings:
        return {k: v for k, v in zip(KEYS, self[:6], strict=True) if v} | dict(self.extra)

    def with_extra(self, extra: Extra) -> "Config":
        """Return the config with these further keys added or replaced."""
        return self._replace(extra=tuple(sorted((dict(self.extra) | dict(extra)).items())))

    def with_down(self, down: "Config | None") -> "Config":
        return self._replace(down=tuple(down.settings().items()) if down else ())

    @property
    def down_config(self) -> "Config | None":
        return Config.from_settings(dict(self.down)) if self.down else None

    def __str__(self) -> str:
        tile = f"{self.block_m}x{self.block_n}x{self.block_k}"
        more = "".join(f" {key}={value}" for key, value in self.extra if key != "SPLIT_K")
        if down := self.down_config:
            more += f", down {down._replace(extra=()) if down.block_n else 'the same'}"
        return f"{tile} g{self.group_m} w{self.warps} s{self.stages}{more}"


@dataclass(frozen=True)
class ByTokens(Generic[_C]):
    """A candidate for every token count: each step holds from its count up to the next step's."""

    steps: tuple[tuple[int, _C], ...]

    @classmethod
    def of(cls, steps: Iterable[tuple[int, _C]]) -> "ByTokens[_C]":
        """Build it from ascending steps, of which the first starts at one token."""
        return cls(tuple(next(equal) for _, equal in groupby(steps, key=itemgetter(1))))

    @classmethod
    def always(cls, config: _C) -> "ByTokens[_C]":
        return cls(((1, config),))

    @classmethod
    def nearest(cls, table: Mapping[int, _C]) -> "ByTokens[_C]":
        """Read a file as the engines do: the nearest key wins, and on a tie the lower one."""
        keys = sorted(table)
        return cls.of((nearest_key_range(key, keys)[0], table[key]) for key in keys)

    @classmethod
    def probed(cls, choice: Callable[[int], _C]) -> "ByTokens[_C]":
        """Build it by calling an engine's own lookup at many token counts."""
        steps = [(1, choice(1))]
        for previous, probe in pairwise(_PROBES):
            if choice(probe) != steps[-1][1]:
                steps += [(tokens, choice(tokens)) for tokens in range(previous + 1, probe + 1)]
        return cls.of(steps)

    @property
    def starts(self) -> list[int]:
        return [start for start, _ in self.steps]

    def at(self, tokens: int) -> _C:
        return self.steps[bisect_right(self.starts, tokens) - 1][1]

    def replace(self, first: int, last: int | None, config: _C) -> "ByTokens[_C]":
        return self.splice(first, last, ByTokens.always(config))

    def splice(self, first: int, last: int | None, other: "ByTokens[_C]") -> "ByTokens[_C]":
        """Return a copy that follows `other` from `first` to `last` tokens. None is no end."""
        starts = sorted({*self.starts, *other.starts, first, (last or 0) + 1})
        return self.of((n, (other if first <= n <= (last or n) else self).at(n)) for n in starts)

    def table(self, keys: Iterable[int]) -> dict[int, _C]:
        """Return a file that has these keys, and gives exactly these configs by nearest key."""
        return {key: self.at(key) for key in exact_keys(keys, self.starts)}


ConfigByTokens = ByTokens[Config]


def exact_keys(keys: Iterable[int], starts: Iterable[int]) -> list[int]:
    """Add keys on both sides of every step that does not lie halfway between two keys."""
    chosen, steps = set(keys), set(starts) - {1}
    while True:
        ordered = sorted(chosen)
        if not (missed := steps - {nearest_key_range(key, ordered)[0] for key in ordered}):
            return ordered
        chosen.update(key for start in missed for key in (start - 1, start))


def nearest_key_range(key: int, keys: list[int]) -> tuple[int, int | None]:
    """Return the first and last token count that are nearest to `key` among the sorted `keys`."""
    at = keys.index(key)
    first = (keys[at - 1] + key) // 2 + 1 if at else 1
    return first, (key + keys[at + 1]) // 2 if at + 1 < len(keys) else None
