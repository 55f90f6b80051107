"""Times a finished file against vLLM's choices again, on data that the tuning never saw."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

from moetune._bench import Failure, Heat, Load, ShapeBench
from moetune._config import Config
from moetune._result import ShapeResult
from moetune._search.verdict import round_speedups

_ROUNDS, _RANDOM_COUNTS = 16, 48
# For each token count: the config with the file, without it, and the heuristic's.
Choose = Callable[[Sequence[int]], Sequence[tuple[Config, ...]]]


@dataclass(frozen=True)
class Point:
    """Speed-ups at one token count, under uniform and under skewed routing."""

    tokens: int
    changed: bool
    over_vllm: tuple[float, ...]
    over_heuristic: tuple[float, ...]


def audit(
    bench: ShapeBench,
    part: ShapeResult,
    choose: Choose,
    expert_counts: tuple[int, ...] | None = None,
) -> list[Point]:
    """At each key of the file, and at random token counts between and beyond them."""
    load = Load(
        part.shape, tuple(row.tokens for row in part.rows), expert_counts=expert_counts, seed=1
    )
    bench.load(load)
    draw = random.Random(1)
    between = (round(load.max_tokens ** draw.random()) for _ in range(_RANDOM_COUNTS))
    keys = (key for table in part.tables.values() for key in table if key <= load.max_tokens)
    tokens = sorted({*keys, *between})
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
        over_vllm, over_heuristic = (tuple(map(_speedup, old, laps[0])) for old in laps[1:])
        points.append(Point(count, configs[0] != configs[1], over_vllm, over_heuristic))
    return points


def _speedup(old: Sequence[float], new: Sequence[float]) -> float:
    return round(median(round_speedups(old, new)), 4)
