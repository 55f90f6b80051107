"""Looks for the draws of routings on which a config that is usually ahead falls behind.

The experts that a batch reaches decide how many waves the GPU needs, so a gain can turn into a loss
on one draw in twenty. A short race seldom meets that draw, but its rounds lie far apart.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import mean, median, stdev

from moetune._bench import DRAWS, Bench, Heat
from moetune._search.duel import CLEAR_LOSS, Duel, duel_of, speedups_by_routing

_DEVIATIONS = 5  # From nine normal draws, one more falls below this bound about 1 time in 1,400.
_FLOOR = 0.99  # Short of a clear loss, since a draw that was not seen can be worse.
_SUSPECTS, _REPEATS = 6, 6


def behind_on_a_draw(bench: Bench, duels: Mapping[Heat, Duel]) -> set[Heat]:
    """Of these fresh heats, those whose challenger loses on some draw, or fails."""
    doubtful = [heat for heat, duel in duels.items() if _in_doubt(duel)]
    longer = [_on(heat, range(heat.rounds + 1, DRAWS + 1)) for heat in doubtful]
    behind, suspects = set(), {}
    for heat, more, outcome in zip(doubtful, longer, bench.run(longer), strict=True):
        if not (duel := duel_of(outcome)):
            behind.add(heat)
        elif slow := _slow(heat, duels[heat]) | _slow(more, duel):
            suspects[heat] = sorted(slow, key=slow.__getitem__)[:_SUSPECTS]

    # One slow round may be the timer's. A slow draw is slow again.
    repeats = [_on(heat, sorted(draws * _REPEATS)) for heat, draws in suspects.items()]
    again = zip(suspects, map(duel_of, bench.run(repeats)), strict=True)
    return behind | {heat for heat, duel in again if not duel or _confirmed(duel)}


def _in_doubt(duel: Duel) -> bool:
    return any(
        mean(each) - _DEVIATIONS * stdev(each) < CLEAR_LOSS for each in speedups_by_routing(duel)
    )


def _on(heat: Heat, draws: Sequence[int]) -> Heat:
    """The first round only warms up."""
    return replace(heat, rounds=1 + len(draws), draws=(draws[0], *draws))


def _slow(heat: Heat, duel: Duel) -> dict[int, float]:
    """By draw, the speed-up under the worse routing."""
    worse = map(min, zip(*speedups_by_routing(duel), strict=True))
    by_draw = zip(heat.draw_by_round[1:], worse, strict=True)
    return {draw: speedup for draw, speedup in by_draw if speedup < _FLOOR}


def _confirmed(duel: Duel) -> bool:
    return any(
        median(each[start : start + _REPEATS]) < _FLOOR
        for each in speedups_by_routing(duel)
        for start in range(0, len(each), _REPEATS)
    )
