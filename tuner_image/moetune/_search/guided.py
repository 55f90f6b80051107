"""Spends a small budget of configs where they are most likely to beat the leaders.

Compiling costs more than timing, so the budget counts distinct configs, and each is timed at
every token count where it might lead.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from moetune._bench import Bench, Failure, Heat
from moetune._config import Config, Schedule
from moetune._errors import EngineError
from moetune._search.space import SEEDS, suitable_heights
from moetune._search.surrogate import Forecast, Similarity
from moetune._shape import Shape

BUDGET = 144
_BATCH = 16
_ROUNDS = 2  # A graph's first replay is slow, and the faster of the two counts.
_Trial = tuple[Config, int]


@dataclass(frozen=True)
class Findings:
    """Rough times by token count, good for choosing finalists only."""

    times: dict[int, dict[Config, float]]
    dropped: dict[Config, str]

    @property
    def tried(self) -> set[Config]:
        return set(self.dropped).union(*self.times.values())

    def ranking(self, tokens: int) -> list[Config]:
        times = self.times[tokens]
        return sorted(times.keys() - self.dropped.keys(), key=lambda c: (times[c], c))


class Search:
    def __init__(
        self, shape: Shape, tokens: Sequence[int], baseline: Schedule, space: Sequence[Config]
    ) -> None:
        self._baseline = {count: baseline.at(count) for count in tokens}
        self._configs = list(dict.fromkeys([*space, *self._baseline.values()]))
        self._index = {config: index for index, config in enumerate(self._configs)}
        self._similarity = Similarity(self._configs)
        self._findings = Findings({count: {} for count in tokens}, {})
        heights = np.array([config.block_m for config in self._configs])
        bounds = np.array([suitable_heights(shape, count) for count in tokens])
        # By token count and config: what is still worth timing.
        self._open = (heights >= bounds[:, :1]) & (heights <= bounds[:, 1:])

    def run(
        self, bench: Bench, on_progress: Callable[[int], None], budget: int = BUDGET
    ) -> Findings:
        self._time(bench, self._opening())
        for count, config in self._baseline.items():
            if config not in self._findings.times[count]:
                raise EngineError(
                    f"The engine's own config fails at {count} tokens, so there is nothing to "
                    f"compare with: {self._findings.dropped[config]}"
                )
        # A batch may spend nothing, by timing compiled configs at further token counts.
        for _ in range(budget // _BATCH + 2):
            tried = len(self._findings.tried)
            on_progress(tried)
            if tried >= budget or not (batch := self._propose(min(_BATCH, budget - tried))):
                break
            self._time(bench, batch)
        return self._findings

    def _opening(self) -> list[_Trial]:
        """The engine's choices, and the config of the space that is most like each seed."""
        alike = Similarity([*SEEDS, *self._configs])
        seeds = [int(alike.to(seed)[len(SEEDS) :].argmax()) for seed in range(len(SEEDS))]
        trials = [(config, count) for count, config in self._baseline.items()]
        trials += [
            (self._configs[index], count)
            for index in seeds
            for row, count in enumerate(self._baseline)
            if self._open[row, index]
        ]
        return list(dict.fromkeys(trials))

    def _propose(self, size: int) -> list[_Trial]:
        failed = {self._index[config]: math.inf for config in self._findings.dropped}
        forecasts = [
            Forecast(self._similarity, failed | {self._index[c]: us for c, us in times.items()})
            for times in self._findings.times.values()
        ]
        gains = np.array([forecast.expected_gain() for forecast in forecasts]) * self._open
        trials = []
        for _ in range(size):
            # Squared, so that a large gain at one token count outweighs many slight ones.
            index = int((gains**2).sum(axis=0).argmax())
            if not gains[:, index].any():
                break
            best_row = gains[:, index].argmax()
            for row, (count, forecast) in enumerate(zip(self._baseline, forecasts, strict=True)):
                if self._open[row, index] and (row == best_row or forecast.may_lead(index)):
                    trials.append((self._configs[index], count))
                    self._open[row, index] = False
                    forecast.plan(index)
                    gains[row] = forecast.expected_gain() * self._open[row]
        return trials

    def _time(self, bench: Bench, trials: list[_Trial]) -> None:
        outcomes = bench.run([Heat((config,), count, _ROUNDS) for config, count in trials])
        rows = list(self._baseline)
        for (config, count), outcome in zip(trials, outcomes, strict=True):
            self._open[rows.index(count), self._index[config]] = False
            if isinstance(timing := outcome[config], Failure):
                self._findings.dropped.setdefault(config, timing.reason)
                self._open[:, self._index[config]] = False
            else:
                self._findings.times[count][config] = min(timing.rounds)
