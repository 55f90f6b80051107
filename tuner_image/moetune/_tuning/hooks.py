"""Defines how the tuning of one shape reports, saves its progress and keeps to its time."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from moetune._records.shape_result import ShapeResult
from moetune._search.timings import Timings

CUT_SHORT = "The time limit ended the search early. What it found is verified."
_VALIDATION_SHARE = 1 / 3  # of a search's time, which must still be left after it


@dataclass
class SearchHooks:
    report: Callable[[float, str], None] = lambda fraction, text: None
    # Each search has a name. Triton's is empty.
    resume: Callable[[str, tuple[int, ...]], Timings[Any]] = lambda _, tokens: Timings.empty(tokens)
    save: Callable[[str, Timings[Any]], None] = lambda search, timings: None
    finish: Callable[[ShapeResult], None] = lambda shape_result: None  # after each step
    deadline: float | None = None  # on the monotonic clock
    has_run_out: bool = field(default=False, init=False)

    def has_time(self, spare: float = 0) -> bool:
        """Return whether over `spare` seconds are left. If not, the caller must leave work out."""
        is_over = self.deadline is not None and time.monotonic() + spare >= self.deadline
        self.has_run_out |= is_over
        return not is_over

    def watch(
        self, search: str, timings: Timings[Any], progress: Callable[[], float]
    ) -> Callable[[], bool]:
        """Return a call that saves and reports a search, and tells whether it may go on."""
        started = time.monotonic()

        def go_on() -> bool:
            self.save(search, timings)
            count = sum(map(len, timings.times.values()))
            self.report(progress(), f"{len(timings.tried)} configs tried, {count} timings")
            return self.has_time((time.monotonic() - started) * _VALIDATION_SHARE)

        return go_on
