"""Gives the engine's heuristic the token counts at which it beats what the file would hold.

Beside a bundled file the engine never asks its heuristic. Yet that file was tuned at a few token
counts under uniform routing, and between them or under skew the heuristic can be far ahead.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from moetune._bench import FRESH_ROUNDS, Bench, Heat
from moetune._config import Schedule, cell
from moetune._search.duel import MIN_SPEEDUP, Duel, duel_of, holds, share, wins

_SCREENING_ROUNDS, _HALVINGS = 3, 3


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

    def race(counts: Iterable[int], rounds: int, *, fresh: bool) -> dict[int, Duel | None]:
        heats = {n: Heat((tuned.at(n), heuristic.at(n)), n, rounds, fresh) for n in counts}
        return dict(zip(heats, map(duel_of, bench.run(list(heats.values()))), strict=True))

    apart = [span for span in among if tuned.at(span.first) != heuristic.at(span.first)]
    screened = race((span.middle for span in apart), _SCREENING_ROUNDS, fresh=False)
    hopeful = [span for span in apart if share(screened[span.middle]) * MIN_SPEEDUP <= 1]
    points = (count for span in hopeful for count in (*span, span.middle))
    duels = race(points, FRESH_ROUNDS, fresh=True)

    def reach(held: int, end: int) -> int:
        """Closes in on where the two cross, if that is before `end`."""
        if holds(duels[end]):
            return end
        for _ in range(_HALVINGS):
            if abs(end - held) > 1:
                probe = (held + end) // 2
                ahead = holds(race([probe], FRESH_ROUNDS, fresh=True)[probe])
                held, end = (probe, end) if ahead else (held, probe)
        return held

    schedule, shares = tuned, {}
    for span in hopeful:
        if (duel := duels[span.middle]) and wins(*duel):
            first, last = (reach(span.middle, end) for end in span)
            schedule = schedule.replace(first, last, heuristic.at(span.first))
            shares[span.middle] = share(duel)
    return schedule, shares
