"""What a search has timed so far."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from moetune._kernel.config import Config

Trial = tuple[Config, int]  # with a token count
_AT_FLOOR = 1.02


@dataclass(frozen=True)
class Findings:
    """Rough times by token count, good for choosing finalists only."""

    times: dict[int, dict[Config, float]]
    dropped: dict[Config, str]

    @classmethod
    def empty(cls, tokens: Sequence[int]) -> "Findings":
        return cls({count: {} for count in tokens}, {})

    @property
    def tried(self) -> set[Config]:
        return set(self.dropped).union(*self.times.values())

    def ranking(self, tokens: int) -> list[Config]:
        times = self.times[tokens]
        return sorted(times.keys() - self.dropped.keys(), key=lambda c: (times[c], c))

    def at_floor(self, tokens: int, floors: Mapping[int, float]) -> bool:
        """So near to the hardware's floor that nothing is left to gain."""
        floor = floors.get(tokens, 0) * _AT_FLOOR
        return any(us <= floor for us in self.times[tokens].values())
