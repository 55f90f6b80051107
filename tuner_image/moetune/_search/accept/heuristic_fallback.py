"""Uses the engine's heuristic at the token counts where it beats what the file would hold.

With a bundled file, the engine never asks its heuristic. But that file was tuned at a few token
counts under uniform routing. Between them, or under skew, the heuristic can be much faster.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from moetune._kernel.benchmark import Benchmarker
from moetune._kernel.config import ConfigByTokens, nearest_key_range
from moetune._search.accept.paired import MIN_SPEEDUP, rough_speedups
from moetune._search.accept.token_range import RangeCandidate, validate_ranges

_SCREENING_REPETITIONS = 3
_STRIDE = 8  # A range is screened at token counts that lie an eighth of its first one apart.


class TokenRange(NamedTuple):
    """Token counts over which neither side changes its config."""

    first: int
    last: int

    @property
    def probes(self) -> list[int]:
        """The token counts to screen, from the middle outwards."""
        middle, step = (self.first + self.last) // 2, max(1, self.first // _STRIDE)
        lowest = middle - (middle - self.first) // step * step
        return sorted(range(lowest, self.last + 1, step), key=lambda n: abs(n - middle))


def token_ranges(
    tokens: Iterable[int], keys: Sequence[int], steps: Iterable[int]
) -> Iterator[TokenRange]:
    """Split the range that each tuned count serves at every step.

    A tuned count is a range of its own, since its time is reported.
    """
    starts = set(steps)
    for count in tokens:
        first, last = nearest_key_range(count, sorted(keys))
        end = (last or count) + 1
        cuts = {first, count, count + 1, end, *(n for n in starts if first < n < end)}
        yield from (TokenRange(start, after - 1) for start, after in pairwise(sorted(cuts)))


def with_heuristic(
    benchmarker: Benchmarker,
    tuned: ConfigByTokens,
    heuristic: ConfigByTokens,
    among: Iterable[TokenRange],
) -> tuple[ConfigByTokens, dict[int, float]]:
    """Return `tuned` with the heuristic where that is faster, and the time ratio of each win."""
    differing = [each for each in among if tuned.at(each.first) != heuristic.at(each.first)]
    pairs = {n: (tuned.at(n), heuristic.at(n)) for each in differing for n in each.probes}
    screened = dict.fromkeys(pairs, 1) | rough_speedups(benchmarker, pairs, _SCREENING_REPETITIONS)
    best = {each: max(each.probes, key=screened.__getitem__) for each in differing}
    candidates = [
        RangeCandidate(heuristic.at(count), count, *token_range)
        for token_range, count in best.items()
        if screened[count] >= MIN_SPEEDUP
    ]
    accepted = validate_ranges(benchmarker, tuned, candidates)
    for each in accepted:
        tuned = tuned.replace(each.first, each.last, each.config)
    return tuned, {each.tokens: ratio for each, ratio in accepted.items()}
