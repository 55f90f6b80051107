"""What a search has timed so far."""

from collections.abc import Sequence
from dataclasses import dataclass

from moetune._config import Config

Trial = tuple[Config, int]  # with a token count
AT_FLOOR = 1.02  # This near to the hardware's floor, a token count has nothing left to gain.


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
