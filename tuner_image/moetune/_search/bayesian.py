"""Searches by Bayesian optimisation: it times the configs of highest expected improvement.

Compiling costs more than timing, so the search chooses builds. A build is a config compiled for one
specialisation, which several token counts share. It is timed at each of those where it might be the
best. Two batches are under way at a time, so that the CPUs compile one while the GPU times the
other.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from statistics import geometric_mean

import numpy as np

from moetune._kernel.benchmark import Benchmarker
from moetune._kernel.config import Config
from moetune._kernel.setup import KernelInfo
from moetune._kernel.shape import Shape
from moetune._search.pending import PendingBatches
from moetune._search.refine.refinements import Refinement
from moetune._search.space import SEEDS, block_m_bounds
from moetune._search.surrogate import MaternKernel, Posterior
from moetune._search.timings import SearchTimings, Trial

_BATCH, _AT_ONCE = 12, 2
_BUILDS_PER_SPECIALIZATION = 0.15  # as a fraction of the budget, for each but the first
_PATIENCE, _MIN_PROGRESS = 4, 1.001  # The search ends once so many batches have gained less.


def opening_configs(space: Sequence[Config]) -> list[Config]:
    """Return the configs of a space that are most like the seeds."""
    kernel = MaternKernel([*SEEDS, *space])
    nearest = (int(kernel.to(seed)[len(SEEDS) :].argmax()) for seed in range(len(SEEDS)))
    return [space[index] for index in dict.fromkeys(nearest)]


class Search:
    def __init__(
        self,
        benchmarker: Benchmarker,
        shape: Shape,
        kernel_info: KernelInfo,
        space: Sequence[Config],
        timings: SearchTimings,
        *,
        prune: bool,
        given: Mapping[int, Config],
    ) -> None:
        """The search adds to `timings`, and times nothing that is in them already.

        The user's `given` configs are timed at their token counts, also outside the space.
        """
        self._timings, self._kernel_info, self._size = timings, kernel_info, len(space)
        counts = list(timings.times)
        self._given = [*((n, kernel_info.baseline.at(n)) for n in counts), *given.items()]
        if kernel_info.heuristic:
            self._given += [(n, kernel_info.heuristic.at(n)) for n in counts]
        others = [config for _, config in self._given]
        self._configs = list(dict.fromkeys([*space, *others]))
        self._index = {config: index for index, config in enumerate(self._configs)}
        self._kernel = MaternKernel(self._configs)
        # By token count and config: what is still worth timing.
        self._open = np.tile(np.arange(len(self._configs)) < len(space), (len(counts), 1))
        self._specialization = {n: kernel_info.specializations.get(n, 0) for n in counts}
        self._pending = PendingBatches(benchmarker, timings, kernel_info.baseline)
        if prune:
            block_m = np.array([config.block_m for config in self._configs])
            bounds = np.array([block_m_bounds(shape, count) for count in counts])
            self._open &= (block_m >= bounds[:, :1]) & (block_m <= bounds[:, 1:])

    def run(
        self, budget: int, refinements: Iterable[Refinement], go_on: Callable[[], bool]
    ) -> None:
        """Search, and then refine, for as long as `go_on` allows."""
        opening = opening_configs(self._configs[: self._size])
        self._pending.start(self._trials([self._index[config] for config in opening]))
        self._pending.start((config, count) for count, config in self._given)
        for batch in self._batches(budget):
            if not go_on():
                break
            self._pending.start(batch)
        self._pending.run(chain(*refinements), go_on)

    def _batches(self, budget: int) -> Iterator[list[Trial]]:
        builds = int(
            budget * (1 + _BUILDS_PER_SPECIALIZATION * (len({*self._specialization.values()}) - 1))
        )
        best_us = []  # the mean of the best times, before each batch
        # A batch may spend nothing, by timing compiled configs at further token counts.
        for _ in range(builds // _BATCH + 4):
            # A posterior needs at least one timing.
            while len(self._pending) == _AT_ONCE or not all(self._timings.times.values()):
                self._pending.collect()
            best_us.append(geometric_mean(min(t.values()) for t in self._timings.times.values()))
            has_stalled = len(best_us) > _PATIENCE and (
                best_us[-1 - _PATIENCE] < best_us[-1] * _MIN_PROGRESS
            )
            if has_stalled and self._size > budget:
                break
            self._close_done()
            batch = self._next_in_order() if self._size <= budget else self._propose(budget, builds)
            if not batch:
                break
            yield batch

    def _next_in_order(self) -> list[Trial]:
        return self._trials(np.flatnonzero(self._open.any(axis=0))[: 4 * _BATCH].tolist())

    def _trials(self, indices: Sequence[int]) -> list[Trial]:
        rows = list(enumerate(self._timings.times))
        return [(self._configs[i], n) for i in indices for row, n in rows if self._open[row, i]]

    def _propose(self, budget: int, builds: int) -> list[Trial]:
        """Choose the next batch, within a total of `budget` configs and `builds` builds."""
        built = {
            (config, self._specialization[count])
            for count, timed in self._timings.times.items()
            for config in (*timed, *self._pending.configs(count))
        }
        spent = {config for config, _ in built} | self._timings.dropped.keys()
        if (size := min(_BATCH, builds - len(built))) <= 0:
            return []
        counts = list(self._specialization)
        specializations = np.array(list(self._specialization.values()))
        members = np.unique(specializations)[:, None] == specializations
        posteriors = list(map(self._posterior, counts))
        gains = np.array([posterior.expected_improvement() for posterior in posteriors])
        # Decided anew for each batch, since a later timing may show that a roofline is wrong.
        rooflines = self._kernel_info.rooflines
        active = np.array([not self._timings.at_roofline(count, rooflines) for count in counts])
        trials = []
        for _ in range(size):
            if len(spent) >= budget:
                self._open &= np.array([config in spent for config in self._configs])
            gains *= self._open & active[:, None]
            # Squared, so that a large gain at one token count outweighs many slight ones.
            worth = members @ gains**2
            if not worth.any():
                break
            specialization, index = map(int, np.unravel_index(worth.argmax(), worth.shape))
            spent.add(self._configs[index])
            rows = np.flatnonzero(members[specialization] & self._open[:, index] & active)
            best_row = rows[gains[rows, index].argmax()]
            for row in rows:
                if row == best_row or posteriors[row].may_be_best(index):
                    trials.append((self._configs[index], counts[row]))
                    self._open[row, index] = False
                    posteriors[row].add_pending(index)
                    gains[row] = posteriors[row].expected_improvement()
        return trials

    def _posterior(self, count: int) -> Posterior:
        times = self._timings.times[count]
        known = dict.fromkeys(self._timings.dropped, math.inf) | times
        posterior = Posterior(
            self._kernel, {self._index[c]: us for c, us in known.items() if c in self._index}
        )
        for config in self._pending.configs(count):
            posterior.add_pending(self._index[config])
        return posterior

    def _close_done(self) -> None:
        for row, (count, timed) in enumerate(self._timings.times.items()):
            done = (*timed, *self._pending.configs(count), *self._timings.dropped)
            self._open[row, [self._index[c] for c in done if c in self._index]] = False
