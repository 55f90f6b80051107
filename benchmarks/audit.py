"""Times a finished file against the engine's choices again, on data that the tuning never saw."""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import geometric_mean
from typing import Any

from moetune._bench import Failure, Heat, Load, ShapeBench
from moetune._config import Config
from moetune._search.duel import median_speedup

_ROUNDS, _RANDOM_COUNTS = 16, 48
# For each token count: the config with the file, without it, and the heuristic's.
Choose = Callable[[Sequence[int]], Sequence[tuple[Config, ...]]]


@dataclass(frozen=True)
class Point:
    """Speed-ups at one token count, under uniform and under skewed routing."""

    tokens: int
    changed: bool
    over_engine: tuple[float, ...]
    over_heuristic: tuple[float, ...]


def audit(bench: ShapeBench, load: Load, keys: Iterable[int], choose: Choose) -> list[Point]:
    """At each key of the files, and at random token counts between and beyond them."""
    bench.load(replace(load, seed=1))
    draw = random.Random(1)
    between = (round(load.max_tokens ** draw.random()) for _ in range(_RANDOM_COUNTS))
    tokens = sorted(count for count in {*load.tokens, *keys, *between} if count <= load.max_tokens)
    choices = choose(tokens)
    heats = [
        Heat(tuple(dict.fromkeys(configs)), count, _ROUNDS)
        for count, configs in zip(tokens, choices, strict=True)
    ]
    points = []
    for count, configs, outcome in zip(tokens, choices, bench.run(heats), strict=True):
        laps = []
        for config in configs:
            if isinstance(timing := outcome[config], Failure):
                raise RuntimeError(f"{config} at {count} tokens: {timing.reason}")
            laps.append(timing.by_routing)
        over_engine, over_heuristic = (tuple(map(_speedup, old, laps[0])) for old in laps[1:])
        points.append(Point(count, configs[0] != configs[1], over_engine, over_heuristic))
    return points


def figures(tuned: Sequence[int], points: Sequence[Point]) -> dict[str, Any]:
    """Means and bests are over the tuned token counts, and the worst is over all."""

    def of(speedups: Callable[[Point], tuple[float, ...]]) -> dict[str, Any]:
        at_tuned = zip(*(speedups(point) for point in points if point.tokens in tuned), strict=True)
        worst = min(points, key=lambda point: min(speedups(point)))
        return {
            name: {"mean": round(geometric_mean(each), 3), "best": round(max(each), 3)}
            for name, each in zip(("uniform", "skewed"), at_tuned, strict=True)
        } | {"worst": {"tokens": worst.tokens, "speedups": speedups(worst)}}

    return {
        "over_engine": of(lambda point: point.over_engine),
        "over_heuristic": of(lambda point: point.over_heuristic),
        "audited": len(points),
        "changed": sum(point.changed for point in points),
    }


def _speedup(old: Sequence[float], new: Sequence[float]) -> float:
    return round(median_speedup(old, new), 4)
