"""Defines how the tuning of one shape reports, saves its progress and keeps to its time."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from moetune._records.shape_result import ShapeResult
from moetune._search.timings import Timings

CUT_SHORT = "The time limit ended the search early. What it found is verified."
_SEARCH_FRACTION = 0.75  # of the time that is left. The rest is for validation.


@dataclass(frozen=True)
class SearchHooks:
    report: Callable[[float, str], None] = lambda fraction, text: None
    # Each search has a name. Triton's is empty.
    resume: Callable[[str, tuple[int, ...]], Timings[Any]] = lambda _, tokens: Timings.empty(tokens)
    save: Callable[[str, Timings[Any]], None] = lambda search, timings: None
    finish: Callable[[ShapeResult], None] = lambda shape_result: None  # after each step
    deadline: float | None = None  # on the monotonic clock

    def has_time(self) -> bool:
        return self.deadline is None or time.monotonic() < self.deadline

    def watch(
        self, search: str, timings: Timings[Any], progress: Callable[[], float]
    ) -> Callable[[], bool]:
        """Return a call that saves and reports a search, and tells whether it may go on."""
        started = time.monotonic()

        def go_on() -> bool:
            self.save(search, timings)
            count = sum(map(len, timings.times.values()))
            self.report(progress(), f"{len(timings.tried)} configs tried, {count} timings")
            spent = (time.monotonic() - started) / _SEARCH_FRACTION
            return self.deadline is None or started + spent < self.deadline

        return go_on
