"""Runs a heat on an engine's kernel: checks each config's output, then times them in turns."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Protocol

import torch

from moetune._base.errors import summary
from moetune._kernel.benchmark import Failure, Heat, Outcome, Timing
from moetune._kernel.config import Config
from moetune._worker.gpu.graph_timer import Runner, Stopwatch
from moetune._worker.gpu.workload import Batch, sample, sample_all


class Experts(Protocol):
    def __call__(self, config: Config, batch: Batch, copy: int = 0) -> Any: ...

    def poison(self, tokens: int) -> None:
        """Spoil the scratch buffers, where the last config's right answer may still lie."""


class Truth(Protocol):
    batch: Batch
    tolerance: float

    def error(self, output: Any) -> float:
        """Of the output for the first tokens of `batch`."""


class Racer:
    def __init__(
        self,
        routings: Sequence[Sequence[Batch]],
        experts: Experts,
        reference: Truth,
        stopwatch: Stopwatch,
        copies: int = 1,
    ) -> None:
        self._routings, self._experts, self._reference = routings, experts, reference
        self._stopwatch, self._copies = stopwatch, copies

    def launch(self, config: Config, tokens: int) -> Any:
        return self._experts(config, self._reference.batch.head(tokens))

    def run(self, heat: Heat) -> Outcome:
        checks = {config: self._check(config, heat.tokens) for config in heat.configs}
        outcome: Outcome = {config: failure for config, failure in checks.items() if failure}
        runners = [config for config in heat.configs if config not in outcome]
        draws = heat.draw_by_round
        routings = [[sample(each, heat.tokens, draw) for draw in draws] for each in self._routings]
        # As in a server, one graph serves every routing. Capturing is most of a heat's cost.
        slots = [batch.slot() for batch in routings[0][0]]
        graphs = [self._stopwatch.capture(partial(self._call, config, slots)) for config in runners]
        entrants = [
            Runner(graph, partial(_route, slots, iter(samples)))
            for samples in routings
            for graph in graphs
        ]
        laps = [
            tuple(us / len(slots) for us in lap)
            for lap in self._stopwatch.race(entrants, heat.rounds)
        ]
        for index, config in enumerate(runners):
            outcome[config] = Timing(tuple(laps[index :: len(runners)]))
        return outcome

    def batches(self, tokens: int) -> list[Batch]:
        """All that a heat runs on, unless it is fresh."""
        return sample_all(self._routings, tokens)

    def _call(self, config: Config, batches: list[Batch]) -> None:
        for index, batch in enumerate(batches):
            self._experts(config, batch, index % self._copies)

    def _check(self, config: Config, tokens: int) -> Failure | None:
        self._experts.poison(tokens)
        try:
            error = self._reference.error(self.launch(config, tokens))
        except Exception as problem:
            torch.cuda.synchronize()  # Raises in turn if the CUDA context is lost.
            return Failure(f"failed to launch: {summary(problem)}")
        return wrong_output(self._reference, error, tokens)


def wrong_output(truth: Truth, error: float, tokens: int) -> Failure | None:
    if error > truth.tolerance:
        return Failure(f"wrong output: off by {error:.0%} at {tokens} tokens")
    return None


def _route(slots: list[Batch], samples: Iterator[list[Batch]]) -> None:
    for slot, batch in zip(slots, next(samples), strict=True):
        slot.follow(batch)
