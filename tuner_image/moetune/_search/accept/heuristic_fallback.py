"""Gives the engine's heuristic the token counts at which it beats what the file would hold.

Beside a bundled file the engine never asks its heuristic. Yet that file was tuned at a few token
counts under uniform routing, and between them or under skew the heuristic can be far ahead.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from moetune._kernel.benchmark import Bench, Heat
from moetune._kernel.config import Schedule, cell
from moetune._search.accept.paired import MIN_SPEEDUP, duel_of, share
from moetune._search.accept.token_range import Claim, settle

_SCREENING_ROUNDS = 3
_STRIDE = 8  # Samples of a span lie an eighth of its first token count apart.


class Span(NamedTuple):
    """Token counts over which neither side changes its config."""

    first: int
    last: int

    @property
    def samples(self) -> list[int]:
        """From the middle outwards."""
        middle, step = (self.first + self.last) // 2, max(1, self.first // _STRIDE)
        lowest = middle - (middle - self.first) // step * step
        return sorted(range(lowest, self.last + 1, step), key=lambda n: abs(n - middle))


def spans(tokens: Iterable[int], keys: Sequence[int], steps: Iterable[int]) -> Iterator[Span]:
    """Of the tuned counts' cells. Each count stands alone, as its own time is reported."""
    starts = set(steps)
    for count in tokens:
        first, last = cell(count, sorted(keys))
        end = (last or count) + 1
        cuts = {first, count, count + 1, end, *(n for n in starts if first < n < end)}
        yield from (Span(start, after - 1) for start, after in pairwise(sorted(cuts)))


def with_heuristic(
    bench: Bench, tuned: Schedule, heuristic: Schedule, among: Iterable[Span]
) -> tuple[Schedule, dict[int, float]]:
    """With the share of the time that is left, where it won each span that it took."""
    apart = [span for span in among if tuned.at(span.first) != heuristic.at(span.first)]
    counts = [count for span in apart for count in span.samples]
    heats = [Heat((tuned.at(n), heuristic.at(n)), n, _SCREENING_ROUNDS) for n in counts]
    screened = dict(zip(counts, map(share, map(duel_of, bench.run(heats))), strict=True))
    best = {span: min(span.samples, key=screened.__getitem__) for span in apart}
    hopeful = [
        Claim(heuristic.at(count), count, *span)
        for span, count in best.items()
        if screened[count] * MIN_SPEEDUP <= 1
    ]

    schedule, shares = tuned, {}
    for claim, left in settle(bench, tuned, hopeful):
        schedule = schedule.replace(claim.first, claim.last, claim.config)
        shares[claim.tokens] = left
    return schedule, shares
