"""Tunes nine servers, and prints each one's gain over its default backend. Needs a GPU.

    python -m benchmarks.servers OUT [--only NAME ...] [--beside [NAME ...]] [--counts 100]
        [--engine sglang]

OUT gets each result. A line of JSON is printed for each server, and tables at the end. --only also
takes the suite's other shapes. For SGLang it tunes four shapes. The roofline and the backends of
--beside, by default DeepGEMM, are listed for each server that they take. The mean leaves out
Mixtral and the expert-parallel layer, on which the kernels were not developed.

The gains are of the files alone, with the decode kernel, and with all the plugin's kernels. None
has a flag. They are timed again on routings that the tuning did not see, and are geometric means
over `TOKENS`. The worst is the lowest median over 16 routing samples, at --counts random token
counts. The gain of a refinement is over the steps before it. That is by the search's own rough
timings, and so is an upper bound.
"""

import argparse
import json
import random
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from functools import cache
from itertools import pairwise
from pathlib import Path
from statistics import geometric_mean
from typing import Any
from unittest.mock import patch

from benchmarks.audit import median_speedup
from benchmarks.suite import SERVERS, SGLANG_SHAPES, SHAPES
from moetune import Result, __version__
from moetune._formats.engines import EngineName
from moetune._kernel.benchmark import BackendBenchmarker, BenchmarkRequest, Failure
from moetune._kernel.candidate import TRITON, Candidate, OnBackend
from moetune._kernel.config import ByTokens
from moetune._kernel.setup import BenchmarkSpec
from moetune._kernel.shape import Shape
from moetune._records.headline import headline
from moetune._records.options import DEFAULT_TOKENS, Options
from moetune._records.shape_result import ShapeResult
from moetune._records.verdict import choose
from moetune._runner.ray_benchmarker import open_benchmarker
from moetune._runner.workers import WORKERS
from moetune._search.refine.refinements import Refinement, refinements_for
from moetune._search.timings import SearchTimings, Trial
from moetune._tuning import shape as tuning
from moetune._tuning.hooks import SearchHooks
from moetune._tuning.tables import with_tables

TOKENS = (1, 2, 4, 8, 16, 32, 64, 256, 1024, 4096, 8192)
_SAMPLES, _SEED = 16, 2  # The tuning has used the seed 0, and the backends' timing 1.
_HELD_OUT = ("mixtral-tp2", "qwen3-ep4")
_Schedule = ByTokens[Candidate]


def _watched(
    name: str, refinement: Refinement, timings: SearchTimings, tried: dict[str, set[Trial]]
) -> Refinement:
    """Note the new trials of a refinement under its name."""
    for trials in refinement:
        new = {(config, n) for config, n in trials if config not in timings.times[n]}
        tried.setdefault(name, set()).update(new)
        yield trials


def _gains(tried: Mapping[str, set[Trial]], timings: SearchTimings) -> dict[str, float]:
    def best_without(later: Sequence[set[Trial]]) -> float:
        left_out = set[Trial]().union(*later)
        return geometric_mean(
            min(us for config, us in times.items() if (config, n) not in left_out)
            for n, times in timings.times.items()
            if n in TOKENS
        )

    best = [best_without(list(tried.values())[at:]) for at in range(len(tried) + 1)]
    return {
        name: round(before / after, 3)
        for name, (before, after) in zip(tried, pairwise(best), strict=True)
    }


def measure(
    benchmarker: BackendBenchmarker,
    shape: Shape,
    options: Options,
    counts: int,
    beside: Sequence[str] = (),
) -> tuple[Result, dict[str, Any]]:
    marks, searches = [("load", time.monotonic())], list[SearchTimings]()
    tried: dict[str, set[Trial]] = {}

    def report(fraction: float, text: str) -> None:
        phase = "load" if fraction < 0.1 else "search" if fraction < 0.85 else "validation"
        marks.append((phase, time.monotonic()))

    def watching(*args: Any) -> dict[str, Refinement]:
        chosen, timings = refinements_for(*args), args[-1]
        return {name: _watched(name, each, timings, tried) for name, each in chosen.items()}

    def save(search: str, timings: SearchTimings) -> None:
        searches.append(timings)

    with patch.object(tuning, "refinements_for", watching):
        part = tuning.tune_shape(benchmarker, shape, options, SearchHooks(report=report, save=save))

    def note(fraction: float, text: str) -> None:
        marks.append(("plugin" if 0.9 < fraction < 0.95 else "backends", time.monotonic()))

    note(0, "")
    part = with_tables(benchmarker, part, options, SearchHooks(report=note))
    marks.append(("", time.monotonic()))
    seconds = Counter[str]()
    for (phase, start), (_, end) in pairwise(marks):
        seconds[phase] += round(1000 * (end - start))

    result = Result(
        tuner_version=__version__,
        replay=False,
        created=datetime.now(UTC),
        seconds=seconds.total() / 1000,
        environment=benchmarker.environment,
        options=options,
        configs_tried=part.configs_tried,
        shapes=(part,),
    )
    tunings = {"files": part.model_copy(update={"tables": ()}), "plugin": part}
    if options.kernel_names:
        alone = options.model_copy(update={"decode_kernel": True})
        tunings["decode_kernel"] = with_tables(benchmarker, part, alone, SearchHooks())
    return result, audit(benchmarker, tunings, counts, beside) | {
        "configs_tried": part.configs_tried,
        "seconds": {phase: round(ms / 1000, 1) for phase, ms in seconds.items()},
        "refinements": _gains(tried, searches[-1]),
        "summary": headline(choose(result)),
    }


