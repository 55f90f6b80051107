"""What the search asks of whatever does the timing. Imports only the standard library."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from moetune._kernel.config import Config
from moetune._kernel.setup import Environment, Load, Setup

FRESH_ROUNDS = 10
DRAWS = 64  # of routings that a timer keeps for fresh heats


@dataclass(frozen=True)
class Heat:
    """Configs to check and then time in turns, at one token count."""

    configs: tuple[Config, ...]
    tokens: int
    rounds: int
    fresh: bool = False  # each round on other routings, on which no choice has been made
    draws: tuple[int, ...] = ()  # for a fresh heat's rounds, from 1. By default they count up.

    @property
    def draw_by_round(self) -> tuple[int, ...]:
        """Draw 0 is the search's."""
        if not self.fresh:
            return (0,) * self.rounds
        return self.draws or tuple(1 + lap % DRAWS for lap in range(self.rounds))


@dataclass(frozen=True)
class Timing:
    """Microseconds for one call, by routing and then by round."""

    by_routing: tuple[tuple[float, ...], ...]

    @property
    def rounds(self) -> list[float]:
        return [sum(times) / len(times) for times in zip(*self.by_routing, strict=True)]


@dataclass(frozen=True)
class Failure:
    reason: str


Outcome = dict[Config, Timing | Failure]


class Bench(Protocol):
    def run(self, heats: Sequence[Heat]) -> list[Outcome]: ...

    def start(self, heats: Sequence[Heat]) -> Callable[[], list[Outcome]]:
        """Returns what waits for the outcomes. A bench that can, works on them meanwhile."""
        return partial(self.run, heats)


class ShapeBench(Bench, Protocol):
    @property
    def environment(self) -> Environment: ...

    def load(self, load: Load) -> Setup: ...


class AskingBench(ShapeBench, Protocol):
    def ask(self, method: str, *args: object) -> Any:
        """Calls the first timer's method. A `Failure` if it refuses, crashes or hangs."""
