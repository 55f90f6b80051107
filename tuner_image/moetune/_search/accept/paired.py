"""What a race between the config in place and a challenger shows."""

from collections.abc import Sequence
from statistics import median

from moetune._kernel.benchmark import Outcome, Timing

MIN_SPEEDUP = 1.01
NO_WORSE = 0.995
CLEAR_LOSS = 0.98

Duel = tuple[Timing, Timing]  # the old and the new


def duel_of(outcome: Outcome) -> Duel | None:
    old, new = outcome.values()
    return (old, new) if isinstance(old, Timing) and isinstance(new, Timing) else None


def typical(timing: Timing) -> float:
    return median(timing.rounds[1:])


def median_speedup(old: Sequence[float], new: Sequence[float]) -> float:
    return median(_round_speedups(old, new))


def _round_speedups(old: Sequence[float], new: Sequence[float]) -> list[float]:
    """Round by round, so that drift cancels. The first round only warms up."""
    return [before / after for before, after in zip(old[1:], new[1:], strict=True)]


def speedups_by_routing(duel: Duel) -> list[list[float]]:
    return list(map(_round_speedups, duel[0].by_routing, duel[1].by_routing))


def share(duel: Duel | None) -> float:
    """The new time, as a share of the old."""
    return 1 / median_speedup(duel[0].rounds, duel[1].rounds) if duel else 1


def holds(duel: Duel | None) -> bool:
    """No slower under any routing."""
    return duel is not None and all(map(_holds, speedups_by_routing(duel)))


def _holds(speedups: Sequence[float]) -> bool:
    """A median can hide losses in nearly half of the draws. One loss may be the timer's."""
    return median(speedups) >= NO_WORSE and sum(each < CLEAR_LOSS for each in speedups) <= 1


def wins(old: Timing, new: Timing) -> bool:
    """Clearly faster, in all rounds but one at most: by chance, that is 1 time in 50."""
    speedups = _round_speedups(old.rounds, new.rounds)
    clear = median(speedups) >= MIN_SPEEDUP
    return clear and sum(speedup <= 1 for speedup in speedups) <= 1 and holds((old, new))