def audit(
    benchmarker: BackendBenchmarker,
    tunings: Mapping[str, ShapeResult],
    counts: int,
    beside: Sequence[str],
) -> dict[str, Any]:
    """Time each tuning of one shape again, beside the server's default."""
    part = tunings["plugin"]
    spec, rng = BenchmarkSpec(part.shape, DEFAULT_TOKENS, seed=_SEED), random.Random(1)
    untuned = _Schedule(benchmarker.load(spec).baseline.steps)
    tuned, tokens = _Schedule(part.schedule.steps), set[int]()
    own = part.default.name if part.default and part.stock_us else None
    stock, files = (_Schedule.always(OnBackend(own)),) * 2 if own else (untuned, tuned)
    if part.tables and isinstance(layer := benchmarker.prepare(own or TRITON), Failure):
        raise RuntimeError(f"The default backend cannot be built: {layer.reason}")
    while len(tokens) < counts:
        tokens.add(round(spec.max_tokens ** rng.random()))

    @cache
    def speedup(baseline: Candidate, ours: Candidate, count: int) -> float:
        if baseline == ours:
            return 1.0
        samples = tuple(range(1, 2 + _SAMPLES))
        (outcome,) = benchmarker.run(
            [BenchmarkRequest((baseline, ours), count, len(samples), samples)]
        )
        old, new = outcome.values()
        if isinstance(old, Failure) or isinstance(new, Failure):
            raise RuntimeError(f"A candidate fails at {count} tokens: {outcome}")
        return round(median_speedup(old.repetitions, new.repetitions), 3)

    def over(baseline: _Schedule, ours: _Schedule, more: Iterable[int] = ()) -> dict[int, float]:
        return {n: speedup(baseline.at(n), ours.at(n), n) for n in sorted({*TOKENS, *more})}

    gains = {
        name: over(stock, _with_plugin(files, each, own or TRITON), tokens)
        for name, each in tunings.items()
        if part.stock_us
    }
    others = {t.backend: t.speedups for t in part.tables if t.backend and not t.plugin}
    for name in (name for name in beside if name != own):
        if not isinstance(benchmarker.prepare(name), Failure):
            others[name] = over(stock, _Schedule.always(OnBackend(name)))
            benchmarker.release(name)
    floors = {row.tokens: row.floor_us for row in part.rows if row.floor_us and part.stock_us}
    others["roofline"] = {n: round(part.stock_us[n] / us, 3) for n, us in floors.items()}
    return {name: _mean(each) for name, each in gains.items()} | {
        "default": part.backend and part.backend.name,
        "tuned_over_untuned": _mean(over(untuned, tuned)),
        "worst": {name: min(each.items(), key=lambda x: x[1]) for name, each in gains.items()},
        "by_tokens": gains | others,
    }


def _with_plugin(schedule: _Schedule, part: ShapeResult, backend: str) -> _Schedule:
    table = part.table(None, plugin=True)
    for each in table.plugin.ranges if table and table.plugin else ():
        kernel = OnBackend(backend, each.kernel, tuple(sorted(each.parameters.items())))
        schedule = schedule.replace(each.first, each.last, kernel)
    return schedule


def _mean(speedups: Mapping[int, float]) -> float:
    return round(geometric_mean(speedups[count] for count in TOKENS), 3)


def _print_tables(lines: Sequence[dict[str, Any]]) -> None:
    columns = ("server", "default", "tuned_over_untuned", "files", "decode_kernel", "plugin")
    known = [line for line in lines if line["server"] not in _HELD_OUT]
    whole = (c for c in columns[2:] if known and all(c in line for line in known))
    means = {c: f"{geometric_mean(line[c] for line in known):.3f}" for c in whole}
    for row in [dict(zip(columns, columns, strict=True)), *lines, {"server": "mean"} | means]:
        print(*(f"{row.get(column, '')!s:22}" for column in columns))
    print(f"\n{'Over the default':42}", *(f"{count:5}" for count in TOKENS))
    for line in lines:
        for name, speedups in line["by_tokens"].items():
            cells = (f"{speedups[n]:5.2f}" if n in speedups else "    -" for n in TOKENS)
            print(f"{line['server']:22}{name:20}", *cells)


def main() -> None:
    shapes = SHAPES | SERVERS | SGLANG_SHAPES
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", nargs="+", choices=shapes)
    parser.add_argument("--engine", type=EngineName, choices=EngineName, default=EngineName.VLLM)
    parser.add_argument("--beside", nargs="*", default=["deep_gemm"], metavar="BACKEND")
    parser.add_argument("--counts", type=int, default=100)
    args = parser.parse_args()
    options = Options(engine=args.engine)
    lines, is_vllm = [], args.engine is EngineName.VLLM
    names = args.only or ([*SERVERS, *_HELD_OUT] if is_vllm else SGLANG_SHAPES)
    with open_benchmarker(WORKERS[options.engine]) as benchmarker:
        print(json.dumps(asdict(benchmarker.environment)))
        for name in names:
            result, figures = measure(
                benchmarker, shapes[name], options, args.counts, args.beside * is_vllm
            )
            result.write(args.out / name)
            lines.append({"server": name} | figures)
            print(json.dumps(lines[-1]), flush=True)
    _print_tables(lines)


if __name__ == "__main__":
    main()
