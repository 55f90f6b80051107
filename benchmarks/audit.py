"""Times a finished file against the engine's choices again, on data that the tuning never saw."""

import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, product
from statistics import geometric_mean, mean, median, stdev
from typing import Any

from moetune._kernel.benchmark import BenchmarkRequest, Failure, ShapeBenchmarker, Timing
from moetune._kernel.config import Config
from moetune._kernel.setup import BenchmarkSpec

_REPETITIONS, RANDOM_COUNTS = 16, 48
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
    """Our config and the hill climb's winner, timed together with the engine's configs."""

    ours: Point
    rival: Point
    over_rival: tuple[float, ...]


def audit(
    benchmarker: ShapeBenchmarker,
    spec: BenchmarkSpec,
    keys: Iterable[int],
    choose: Choose,
    counts: int = RANDOM_COUNTS,
) -> list[Point]:
    """Time the file at each of its keys, and at `counts` random token counts."""
    rng = random.Random(1)
    between = (round(spec.max_tokens ** rng.random()) for _ in range(counts))
    return _points(benchmarker, spec, _configs_by_count(spec, chain(keys, between), choose), _SEED)


def resamples(
    benchmarker: ShapeBenchmarker,
    spec: BenchmarkSpec,
    choose: Choose,
    times: int,
    also: Iterable[int] = (),
) -> list[list[Point]]:
    """Time the tuned token counts and `also` several times, on other weights and routings."""
    configs = _configs_by_count(spec, also, choose)
    return [_points(benchmarker, spec, configs, _SEED + 1 + index) for index in range(times)]


def matches(
    benchmarker: ShapeBenchmarker,
    spec: BenchmarkSpec,
    winners: Mapping[int, Config],
    choose: Choose,
) -> list[Match]:
    choices = zip(winners.items(), choose(list(winners)), strict=True)
    configs = {count: (rival, *others) for (count, rival), others in choices}
    found = []
    for count, timings in _time_interleaved(benchmarker, spec, configs, _SEED).items():
        rival, ours, *baselines = configs[count]
        our_point, its_point = (
            _point(count, timings, config, *baselines) for config in (ours, rival)
        )
        found.append(Match(our_point, its_point, _speedups(timings[rival], timings[ours])))
    return found


def figures(tuned: Sequence[int], points: Sequence[Point]) -> dict[str, Any]:
    """Summarise the points: means and bests over the tuned token counts, and the worst of all."""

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


def spread(tuned: Sequence[int], samples: Sequence[Sequence[Point]]) -> dict[str, Any]:
    """Return how far each mean and best varies between samples, and the worst of all."""
    found = [figures(tuned, points) for points in samples]

    def of(over: str, routing: str, figure: str) -> dict[str, float]:
        values = [each[over][routing][figure] for each in found]
        return {"average": round(mean(values), 4), "deviation": round(stdev(values), 4)}

    paths = product(("over_engine", "over_heuristic"), _ROUTINGS, ("mean", "best"))
    worst = figures(tuned, list(chain(*samples)))["over_engine"]["worst"]
    return {".".join(path): of(*path) for path in paths} | {"worst": worst}


def match_figures(found: Sequence[Match]) -> dict[str, Any]:
    """Summarise the matches, under uniform and under skewed routing."""

    def of(speedups: Iterable[tuple[float, ...]]) -> dict[str, list[float]]:
        by_routing = list(zip(*speedups, strict=True))
        return {
            "mean": [round(geometric_mean(each), 3) for each in by_routing],
            "best": [round(max(each), 3) for each in by_routing],
            "worst": [round(min(each), 3) for each in by_routing],
        }

    sides = {"ours": [match.ours for match in found], "rival": [match.rival for match in found]}
    return {"over_rival": of(match.over_rival for match in found)} | {
        side: {
            "over_engine": of(point.over_engine for point in points),
            "over_heuristic": of(point.over_heuristic for point in points),
        }
        for side, points in sides.items()
    }


def _configs_by_count(
    spec: BenchmarkSpec, also: Iterable[int], choose: Choose
) -> dict[int, tuple[Config, ...]]:
    tokens = sorted(count for count in {*spec.tokens, *also} if 1 <= count <= spec.max_tokens)
    return dict(zip(tokens, choose(tokens), strict=True))


def _time_interleaved(
    benchmarker: ShapeBenchmarker,
    spec: BenchmarkSpec,
    configs: Mapping[int, Sequence[Config]],
    seed: int,
) -> dict[int, dict[Config, Timing]]:
    benchmarker.load(replace(spec, seed=seed))
    requests = [
        BenchmarkRequest(tuple(dict.fromkeys(each)), count, _REPETITIONS)
        for count, each in configs.items()
    ]
    timings: dict[int, dict[Config, Timing]] = {count: {} for count in configs}
    for count, outcome in zip(configs, benchmarker.run(requests), strict=True):
        for config in configs[count]:
            if isinstance(timing := outcome[config], Failure):
                raise RuntimeError(f"{config} at {count} tokens: {timing.reason}")
            timings[count][config] = timing
    return timings


def _points(
    benchmarker: ShapeBenchmarker,
    spec: BenchmarkSpec,
    configs: Mapping[int, Sequence[Config]],
    seed: int,
) -> list[Point]:
    return [
        _point(n, timings, *configs[n])
        for n, timings in _time_interleaved(benchmarker, spec, configs, seed).items()
    ]


def _point(tokens: int, timings: Mapping[Config, Timing], *configs: Config) -> Point:
    new, engine, heuristic = configs
    over_engine, over_heuristic = (
        _speedups(timings[old], timings[new]) for old in (engine, heuristic)
    )
    return Point(tokens, new != engine, over_engine, over_heuristic)


def median_speedup(old: Sequence[float], new: Sequence[float]) -> float:
    """The first repetition only warms up."""
    return median(before / after for before, after in zip(old[1:], new[1:], strict=True))


def _speedups(old: Timing, new: Timing) -> tuple[float, ...]:
    pairs = zip(old.by_routing, new.by_routing, strict=True)
    return tuple(round(median_speedup(*pair), 4) for pair in pairs)
