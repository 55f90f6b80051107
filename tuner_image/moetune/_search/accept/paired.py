"""Decides with one sequential paired test whether a candidate may replace the baseline.

Both are timed on the same held-out routing samples, interleaved, so that the drift of a GPU's clock
cancels. The test is Wald's sequential probability ratio test on the signs of the differences. It
assumes no distribution, so a stalled repetition counts as one loss and no more.

If a candidate's true median speed-up under some routing is at most `NO_WORSE`, it passes with a
probability of at most `ERROR_RATE`. The same holds for one that must be faster, and is not.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import median

from moetune._kernel.benchmark import (
    ROUTING_SAMPLES,
    Benchmarker,
    BenchmarkRequest,
    Failure,
    Outcome,
    Timing,
)
from moetune._kernel.candidate import C, Candidate
from moetune._kernel.config import ByTokens

ERROR_RATE = 0.01
NO_WORSE = 0.995
MIN_SPEEDUP = 1.01  # A smaller gain is not worth a change, however sure it is.
_WIN_RATE = 0.9  # of a good candidate. The test's other hypothesis is a half.
_FUTILE = 0.02  # the likelihood ratio at which the test gives up
_FIRST_SAMPLES = 8  # the fewest that can pass. Each further round doubles the total.


@dataclass
class PairedTest:
    baseline: Candidate
    candidate: Candidate
    tokens: int
    must_be_faster: bool = False
    passed: bool | None = None  # None until it is decided
    speedups: list[float] = field(default_factory=list)  # by sample, over all routings
    failure: Failure | None = None  # of either side
    _by_routing: dict[int, list[float]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.candidate == self.baseline:  # It is as fast, and needs no timing.
            self.passed, self.speedups = not self.must_be_faster, [1]

    @property
    def speedup(self) -> float:
        return median(self.speedups)

    @property
    def request(self) -> BenchmarkRequest:
        """The next round. Its first sample is timed twice, to warm up."""
        done = len(self.speedups)
        samples = range(done + 1, max(2 * done, _FIRST_SAMPLES) + 1)
        configs, repetitions = (self.baseline, self.candidate), 1 + len(samples)
        return BenchmarkRequest(configs, self.tokens, repetitions, (samples[0], *samples))

    def add(self, outcome: Outcome) -> None:
        old, new = outcome.values()
        if isinstance(old, Failure) or isinstance(new, Failure):
            self.failure = next(each for each in outcome.values() if isinstance(each, Failure))
            self.passed = False
            return
        self.speedups += _speedups(old.repetitions, new.repetitions)
        for routing, speedups in enumerate(speedups_by_routing(old, new)):
            self._by_routing.setdefault(routing, []).extend(speedups)
        ratios = [_likelihood_ratio(each, NO_WORSE) for each in self._by_routing.values()]
        ratios += [_likelihood_ratio(self.speedups, 1)] if self.must_be_faster else []
        if min(ratios) >= 1 / ERROR_RATE:
            self.passed = not self.must_be_faster or self.speedup >= MIN_SPEEDUP
        elif min(ratios) <= _FUTILE or len(self.speedups) >= ROUTING_SAMPLES:
            self.passed = False


def run_tests(benchmarker: Benchmarker, tests: Iterable[PairedTest]) -> None:
    """Time more samples for each test, until all are decided."""
    undecided = list(tests)
    while undecided := [test for test in undecided if test.passed is None]:
        outcomes = benchmarker.run([test.request for test in undecided])
        for test, outcome in zip(undecided, outcomes, strict=True):
            test.add(outcome)


def beside(
    benchmarker: Benchmarker, baseline: ByTokens[C], other: ByTokens[C], tokens: Iterable[int]
) -> dict[int, PairedTest]:
    """Test at each of these token counts whether `other` is faster."""
    tests = {n: PairedTest(baseline.at(n), other.at(n), n, must_be_faster=True) for n in tokens}
    run_tests(benchmarker, tests.values())
    return tests


def typical(timing: Timing) -> float:
    """Return the median time, without the first repetition, which only warms up."""
    return median(timing.repetitions[1:])


def speedups_by_routing(old: Timing, new: Timing) -> list[list[float]]:
    return list(map(_speedups, old.by_routing, new.by_routing))


def _speedups(old: Sequence[float], new: Sequence[float]) -> list[float]:
    return [before / after for before, after in zip(old[1:], new[1:], strict=True)]


def _likelihood_ratio(speedups: Sequence[float], bound: float) -> float:
    """Return how much likelier the samples are from a good candidate than from one at the bound."""
    wins = sum(speedup > bound for speedup in speedups)
    return (2 * _WIN_RATE) ** wins * (2 - 2 * _WIN_RATE) ** (len(speedups) - wins)
