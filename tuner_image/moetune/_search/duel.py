"""What a race between the config in place and a challenger shows."""

from collections.abc import Sequence
from statistics import median

from moetune._bench import Outcome, Timing

MIN_SPEEDUP = 1.01
NO_WORSE = 0.995
FINAL_ROUNDS, EDGE_ROUNDS = 10, 5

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


def holds(duel: Duel | None) -> bool:
    """No slower under any routing."""
    return duel is not None and all(
        median_speedup(old, new) >= NO_WORSE
        for old, new in zip(duel[0].by_routing, duel[1].by_routing, strict=True)
    )


def wins(old: Timing, new: Timing) -> bool:
    """Clearly faster, in all rounds but one at most: by chance, that is 1 time in 50."""
    speedups = _round_speedups(old.rounds, new.rounds)
    clear = min(median(speedups), typical(old) / typical(new)) >= MIN_SPEEDUP
    return clear and sum(speedup <= 1 for speedup in speedups) <= 1 and holds((old, new))
