"""Gives the engine's heuristic the token counts at which it beats what the file would hold.

Beside a bundled file the engine never asks its heuristic. Yet that file was tuned at a few token
counts under uniform routing, and between them or under skew the heuristic can be far ahead.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from moetune._bench import Bench, Heat
from moetune._config import Schedule, cell
from moetune._search.claims import Claim, settle
from moetune._search.duel import MIN_SPEEDUP, duel_of, share

_SCREENING_ROUNDS = 3


class Span(NamedTuple):
    """Token counts over which neither side changes its config."""

    first: int
    last: int

    @property
    def middle(self) -> int:
        return (self.first + self.last) // 2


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
    """With the share of the time that is left, in the middle of each span that it took."""
    claims = [Claim(heuristic.at(span.first), span.middle, *span) for span in among]
    apart = [claim for claim in claims if tuned.at(claim.tokens) != claim.config]
    heats = [Heat((tuned.at(c.tokens), c.config), c.tokens, _SCREENING_ROUNDS) for c in apart]
    screened = zip(apart, map(duel_of, bench.run(heats)), strict=True)
    hopeful = [claim for claim, duel in screened if share(duel) * MIN_SPEEDUP <= 1]

    schedule, shares = tuned, {}
    for claim, left in settle(bench, tuned, hopeful):
        schedule = schedule.replace(claim.first, claim.last, claim.config)
        shares[claim.tokens] = left
    return schedule, shares
