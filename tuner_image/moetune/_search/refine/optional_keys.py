"""Tries the keys that are off by default, such as SGLang's USE_TMA, on the best configs."""

from collections.abc import Sequence

from moetune._kernel.config import Extra
from moetune._search.timings import SearchTimings, Trial


class OptionalKeys:
    steps = 1

    def __init__(self, choices: Sequence[Extra]) -> None:
        self._choices = choices

    def trials(self, timings: SearchTimings, step: int) -> list[Trial]:
        best = timings.best().items()
        return [(config.with_extra(each), n) for each in self._choices for n, config in best]
