"""Spends a small budget of configs where they are most likely to beat the leaders.

Compiling costs more than timing, so the search chooses builds: a config, compiled for one family
of token counts. It is timed at each of those where it might lead. Two batches are under way at a
time, so that the CPUs compile one while the GPU times the other and the next is chosen.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from moetune._kernel.benchmark import Bench
from moetune._kernel.config import Config
from moetune._kernel.setup import Setup
from moetune._kernel.shape import Shape
from moetune._search.pending import Backlog
from moetune._search.refine import small_tiles
from moetune._search.refine.apart import apart_trials
from moetune._search.refine.down_projection import STEPS, down_trials
from moetune._search.space import SEEDS, suitable_heights
from moetune._search.surrogate import Forecast, Similarity
from moetune._search.timings import Findings, Trial

_BATCH, _AT_ONCE = 12, 2
_BUILDS_PER_FAMILY = 0.15  # of the budget, for each but the first


class Search:
    def __init__(
        self,
        bench: Bench,
        shape: Shape,
        setup: Setup,
        space: Sequence[Config],
        findings: Findings,
        *,
        prune: bool,
        guests: Mapping[int, Config] | None = None,
    ) -> None:
        """Adds to `findings`, and times nothing that is in them already.

        `guests` are timed at their token counts, whether or not they are in the space.
        """
        self._findings, self._setup, self._size = findings, setup, len(space)
        self._shape = shape
        self._baseline = {count: setup.baseline.at(count) for count in findings.times}
        self._given = [*self._baseline.items(), *(guests or {}).items()]
        if setup.heuristic:
            self._given += [(count, setup.heuristic.at(count)) for count in findings.times]
        others = [config for _, config in self._given]
        self._configs = list(dict.fromkeys([*space, *others]))
        self._index = {config: index for index, config in enumerate(self._configs)}
        self._similarity = Similarity(self._configs)
        # By token count and config: what is still worth timing.
        self._open = np.tile(np.arange(len(self._configs)) < len(space), (len(self._baseline), 1))
        self._family = {count: setup.families.get(count, 0) for count in self._baseline}
        self._backlog = Backlog(bench, findings, self._baseline)
        if prune:
            heights = np.array([config.block_m for config in self._configs])
            bounds = np.array([suitable_heights(shape, count) for count in self._baseline])
            self._open &= (heights >= bounds[:, :1]) & (heights <= bounds[:, 1:])

    def run(self, budget: int, go_on: Callable[[], bool]) -> bool:
        """Asks `go_on` before each batch but the opening. False if that ended the search."""
        self._backlog.start(self._seeds())
        self._backlog.start((config, count) for count, config in self._given)
        finished = True
        for batch in self._batches(budget):
            if not (finished := go_on()):
                break
            self._backlog.start(batch)
        self._backlog.settle()
        return finished

    def _batches(self, budget: int) -> Iterator[list[Trial]]:
        builds = int(budget * (1 + _BUILDS_PER_FAMILY * (len({*self._family.values()}) - 1)))
        # A batch may spend nothing, by timing compiled configs at further token counts.
        for _ in range(builds // _BATCH + 4):
            # A forecast needs one timing at least.
            while len(self._backlog) == _AT_ONCE or not all(self._findings.times.values()):
                self._backlog.collect()
            self._close_done()
            batch = self._next_in_order() if self._size <= budget else self._propose(budget, builds)
            if not batch:
                break
            yield batch
        yield from self._refinements()

    def _refinements(self) -> Iterator[list[Trial]]:
        """Of the leaders, on top of the budget."""
        self._backlog.settle()
        if borrowed := self._borrowed():
            yield borrowed
            self._backlog.settle()
        if lowest := self._setup.low_tile:
            space = self._configs[: self._size]
            walk = small_tiles.SmallBlocks(self._shape, space, lowest, self._setup.floors)
            for step in range(small_tiles.STEPS):
                yield walk.trials(self._findings, step)
                self._backlog.settle()
        if variants := self._variants():
            yield variants
        if down := self._setup.down:
            for _ in range(STEPS):
                self._backlog.settle()
                if down.apart:
                    yield apart_trials(self._findings, down, self._shape, self._setup.floors)
                else:
                    yield down_trials(self._findings, down)

    def _seeds(self) -> list[Trial]:
        """The config of the space that is most like each seed."""
        alike = Similarity([*SEEDS, *self._configs[: self._size]])
        seeds = [int(alike.to(seed)[len(SEEDS) :].argmax()) for seed in range(len(SEEDS))]
        return self._trials(seeds)

    def _next_in_order(self) -> list[Trial]:
        return self._trials(np.flatnonzero(self._open.any(axis=0))[: 4 * _BATCH].tolist())

    def _trials(self, indices: Sequence[int]) -> list[Trial]:
        rows = list(enumerate(self._baseline))
        return [(self._configs[i], n) for i in indices for row, n in rows if self._open[row, i]]

    def _borrowed(self) -> list[Trial]:
        """Each leader, wherever a tile as high leads. A forecast knows only its own token count."""
        self._close_done()
        leaders = {n: c for n in self._baseline for c in self._findings.ranking(n)[:1]}
        indices = [self._index[c] for c in dict.fromkeys(leaders.values()) if c in self._index]
        return [
            (config, count)
            for config, count in self._trials(indices)
            if count in leaders and config.block_m == leaders[count].block_m
        ]

    def _variants(self) -> list[Trial]:
        leaders = [(self._findings.ranking(count)[:1], count) for count in self._baseline]
        return [
            (config._replace(extra=extra), count)
            for extra in self._setup.optional_keys
            for best, count in leaders
            for config in best
        ]

    def _propose(self, budget: int, builds: int) -> list[Trial]:
        """A batch that stays within so many configs, and so many builds."""
        built = {
            (config, self._family[count])
            for count, timed in self._findings.times.items()
            for config in (*timed, *self._backlog.configs(count))
        }
        spent = {config for config, _ in built} | self._findings.dropped.keys()
        if (size := min(_BATCH, builds - len(built))) <= 0:
            return []
        counts, families = list(self._family), np.array(list(self._family.values()))
        members = np.unique(families)[:, None] == families
        forecasts = [self._forecast(row, count) for row, count in enumerate(counts)]
        gains = np.array([forecast.expected_gain() for forecast in forecasts])
        trials = []
        for _ in range(size):
            if len(spent) >= budget:
                self._open &= np.array([config in spent for config in self._configs])
            gains *= self._open
            # Squared, so that a large gain at one token count outweighs many slight ones.
            worth = members @ gains**2
            if not worth.any():
                break
            family, index = map(int, np.unravel_index(worth.argmax(), worth.shape))
            spent.add(self._configs[index])
            rows = np.flatnonzero(members[family] & self._open[:, index])
            best_row = rows[gains[rows, index].argmax()]
            for row in rows:
                if row == best_row or forecasts[row].may_lead(index):
                    trials.append((self._configs[index], counts[row]))
                    self._open[row, index] = False
                    forecasts[row].plan(index)
                    gains[row] = forecasts[row].expected_gain()
        return trials

    def _forecast(self, row: int, count: int) -> Forecast:
        times = self._findings.times[count]
        if self._findings.at_floor(count, self._setup.floors):
            self._open[row] = False
        known = dict.fromkeys(self._findings.dropped, math.inf) | times
        forecast = Forecast(
            self._similarity, {self._index[c]: us for c, us in known.items() if c in self._index}
        )
        for config in self._backlog.configs(count):
            forecast.plan(self._index[config])
        return forecast

    def _close_done(self) -> None:
        for row, (count, timed) in enumerate(self._findings.times.items()):
            done = (*timed, *self._backlog.configs(count), *self._findings.dropped)
            self._open[row, [self._index[c] for c in done if c in self._index]] = False
