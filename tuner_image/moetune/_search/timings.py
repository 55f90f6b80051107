"""Holds the timings that a search has gathered."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Generic

from moetune._kernel.candidate import C
from moetune._kernel.config import Config

Trial = tuple[Config, int]  # with a token count
_AT_ROOFLINE = 1.02


@dataclass(frozen=True)
class Timings(Generic[C]):
    """Rough times by token count, good for choosing finalists only."""

    times: dict[int, dict[C, float]]
    dropped: dict[C, str]

    @classmethod
    def empty(cls, tokens: Sequence[int]) -> "Timings[C]":
        return cls({count: {} for count in tokens}, {})

    @property
    def tried(self) -> set[C]:
        return set(self.dropped).union(*self.times.values())

    def ranking(self, tokens: int) -> list[C]:
        times = self.times[tokens]
        return sorted(
            times.keys() - self.dropped.keys(), key=lambda c: (times[c], isinstance(c, Config), c)
        )

    def best(self) -> dict[int, C]:
        """Return the fastest config of each token count that has one."""
        return {tokens: config for tokens in self.times for config in self.ranking(tokens)[:1]}

    def at_roofline(self, tokens: int, rooflines: Mapping[int, float]) -> bool:
        """Return whether some config is so near the roofline that nothing is left to gain.

        All rooflines come from the same two rates. So once any is beaten, none is trusted.
        """
        limit = rooflines.get(tokens, 0) * _AT_ROOFLINE
        is_near = any(us <= limit for us in self.times[tokens].values())
        return is_near and not any(self.beats(count, us) for count, us in rooflines.items())

    def beats(self, tokens: int, us: float) -> bool:
        """Return whether some config has taken less time than this."""
        return min(self.times.get(tokens, {}).values(), default=us) < us


SearchTimings = Timings[Config]
