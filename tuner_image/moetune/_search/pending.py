"""The batches that a bench is working on. Their outcomes go into the findings."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping

from moetune._base.errors import EngineError
from moetune._kernel.benchmark import Bench, Failure, Heat, Outcome
from moetune._kernel.config import Config
from moetune._search.timings import Findings, Trial

_ROUNDS = 2  # A graph's first replay is slow, and the faster of the two counts.


class Backlog:
    def __init__(self, bench: Bench, findings: Findings, baseline: Mapping[int, Config]) -> None:
        self._bench, self._findings, self._baseline = bench, findings, baseline
        self._batches: deque[tuple[list[Trial], Callable[[], list[Outcome]]]] = deque()

    def __len__(self) -> int:
        return len(self._batches)

    def configs(self, tokens: int) -> list[Config]:
        return [c for trials, _ in self._batches for c, count in trials if count == tokens]

    def start(self, trials: Iterable[Trial]) -> None:
        """Those that are new."""
        times, dropped = self._findings.times, self._findings.dropped
        seen = {count: {*timed, *self.configs(count)} for count, timed in times.items()}
        new = [
            (config, count)
            for config, count in dict.fromkeys(trials)
            if config not in seen[count]
            if config not in dropped or config == self._baseline[count]
        ]
        self._batches.append((new, self._bench.start([Heat((c,), n, _ROUNDS) for c, n in new])))

    def collect(self) -> None:
        """Waits for the oldest batch."""
        trials, outcomes = self._batches.popleft()
        for (config, count), outcome in zip(trials, outcomes(), strict=True):
            if not isinstance(timing := outcome[config], Failure):
                self._findings.times[count][config] = min(timing.rounds)
            elif config == self._baseline[count]:
                raise EngineError(
                    f"The engine's own config fails at {count} tokens, so there is nothing to "
                    f"compare with: {timing.reason}"
                )
            else:
                self._findings.dropped.setdefault(config, timing.reason)

    def settle(self) -> None:
        while self._batches:
            self.collect()
