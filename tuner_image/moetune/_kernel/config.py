"""Kernel configs, and which one serves each token count. Imports only the standard library."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from operator import itemgetter
from typing import NamedTuple

KEYS = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages")
MMA_ROWS = 16  # Triton pads a lower tile to this. Its older versions refuse one.
LOWEST_TILE = 4  # that the search tries, and so that a user may ask for
Settings = dict[str, int | bool]
Extra = tuple[tuple[str, int | bool], ...]
# As a down projection's config: the main one serves. It is how vLLM's `_down` file says so.
DOWN_OFF: Settings = {"USE_TMA": False}
# vLLM's heuristic has its last step at 129 tokens for each expert, and takes under 1,024 experts.
_PROBES = (*range(1, 1024), *range(1024, 2**18, 128))


class Config(NamedTuple):
    """Zero is a key left out, as vLLM's heuristic for weight-only types does with most."""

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
class Schedule:
    """A config for every token count: each step holds from its count up to the next step's."""

    steps: tuple[tuple[int, Config], ...]

    @classmethod
    def of(cls, steps: Iterable[tuple[int, Config]]) -> "Schedule":
        """From ascending steps, of which the first starts at one token."""
        return cls(tuple(next(equal) for _, equal in groupby(steps, key=itemgetter(1))))

    @classmethod
    def nearest(cls, table: Mapping[int, Config]) -> "Schedule":
        """What an engine makes of a file: the nearest key wins, and the lower of two as near."""
        keys = sorted(table)
        return cls.of((cell(key, keys)[0], table[key]) for key in keys)

    @classmethod
    def probed(cls, choice: Callable[[int], Config]) -> "Schedule":
        """From an engine's own lookup, by token count."""
        steps = [(1, choice(1))]
        for previous, probe in pairwise(_PROBES):
            if choice(probe) != steps[-1][1]:
                steps += [(tokens, choice(tokens)) for tokens in range(previous + 1, probe + 1)]
        return cls.of(steps)

    @property
    def starts(self) -> list[int]:
        return [start for start, _ in self.steps]

    def at(self, tokens: int) -> Config:
        return self.steps[bisect_right(self.starts, tokens) - 1][1]

    def replace(self, first: int, last: int | None, config: Config) -> "Schedule":
        """With `config` from `first` to `last` tokens; None is no end."""
        steps = [step for step in self.steps if step[0] < first] + [(first, config)]
        if last is not None:
            steps.append((last + 1, self.at(last + 1)))
            steps += [step for step in self.steps if step[0] > last + 1]
        return Schedule.of(steps)

    def table(self, keys: Iterable[int]) -> dict[int, Config]:
        """A file with these keys that gives exactly this schedule under nearest-key lookup."""
        return {key: self.at(key) for key in exact_keys(keys, self.starts)}


def exact_keys(keys: Iterable[int], starts: Iterable[int]) -> list[int]:
    """With a key on each side of every step that does not lie halfway between two."""
    chosen, steps = set(keys), set(starts) - {1}
    while True:
        ordered = sorted(chosen)
        if not (missed := steps - {cell(key, ordered)[0] for key in ordered}):
            return ordered
        chosen.update(key for start in missed for key in (start - 1, start))


def neighbours_on(axis: Sequence[int], value: int) -> list[int]:
    return [n for n in axis if n < value][-1:] + [n for n in axis if n > value][:1]


def cell(key: int, keys: list[int]) -> tuple[int, int | None]:
    """The first and last token count that are nearer to `key` than to the other sorted `keys`."""
    at = keys.index(key)
    first = (keys[at - 1] + key) // 2 + 1 if at else 1
    return first, (key + keys[at + 1]) // 2 if at + 1 < len(keys) else None
