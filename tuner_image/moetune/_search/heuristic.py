"""Gives the engine's heuristic the token counts at which it beats what the file would hold.

Beside a bundled file the engine never asks its heuristic. Yet that file was tuned at a few token
counts under uniform routing, and between them or under skew the heuristic can be far ahead.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from moetune._bench import Bench, Heat
from moetune._config import Schedule, cell
from moetune._search.duel import (
    EDGE_ROUNDS,
    FINAL_ROUNDS,
    MIN_SPEEDUP,
    Duel,
    duel_of,
    holds,
    typical,
    wins,
)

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

    def race(rounds: dict[int, int], *, fresh: bool) -> dict[int, Duel | None]:
        heats = [Heat((tuned.at(n), heuristic.at(n)), n, r, fresh) for n, r in rounds.items()]
        return dict(zip(rounds, map(duel_of, bench.run(heats)), strict=True))

    apart = [span for span in among if tuned.at(span.first) != heuristic.at(span.first)]
    screened = race({span.middle: _SCREENING_ROUNDS for span in apart}, fresh=False)
    hopeful = [span for span in apart if _share(screened[span.middle]) * MIN_SPEEDUP <= 1]
    ends = {count: EDGE_ROUNDS for span in hopeful for count in span}
    duels = race(ends | {span.middle: FINAL_ROUNDS for span in hopeful}, fresh=True)

    schedule, shares = tuned, {}
    for span in hopeful:
        held = [end for end in span if holds(duels[end])]
        if held and (duel := duels[span.middle]) and wins(*duel):
            reach = (span.middle, *held)
            schedule = schedule.replace(min(reach), max(reach), heuristic.at(span.first))
            shares[span.middle] = _share(duel)
    return schedule, shares


def _share(duel: Duel | None) -> float:
    return typical(duel[1]) / typical(duel[0]) if duel else 1
