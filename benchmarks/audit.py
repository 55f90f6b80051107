"""Times a finished file against the engine's choices again, on data that the tuning never saw."""

import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, product
from statistics import geometric_mean, mean, stdev
from typing import Any

from moetune._kernel.benchmark import Failure, Heat, ShapeBench, Timing
from moetune._kernel.config import Config
from moetune._kernel.setup import Load
from moetune._search.accept.paired import median_speedup

_ROUNDS, RANDOM_COUNTS = 16, 48
_ROUTINGS = ("uniform", "skewed")
_SEED = 1  # The tuning chose its winners on 0.
# For each token count: the config with the file, without it, and the heuristic's.
Choose = Callable[[Sequence[int]], Sequence[tuple[Config, ...]]]


@dataclass(frozen=True)
class Point:
    """Speed-ups at one token count, under uniform and under skewed routing."""

    tokens: int
    changed: bool
    over_engine: tuple[float, ...]
    over_heuristic: tuple[float, ...]


@dataclass(frozen=True)
class Match:
    """One race of our file and a rival's winner, with the engine's choices beside them."""

    ours: Point
    rival: Point
    over_rival: tuple[float, ...]


def audit(
    bench: ShapeBench, load: Load, keys: Iterable[int], choose: Choose, counts: int = RANDOM_COUNTS
) -> list[Point]:
    """At each key of the files, and at `counts` random token counts between and beyond them."""
    draw = random.Random(1)
    between = (round(load.max_tokens ** draw.random()) for _ in range(counts))
    return _points(bench, load, _entrants(load, chain(keys, between), choose), _SEED)


def redraws(
    bench: ShapeBench, load: Load, choose: Choose, times: int, also: Iterable[int] = ()
) -> list[list[Point]]:
    """At the tuned token counts and `also`, each time on other weights and routings."""
    entrants = _entrants(load, also, choose)
    return [_points(bench, load, entrants, _SEED + 1 + draw) for draw in range(times)]


def matches(
    bench: ShapeBench, load: Load, rivals: Mapping[int, Config], choose: Choose
) -> list[Match]:
    choices = zip(rivals.items(), choose(list(rivals)), strict=True)
    entrants = {count: (rival, *others) for (count, rival), others in choices}
    raced = []
    for count, laps in _race(bench, load, entrants, _SEED).items():
        rival, ours, *theirs = entrants[count]
        our_point, its_point = (_point(count, laps, config, *theirs) for config in (ours, rival))
        raced.append(Match(our_point, its_point, _speedups(laps[rival], laps[ours])))
    return raced


def figures(tuned: Sequence[int], points: Sequence[Point]) -> dict[str, Any]:
    """Means and bests are over the tuned token counts, and the worst is over all."""

    def of(speedups: Callable[[Point], tuple[float, ...]]) -> dict[str, Any]:
        at_tuned = zip(*(speedups(point) for point in points if point.tokens in tuned), strict=True)
        worst = min(points, key=lambda point: min(speedups(point)))
        return {
            name: {"mean": round(geometric_mean(each), 3), "best": round(max(each), 3)}
            for name, each in zip(_ROUTINGS, at_tuned, strict=True)
        } | {"worst": {"tokens": worst.tokens, "speedups": speedups(worst)}}

    return {
        "over_engine": of(lambda point: point.over_engine),
        "over_heuristic": of(lambda point: point.over_heuristic),
        "audited": len(points),
        "changed": sum(point.changed for point in points),
    }


def spread(tuned: Sequence[int], draws: Sequence[Sequence[Point]]) -> dict[str, Any]:
    """How far each mean and best moves from one draw to the next, and the worst of all draws."""
    found = [figures(tuned, points) for points in draws]

    def of(over: str, routing: str, figure: str) -> dict[str, float]:
        values = [each[over][routing][figure] for each in found]
        return {"average": round(mean(values), 4), "deviation": round(stdev(values), 4)}

    paths = product(("over_engine", "over_heuristic"), _ROUTINGS, ("mean", "best"))
    worst = figures(tuned, list(chain(*draws)))["over_engine"]["worst"]
    return {".".join(path): of(*path) for path in paths} | {"worst": worst}


def match_figures(raced: Sequence[Match]) -> dict[str, Any]:
    """Under uniform and under skewed routing."""

    def of(speedups: Iterable[tuple[float, ...]]) -> dict[str, list[float]]:
        by_routing = list(zip(*speedups, strict=True))
        return {
            "mean": [round(geometric_mean(each), 3) for each in by_routing],
            "best": [round(max(each), 3) for each in by_routing],
            "worst": [round(min(each), 3) for each in by_routing],
        }

    sides = {"ours": [match.ours for match in raced], "rival": [match.rival for match in raced]}
    return {"over_rival": of(match.over_rival for match in raced)} | {
        side: {
            "over_engine": of(point.over_engine for point in points),
            "over_heuristic": of(point.over_heuristic for point in points),
        }
        for side, points in sides.items()
    }


def _entrants(load: Load, also: Iterable[int], choose: Choose) -> dict[int, tuple[Config, ...]]:
    tokens = sorted(count for count in {*load.tokens, *also} if 1 <= count <= load.max_tokens)
    return dict(zip(tokens, choose(tokens), strict=True))


def _race(
    bench: ShapeBench, load: Load, entrants: Mapping[int, Sequence[Config]], seed: int
) -> dict[int, dict[Config, Timing]]:
    bench.load(replace(load, seed=seed))
    heats = [Heat(tuple(dict.fromkeys(each)), count, _ROUNDS) for count, each in entrants.items()]
    laps: dict[int, dict[Config, Timing]] = {count: {} for count in entrants}
    for count, outcome in zip(entrants, bench.run(heats), strict=True):
        for config, timing in outcome.items():
            if isinstance(timing, Failure):
                raise RuntimeError(f"{config} at {count} tokens: {timing.reason}")
            laps[count][config] = timing
    return laps


def _points(
    bench: ShapeBench, load: Load, entrants: Mapping[int, Sequence[Config]], seed: int
) -> list[Point]:
    return [_point(n, laps, *entrants[n]) for n, laps in _race(bench, load, entrants, seed).items()]


def _point(tokens: int, laps: Mapping[Config, Timing], *configs: Config) -> Point:
    new, engine, heuristic = configs
    over_engine, over_heuristic = (_speedups(laps[old], laps[new]) for old in (engine, heuristic))
    return Point(tokens, new != engine, over_engine, over_heuristic)


def _speedups(old: Timing, new: Timing) -> tuple[float, ...]:
    pairs = zip(old.by_routing, new.by_routing, strict=True)
    return tuple(round(median_speedup(*pair), 4) for pair in pairs)
