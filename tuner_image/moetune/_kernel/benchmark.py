"""Defines how the search asks for timings. Imports only the standard library."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from moetune._kernel.candidate import Candidate, Prepared
from moetune._kernel.setup import BenchmarkSpec, Environment, KernelInfo

ROUTING_SAMPLES = 64  # that a timer keeps of each routing, for held-out benchmarks


@dataclass(frozen=True)
class BenchmarkRequest:
    """Candidates to check and then to time, interleaved, at one token count."""

    configs: tuple[Candidate, ...]
    tokens: int
    repetitions: int
    # The routing sample of each repetition. Without any, all take sample 0, as the search does.
    held_out: tuple[int, ...] = ()

    @property
    def samples(self) -> tuple[int, ...]:
        return self.held_out or (0,) * self.repetitions


@dataclass(frozen=True)
class Timing:
    """Microseconds for one call, by routing and then by repetition."""

    by_routing: tuple[tuple[float, ...], ...]

    @property
    def repetitions(self) -> list[float]:
        """The time of each repetition, as the mean over the routings."""
        return [sum(times) / len(times) for times in zip(*self.by_routing, strict=True)]


@dataclass(frozen=True)
class Failure:
    reason: str


Outcome = dict[Candidate, Timing | Failure]


class Benchmarker(Protocol):
    def run(self, requests: Sequence[BenchmarkRequest]) -> list[Outcome]: ...

    def start(self, requests: Sequence[BenchmarkRequest]) -> Callable[[], list[Outcome]]:
        """Start the requests, and return a function that waits for their outcomes."""
        return partial(self.run, requests)


class ShapeBenchmarker(Benchmarker, Protocol):
    @property
    def environment(self) -> Environment: ...

    def load(self, spec: BenchmarkSpec) -> KernelInfo: ...


class BackendBenchmarker(ShapeBenchmarker, Protocol):
    def ask(self, method: str, *args: object) -> Any:
        """Call a method of the first timer. Return a `Failure` if it raises, crashes or hangs."""

    def prepare(self, backend: str) -> Prepared | Failure:
        """Build a backend's layer for the shape that is loaded, so that candidates can use it."""

    def release(self, backend: str) -> None: ...
