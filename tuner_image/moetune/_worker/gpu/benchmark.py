"""Runs a benchmark on an engine's kernel: checks each config's output, and then times them."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from triton.runtime.errors import OutOfResources

from moetune._base.errors import summary
from moetune._kernel.benchmark import BenchmarkRequest, Failure, Outcome, Timing
from moetune._kernel.candidate import Candidate
from moetune._worker.gpu.graph_timer import GraphTimer, TimedGraph
from moetune._worker.gpu.workload import Batch, sample


class KernelCall(Protocol):
    def __call__(self, config: Any, batch: Batch, copy: int = 0) -> Any: ...

    def poison(self, tokens: int) -> None:
        """Spoil the scratch buffers, where the last config's right answer may still lie."""


class Reference(Protocol):
    batch: Batch
    tolerance: float

    def error(self, output: Any) -> float:
        """Return the relative error of an output for the first tokens of `batch`."""


class KernelBenchmark:
    def __init__(
        self,
        routings: Sequence[Sequence[Batch]],
        experts: KernelCall,
        reference: Reference,
        graph_timer: GraphTimer,
        copies: int = 1,
    ) -> None:
        self._routings, self._experts, self._reference = routings, experts, reference
        self._graph_timer, self._copies = graph_timer, copies

    def launch(self, candidate: Candidate, tokens: int) -> Any:
        return self._launch(candidate, self._reference.batch.head(tokens), 0)

    def run(self, request: BenchmarkRequest) -> Outcome:
        checks = {config: self._check(config, request.tokens) for config in request.configs}
        outcome: Outcome = {config: failure for config, failure in checks.items() if failure}
        correct = [config for config in request.configs if config not in outcome]
        routings = [
            [sample(each, request.tokens, index) for index in request.samples]
            for each in self._routings
        ]
        # As in a server, one graph serves every routing. Capturing is most of a benchmark's cost.
        slots = [self._slot(batch) for batch in routings[0][0]]
        graphs = [self._graph_timer.capture(partial(self._call, each, slots)) for each in correct]
        timed = [
            TimedGraph(graph, partial(_route, slots, iter(samples)))
            for samples in routings
            for graph in graphs
        ]
        times_us = [
            tuple(us / len(slots) for us in repetitions)
            for repetitions in self._graph_timer.time_interleaved(timed, request.repetitions)
        ]
        for index, config in enumerate(correct):
            outcome[config] = Timing(tuple(times_us[index :: len(correct)]))
        return outcome

    def batches(self, tokens: int) -> list[Batch]:
        """Return the batches that the search's benchmarks run on."""
        return [batch for each in self._routings for batch in sample(each, tokens)]

    def _slot(self, batch: Batch) -> Batch:
        return batch.slot()

    def _launch(self, candidate: Candidate, batch: Batch, copy: int) -> Any:
        return self._experts(candidate, batch, copy)

    def _call(self, candidate: Candidate, batches: list[Batch]) -> None:
        for index, batch in enumerate(batches):
            self._launch(candidate, batch, index % self._copies)

    def _check(self, candidate: Candidate, tokens: int) -> Failure | None:
        self._experts.poison(tokens)
        try:
            error, tolerance = self._error(candidate, tokens)
        except OutOfResources as problem:  # Only the compiler knows what a config needs.
            return Failure(f"too large for the GPU's {problem.name}: {summary(problem)}")
        except Exception as problem:
            torch.cuda.synchronize()  # Raises in turn if the CUDA context is lost.
            return Failure(f"failed to launch with {summary(problem)}")
        if error > tolerance:
            return Failure(f"wrong output: off by {error:.0%} at {tokens} tokens")
        return None

    def _error(self, candidate: Candidate, tokens: int) -> tuple[float, float]:
        """Return the error of the candidate's output, and the most that its rounding explains."""
        return self._reference.error(self.launch(candidate, tokens)), self._reference.tolerance


def _route(slots: list[Batch], samples: Iterator[list[Batch]]) -> None:
    for slot, batch in zip(slots, next(samples), strict=True):
        slot.follow(batch)
