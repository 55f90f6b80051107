"""Tunes five servers, and prints each one's default backend, the winner and the gain. Needs a GPU.

    python -m benchmarks.servers OUT [--only NAME ...] [--all-backends] [--counts 250]
        [--engine sglang]

Without --all-backends, only each default is timed beside Triton. OUT gets each result. A line of
JSON is printed for each server, and a table at the end. --only also takes the suite's other shapes.
For SGLang it tunes four shapes.

Every figure is from routings that the tuning did not see, and is a geometric mean over `TOKENS`.
The worst is the lowest median over 16 routing samples, at --counts random token counts. The gain
of a refinement is over the steps before it. That is by the search's own rough timings, and so is an
upper bound.
"""

import argparse
import json
import random
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path
from statistics import geometric_mean
from typing import Any
from unittest.mock import patch

from benchmarks.suite import SERVERS, SGLANG_SHAPES, SHAPES
from moetune import Result, __version__
from moetune._formats.engines import EngineName
from moetune._kernel.benchmark import BackendBenchmarker, BenchmarkRequest
from moetune._kernel.setup import BenchmarkSpec
from moetune._kernel.shape import Shape
from moetune._records.gain import gain_of, headline
from moetune._records.options import DEFAULT_TOKENS, Options
from moetune._records.result import ShapeResult
from moetune._runner.ray_benchmarker import open_benchmarker
from moetune._runner.workers import WORKERS
from moetune._search.accept.paired import median_speedup, paired_timing
from moetune._search.refine.refinements import Refinement, refinements_for
from moetune._search.timings import SearchTimings, Trial
from moetune._tuning import shape as tuning
from moetune._tuning.compare_backends import with_backends

TOKENS = (1, 2, 4, 8, 16, 32, 64, 256, 1024, 4096, 8192)
_SAMPLES, _SEED = 16, 2  # The tuning has used the seed 0, and the backends' timing 1.


@dataclass
class _Watched:
    """A refinement that notes what it has tried."""

    inner: Refinement
    tried: set[Trial]

    @property
    def steps(self) -> int:
        return self.inner.steps

    def trials(self, timings: SearchTimings, step: int) -> list[Trial]:
        trials = self.inner.trials(timings, step)
        self.tried |= {(config, n) for config, n in trials if config not in timings.times[n]}
        return trials


def _gains(watched: Sequence[_Watched], timings: SearchTimings) -> dict[str, float]:
    def best_without(later: Sequence[_Watched]) -> float:
        left_out = {trial for each in later for trial in each.tried}
        return geometric_mean(
            min(us for config, us in times.items() if (config, n) not in left_out)
            for n, times in timings.times.items()
            if n in TOKENS
        )

    best = [best_without(watched[at:]) for at in range(len(watched) + 1)]
    return {
        type(each.inner).__name__: round(before / after, 3)
        for each, (before, after) in zip(watched, pairwise(best), strict=True)
    }


