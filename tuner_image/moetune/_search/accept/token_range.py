"""Validates a config at one token count, and finds the range around it where it is no slower.

Time grows in jumps, as tiles overflow and the GPU needs another wave of blocks, and each config
jumps at other token counts. So a config that is ahead at both ends of a range can lose within it.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from statistics import median
from typing import Generic, NamedTuple

from moetune._kernel.benchmark import Benchmarker
from moetune._kernel.candidate import C
from moetune._kernel.config import ByTokens
from moetune._search.accept.paired import PairedTest, run_tests

_STRIDE = 16  # Probes lie at most a sixteenth of the token count apart.


class RangeCandidate(NamedTuple, Generic[C]):
    """A config that would serve from `first` to `last` tokens, and must be faster at `tokens`."""

    config: C
    tokens: int
    first: int
    last: int


def validate_ranges(
    benchmarker: Benchmarker,
    baseline: ByTokens[C],
    candidates: Sequence[RangeCandidate[C]],
    steps: Collection[int] = (),
    whole: Callable[[C, int], C] = lambda config, tokens: config,
) -> dict[RangeCandidate[C], float]:
    """Return the candidates that are faster, each narrowed to the range where it is no slower.

    Each comes with its time over the baseline's, at its `tokens`.
    `steps` are token counts at which the engine changes something that `baseline` does not show.
    `whole` completes a partial config for a token count.
    """

    def test(config: C, tokens: int, *, must_be_faster: bool = False) -> PairedTest:
        return PairedTest(baseline.at(tokens), whole(config, tokens), tokens, must_be_faster)

    own = {c: test(c.config, c.tokens, must_be_faster=True) for c in candidates}
    run_tests(benchmarker, own.values())
    served = {candidate: [candidate.tokens] for candidate in own if own[candidate].passed}
    starts = {*baseline.starts, *steps}
    sides = [(c, _probes(c.tokens, end, starts)) for c in served for end in (c.first, c.last)]
    # One probe at a time on each side, since a loss may be a crash, and each of those is a restart.
    while sides := [(candidate, probes) for candidate, probes in sides if probes]:
        tests = [test(candidate.config, probes[0]) for candidate, probes in sides]
        run_tests(benchmarker, tests)
        sides = [side for side, each in zip(sides, tests, strict=True) if each.passed]
        for candidate, probes in sides:
            served[candidate].append(probes.pop(0))
    return {
        c._replace(first=min(counts), last=max(counts)): 1 / median(own[c].speedups)
        for c, counts in served.items()
    }


def _probes(tokens: int, end: int, starts: Iterable[int]) -> list[int]:
    """Return the token counts to probe, from `tokens` out to `end`, with both sides of a step."""
    low, high = sorted((tokens, end))
    points = {high, *(n for start in starts for n in (start - 1, start) if low < n < high)}
    while low < high:
        points.add(low)
        low += max(1, low // _STRIDE)
    return sorted(points - {tokens}, reverse=end < tokens)
