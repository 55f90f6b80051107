"""Looks for the draws of routings on which a config that is usually ahead falls behind.

The experts that a batch reaches decide how many waves the GPU needs, so a gain can turn into a loss
on one draw in twenty. A short race seldom meets that draw, but its rounds lie far apart.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import mean, median, stdev

from moetune._kernel.benchmark import DRAWS, Bench, Heat
from moetune._search.accept.paired import CLEAR_LOSS, Duel, duel_of, speedups_by_routing

_DEVIATIONS = 5  # From nine normal draws, one more falls below this bound about 1 time in 1,400.
_MOST_MARGIN = 0.01
_SUSPECTS, _REPEATS = 6, 6


def behind_on_a_draw(bench: Bench, duels: Mapping[Heat, Duel]) -> set[Heat]:
    """Of these fresh heats, those whose challenger loses on some draw, or fails."""
    doubtful = [heat for heat, duel in duels.items() if _in_doubt(duel)]
    longer = [_on(heat, range(heat.rounds + 1, DRAWS + 1)) for heat in doubtful]
    behind, suspects, floors = set(), {}, {}
    for heat, more, outcome in zip(doubtful, longer, bench.run(longer), strict=True):
        if not (duel := duel_of(outcome)):
            behind.add(heat)
            continue
        floors[heat] = list(map(_floor, speedups_by_routing(duel)))
        if slow := _slow(heat, duels[heat], floors[heat]) | _slow(more, duel, floors[heat]):
            suspects[heat] = sorted(slow, key=slow.__getitem__)[:_SUSPECTS]

    # One slow round may be the timer's. A slow draw is slow again.
    repeats = [_on(heat, sorted(draws * _REPEATS)) for heat, draws in suspects.items()]
    again = zip(suspects, map(duel_of, bench.run(repeats)), strict=True)
    return behind | {heat for heat, duel in again if not duel or _confirmed(duel, floors[heat])}


def _in_doubt(duel: Duel) -> bool:
    return any(
        mean(each) - _DEVIATIONS * stdev(each) < CLEAR_LOSS for each in speedups_by_routing(duel)
    )


def _on(heat: Heat, draws: Sequence[int]) -> Heat:
    """The first round only warms up."""
    return replace(heat, rounds=1 + len(draws), draws=(draws[0], *draws))


def _floor(speedups: Sequence[float]) -> float:
    """Short of a clear loss by as much as draws differ, since an unseen one can be worse."""
    return CLEAR_LOSS + min(stdev(speedups), _MOST_MARGIN)


def _slow(heat: Heat, duel: Duel, floors: Sequence[float]) -> dict[int, float]:
    """By draw, how it lies to the floor under the worse routing."""
    worse = map(min, zip(*_above(duel, floors), strict=True))
    return {draw: gap for draw, gap in zip(heat.draw_by_round[1:], worse, strict=True) if gap < 0}


def _confirmed(duel: Duel, floors: Sequence[float]) -> bool:
    return any(
        median(gaps[start : start + _REPEATS]) < 0
        for gaps in _above(duel, floors)
        for start in range(0, len(gaps), _REPEATS)
    )


def _above(duel: Duel, floors: Sequence[float]) -> list[list[float]]:
    by_routing = zip(speedups_by_routing(duel), floors, strict=True)
    return [[speedup - floor for speedup in each] for each, floor in by_routing]