def measure(
    benchmarker: BackendBenchmarker, shape: Shape, options: Options, counts: int
) -> tuple[Result, dict[str, Any]]:
    marks, searches, watched = [("load", time.monotonic())], list[SearchTimings](), list[_Watched]()

    def report(fraction: float, text: str) -> None:
        phase = "load" if fraction < 0.1 else "search" if fraction < 0.85 else "validation"
        marks.append((phase, time.monotonic()))

    def watching(*args: Any) -> list[_Watched]:
        watched.extend(_Watched(each, set()) for each in refinements_for(*args) if each.steps)
        return watched

    with patch.object(tuning, "refinements_for", watching):
        hooks = tuning.SearchHooks(report=report, save=searches.append)
        part = tuning.tune_shape(benchmarker, shape, options, hooks)
    marks.append(("backends", time.monotonic()))
    # The other backends' times are ratios to tuned Triton's, so they hold for the new rows too.
    rows = tuple(row for row in part.rows if row.tokens in TOKENS)
    part = with_backends(benchmarker, part.model_copy(update={"rows": rows}), options, print)
    marks.append(("", time.monotonic()))
    seconds = Counter[str]()
    for (phase, start), (_, end) in pairwise(marks):
        seconds[phase] += round(1000 * (end - start))

    spec, rng = BenchmarkSpec(shape, DEFAULT_TOKENS, seed=_SEED), random.Random(1)
    between = {round(spec.max_tokens ** rng.random()) for _ in range(counts)}
    speedups = _speedups(benchmarker, spec, part, sorted({*TOKENS, *between}))
    again = (r.model_copy(update={"before_us": r.after_us * speedups[r.tokens]}) for r in rows)
    result = Result(
        tuner_version=__version__,
        replay=False,
        created=datetime.now(UTC),
        seconds=seconds.total() / 1000,
        environment=benchmarker.environment,
        options=options,
        configs_tried=part.configs_tried,
        shapes=(part.model_copy(update={"rows": tuple(again)}),),
    )
    gain, worst = gain_of(result), min(speedups, key=speedups.__getitem__)
    return result, {
        "default": part.backend and part.backend.name,
        "winner": gain and (gain.backend or ("triton" if part.is_read else "the default")),
        "gain": gain and round(gain.layer, 3),
        "tuned_over_untuned": round(result.speedup, 3),
        "tuned_over_default": _over_default(result.shapes[0]),
        "worst": {"tokens": worst, "speedup": round(speedups[worst], 3)},
        "configs_tried": part.configs_tried,
        "seconds": {phase: round(ms / 1000, 1) for phase, ms in seconds.items()},
        "refinements": _gains(watched, searches[-1]),
        "summary": headline(result),
    }


def _speedups(
    benchmarker: BackendBenchmarker, spec: BenchmarkSpec, part: ShapeResult, tokens: Iterable[int]
) -> dict[int, float]:
    """Return the file's speed-up over untuned Triton, by token count."""
    baseline, ours = benchmarker.load(spec).baseline, part.schedule
    speedups = dict.fromkeys(tokens, 1.0)
    requests = [
        BenchmarkRequest((baseline.at(n), ours.at(n)), n, 1 + _SAMPLES, held_out=True)
        for n in speedups
        if baseline.at(n) != ours.at(n)
    ]
    for request, outcome in zip(requests, benchmarker.run(requests), strict=True):
        if (paired := paired_timing(outcome)) is None:
            raise RuntimeError(f"A config fails at {request.tokens} tokens: {outcome}")
        speedups[request.tokens] = median_speedup(paired[0].repetitions, paired[1].repetitions)
    return speedups


def _over_default(part: ShapeResult) -> float | None:
    """Return tuned Triton's speed-up over the default, which is under 1 where it loses."""
    if part.is_read:
        return round(geometric_mean(row.speedup for row in part.rows), 3)
    ratios = part.default and part.default.time_ratios
    return round(geometric_mean(ratios.values()), 3) if ratios else None


def _print_table(lines: Sequence[dict[str, Any]]) -> None:
    columns = ("server", "default", "winner", "gain", "tuned_over_untuned", "tuned_over_default")
    for row in [dict(zip(columns, columns, strict=True)), *lines]:
        print(*(f"{row[column]!s:22}" for column in columns))


def main() -> None:
    shapes = SHAPES | SERVERS | SGLANG_SHAPES
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", nargs="+", choices=shapes)
    parser.add_argument("--engine", type=EngineName, choices=EngineName, default=EngineName.VLLM)
    parser.add_argument("--all-backends", action="store_true")
    parser.add_argument("--counts", type=int, default=250)
    args = parser.parse_args()
    options, lines = Options(engine=args.engine, compare_backends=args.all_backends), []
    names = args.only or (SERVERS if args.engine is EngineName.VLLM else SGLANG_SHAPES)
    with open_benchmarker(WORKERS[options.engine]) as benchmarker:
        print(json.dumps(asdict(benchmarker.environment)))
        for name in names:
            result, figures = measure(benchmarker, shapes[name], options, args.counts)
            result.write(args.out / name)
            lines.append({"server": name} | figures)
            print(json.dumps(lines[-1]), flush=True)
    _print_table(lines)


if __name__ == "__main__":
    main()
