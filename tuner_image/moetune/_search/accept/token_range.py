"""Validates a config at one token count, and finds the range around it where it is no slower.

Time grows in jumps, as tiles overflow and the GPU needs another wave of blocks, and each config
jumps at other token counts. So a config that is ahead at both ends of a range can lose within it.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from moetune._kernel.benchmark import HELD_OUT_REPETITIONS, Benchmarker, BenchmarkRequest
from moetune._kernel.config import Config, ConfigByTokens
from moetune._search.accept.paired import (
    PairedTiming,
    is_faster,
    is_non_inferior,
    paired_timing,
    slower_on_a_sample,
    time_ratio,
)
from moetune._search.timings import Trial

_STRIDE = 16  # Probes lie at most a sixteenth of the token count apart.


class RangeCandidate(NamedTuple):
    """A config that would serve from `first` to `last` tokens, and must be faster at `tokens`."""

    config: Config
    tokens: int
    first: int
    last: int


class AcceptedRange(NamedTuple):
    candidate: RangeCandidate  # narrowed to where it is no slower
    time_ratio: float  # its time over the baseline's, at its `tokens`


def validate_ranges(
    benchmarker: Benchmarker,
    baseline: ConfigByTokens,
    candidates: Sequence[RangeCandidate],
    steps: Collection[int] = (),
) -> list[AcceptedRange]:
    """Return the candidates that are faster, each narrowed to the range where it is no slower.

    `steps` are token counts at which the engine changes something that `baseline` does not show.
    """
    timed = _validate(benchmarker, baseline, [(c.config, c.tokens) for c in candidates], is_faster)
    faster = {c: paired for c in candidates if (paired := timed.get((c.config, c.tokens)))}
    starts = {*baseline.starts, *steps}
    sides = [(c, _probes(c.tokens, end, starts)) for c in faster for end in (c.first, c.last)]
    passed = {candidate: [candidate.tokens] for candidate in faster}
    # One probe at a time on each side, since a loss may be a crash, and each of those is a restart.
    while sides := [(candidate, probes) for candidate, probes in sides if probes]:
        trials = [(candidate.config, probes[0]) for candidate, probes in sides]
        timed = _validate(benchmarker, baseline, trials, is_non_inferior)
        lost = {trial for trial, paired in timed.items() if not paired}
        sides = [side for side, trial in zip(sides, trials, strict=True) if trial not in lost]
        for candidate, probes in sides:
            passed[candidate].append(probes.pop(0))
    return [
        AcceptedRange(c._replace(first=min(passed[c]), last=max(passed[c])), time_ratio(paired))
        for c, paired in faster.items()
    ]


def _validate(
    benchmarker: Benchmarker,
    baseline: ConfigByTokens,
    trials: Iterable[Trial],
    passes: Callable[[PairedTiming], bool],
) -> dict[Trial, PairedTiming | None]:
    """Time each trial against the baseline on held-out samples. A trial that loses gets None.

    A trial whose config is the baseline's is left out.
    """
    requests = {
        (config, n): BenchmarkRequest((baseline.at(n), config), n, HELD_OUT_REPETITIONS, True)
        for config, n in trials
        if baseline.at(n) != config
    }
    outcomes = benchmarker.run(list(requests.values()))
    timed = zip(requests.values(), map(paired_timing, outcomes), strict=True)
    passed = {request: paired for request, paired in timed if paired and passes(paired)}
    slower = slower_on_a_sample(benchmarker, passed)
    return {trial: None if each in slower else passed.get(each) for trial, each in requests.items()}


def _probes(tokens: int, end: int, starts: Iterable[int]) -> list[int]:
    """Return the token counts to probe, from `tokens` out to `end`, with both sides of a step."""
    low, high = sorted((tokens, end))
    points = {high, *(n for start in starts for n in (start - 1, start) if low < n < high)}
    while low < high:
        points.add(low)
        low += max(1, low // _STRIDE)
    return sorted(points - {tokens}, reverse=end < tokens)
