"""Spends a small budget of configs where they are most likely to beat the leaders.

Compiling costs more than timing, so the budget counts distinct configs, and each is timed at
every token count where it might lead. Two batches are under way at a time, so that the CPUs
compile one while the GPU times the other and the next is chosen.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from moetune._bench import Bench, Failure, Heat, Outcome, Setup
from moetune._config import Config
from moetune._errors import EngineError
from moetune._search.down import STEPS, down_trials
from moetune._search.findings import Findings, Trial
from moetune._search.space import SEEDS, suitable_heights
from moetune._search.surrogate import Forecast, Similarity
from moetune._shape import Shape

_BATCH, _AT_ONCE = 12, 2
_ROUNDS = 2  # A graph's first replay is slow, and the faster of the two counts.
_AT_FLOOR = 1.02


class Search:
    def __init__(
        self,
        shape: Shape,
        setup: Setup,
        space: Sequence[Config],
        findings: Findings,
        *,
        prune: bool,
    ) -> None:
        """Adds to `findings`, and times nothing that is in them already."""
        self._findings, self._setup, self._size = findings, setup, len(space)
        self._baseline = {count: setup.baseline.at(count) for count in findings.times}
        self._configs = list(dict.fromkeys([*space, *self._baseline.values()]))
        self._index = {config: index for index, config in enumerate(self._configs)}
        self._similarity = Similarity(self._configs)
        # By token count and config: what is still worth timing.
        self._open = np.tile(np.arange(len(self._configs)) < len(space), (len(self._baseline), 1))
        self._under_way: deque[tuple[list[Trial], Callable[[], list[Outcome]]]] = deque()
        if prune:
            heights = np.array([config.block_m for config in self._configs])
            bounds = np.array([suitable_heights(shape, count) for count in self._baseline])
            self._open &= (heights >= bounds[:, :1]) & (heights <= bounds[:, 1:])

    def steps(self, bench: Bench, budget: int) -> Iterator[bool]:
        """Times a batch at each step, and says whether more may follow. Else, `settle`."""
        exhaustive = self._size <= budget
        self._time(bench, self._opening())
        for count, config in self._baseline.items():
            if config not in self._findings.times[count]:
                raise EngineError(
                    f"The engine's own config fails at {count} tokens, so there is nothing to "
                    f"compare with: {self._findings.dropped[config]}"
                )
        # A batch may spend nothing, by timing compiled configs at further token counts.
        for _ in range(budget // _BATCH + 4):
            if len(self._under_way) == _AT_ONCE:
                self._collect()
            spent = self._findings.tried | {config for config, _ in self._pending()}
            left = min(_BATCH, budget - len(spent))
            if not (batch := self._next_in_order() if exhaustive else self._propose(left)):
                break
            yield True
            self._start(bench, batch)
        self.settle()
        if variants := self._variants():
            yield True
            self._time(bench, variants)
        if down := self._setup.down:
            for _ in range(STEPS):
                yield True
                self._time(bench, down_trials(self._findings, down))
        yield False

    def settle(self) -> None:
        """Waits for what is under way, and adds it to the findings."""
        while self._under_way:
            self._collect()

    def _pending(self) -> list[Trial]:
        return [trial for trials, _ in self._under_way for trial in trials]

    def _opening(self) -> list[Trial]:
        """The engine's choices, and the config of the space that is most like each seed."""
        alike = Similarity([*SEEDS, *self._configs[: self._size]])
        seeds = [int(alike.to(seed)[len(SEEDS) :].argmax()) for seed in range(len(SEEDS))]
        return [(config, count) for count, config in self._baseline.items()] + self._trials(seeds)

    def _next_in_order(self) -> list[Trial]:
        return self._trials(np.flatnonzero(self._open.any(axis=0))[: 4 * _BATCH].tolist())

    def _trials(self, indices: Sequence[int]) -> list[Trial]:
        rows = list(enumerate(self._baseline))
        return [(self._configs[i], n) for i in indices for row, n in rows if self._open[row, i]]

    def _variants(self) -> list[Trial]:
        leaders = [(self._findings.ranking(count)[:1], count) for count in self._baseline]
        return [
            (config._replace(extra=extra), count)
            for extra in self._setup.optional_keys
            for best, count in leaders
            for config in best
        ]

    def _propose(self, size: int) -> list[Trial]:
        if size <= 0:
            return []
        forecasts = []
        failed = dict.fromkeys(self._findings.dropped, math.inf)
        for row, (count, times) in enumerate(self._findings.times.items()):
            if min(times.values()) <= self._setup.floors.get(count, 0) * _AT_FLOOR:
                self._open[row] = False
            known = {self._index[c]: us for c, us in (failed | times).items() if c in self._index}
            forecasts.append(Forecast(self._similarity, known))
            for config, _ in (trial for trial in self._pending() if trial[1] == count):
                forecasts[-1].plan(self._index[config])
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

    def _time(self, bench: Bench, trials: list[Trial]) -> None:
        self._start(bench, trials)
        self.settle()

    def _start(self, bench: Bench, trials: list[Trial]) -> None:
        times, dropped = self._findings.times, self._findings.dropped
        new = [(c, n) for c, n in dict.fromkeys(trials) if c not in times[n] and c not in dropped]
        self._under_way.append((new, bench.start([Heat((c,), n, _ROUNDS) for c, n in new])))
        self._close_done()

    def _collect(self) -> None:
        times, dropped = self._findings.times, self._findings.dropped
        trials, outcomes = self._under_way.popleft()
        for (config, count), outcome in zip(trials, outcomes(), strict=True):
            if isinstance(timing := outcome[config], Failure):
                dropped.setdefault(config, timing.reason)
            else:
                times[count][config] = min(timing.rounds)
        self._close_done()

    def _close_done(self) -> None:
        for row, (count, timed) in enumerate(self._findings.times.items()):
            pending = (config for config, tokens in self._pending() if tokens == count)
            done = (*timed, *pending, *self._findings.dropped)
            self._open[row, [self._index[c] for c in done if c in self._index]] = False
