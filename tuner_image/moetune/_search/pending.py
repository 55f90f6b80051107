"""Tracks the batches that are being timed, and puts their outcomes into the search's timings."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Generic

from moetune._base.errors import EngineError
from moetune._kernel.benchmark import Benchmarker, BenchmarkRequest, Failure, Outcome
from moetune._kernel.candidate import C
from moetune._kernel.config import ByTokens
from moetune._search.timings import Timings

_REPETITIONS = 2  # A graph's first replay is slow, and the faster of the two counts.


class PendingBatches(Generic[C]):
    def __init__(
        self, benchmarker: Benchmarker, timings: Timings[C], baseline: ByTokens[C]
    ) -> None:
        self._benchmarker, self._timings, self._baseline = benchmarker, timings, baseline
        self._batches: deque[tuple[list[tuple[C, int]], Callable[[], list[Outcome]]]] = deque()

    def __len__(self) -> int:
        return len(self._batches)

    def configs(self, tokens: int) -> list[C]:
        return [c for trials, _ in self._batches for c, count in trials if count == tokens]

    def run(
        self, batches: Iterable[Sequence[tuple[C, int]]], go_on: Callable[[], bool] = lambda: True
    ) -> None:
        """Time the baseline, and then the batches for as long as `go_on` allows.

        Each batch is in the timings before the next is asked for, so a generator can search.
        """
        self.start((self._baseline.at(count), count) for count in self._timings.times)
        self.drain()
        for batch in filter(None, batches):
            if not go_on():
                return
            self.start(batch)
            self.drain()

    def start(self, trials: Iterable[tuple[C, int]]) -> None:
        """Submit the trials that are not yet timed, pending or dropped."""
        times, dropped = self._timings.times, self._timings.dropped
        seen = {count: {*timed, *self.configs(count)} for count, timed in times.items()}
        new = [
            (config, count)
            for config, count in dict.fromkeys(trials)
            if config not in seen[count]
            if config not in dropped or config == self._baseline.at(count)
        ]
        requests = [BenchmarkRequest((config,), count, _REPETITIONS) for config, count in new]
        self._batches.append((new, self._benchmarker.start(requests)))

    def collect(self) -> None:
        """Wait for the oldest batch, and record its outcomes."""
        trials, outcomes = self._batches.popleft()
        for (config, count), outcome in zip(trials, outcomes(), strict=True):
            if not isinstance(timing := outcome[config], Failure):
                self._timings.times[count][config] = min(timing.repetitions)
            elif config == self._baseline.at(count):
                raise EngineError(
                    f"The engine's own config fails at {count} tokens, so there is nothing to "
                    f"compare with: {timing.reason}"
                )
            else:
                self._timings.dropped.setdefault(config, timing.reason)

    def drain(self) -> None:
        while self._batches:
            self.collect()
