"""Searches by a plain hill climb, as a check on moetune's search. Needs a GPU and vLLM.

python -m benchmarks.neighbours WINNERS.json [--only NAME ...]

It only looks for the shortest time at each token count under one routing, and guarantees nothing
for other routings or token counts. `benchmarks.shapes --rivals` times its winners against ours.
"""

import argparse
import json
import time
from pathlib import Path

from benchmarks.suite import SHAPES, expert_counts
from moetune._kernel.benchmark import BenchmarkRequest, ShapeBenchmarker, Timing
from moetune._kernel.config import Config
from moetune._kernel.parameters import KEYS
from moetune._kernel.setup import BenchmarkSpec, Routing
from moetune._runner.ray_benchmarker import open_benchmarker
from moetune._runner.workers import WORKERS
from moetune._search.accept.paired import typical
from moetune._search.pending import PendingBatches
from moetune._search.refine.neighbours import neighbours
from moetune._search.space import SEEDS, block_k_values, candidates
from moetune._search.timings import SearchTimings

TOKENS = tuple(2**power for power in range(14))
_ITERATIONS, _FINALISTS, _REPETITIONS = 3, 3, 10
_TILES = (16, 32, 64, 128, 256)
STEPS = (
    *({key: 1} for key in KEYS),
    {"BLOCK_SIZE_N": 1, "BLOCK_SIZE_K": -1},
    {"BLOCK_SIZE_N": 1, "num_warps": 1},
    {"BLOCK_SIZE_M": 1, "BLOCK_SIZE_N": -1},
    {"BLOCK_SIZE_K": 1, "num_stages": -1},
)


def climb(benchmarker: ShapeBenchmarker, spec: BenchmarkSpec) -> dict[int, Config]:
    """Climb from the engine's configs and our seeds, through the best config's neighbours."""
    kernel_info, block = benchmarker.load(spec), spec.shape.block_shape
    ks = block_k_values(min(block) if block else None)
    values = (_TILES, _TILES, ks, (1, 4, 8, 16, 32, 64), (2, 4, 8), (2, 3, 4, 5, 6, 7, 8))
    axes = dict(zip(KEYS, values, strict=True))
    space = candidates(spec.shape, kernel_info.shared_memory, axes)
    allowed = {config[:6] for config in (kernel_info.grid.configs if kernel_info.grid else space)}
    seeds = [
        c._replace(block_k=min(c.block_k, ks[-1]), extra=kernel_info.needed_keys) for c in SEEDS
    ]

    timings = SearchTimings.empty(spec.tokens)
    pending = PendingBatches(benchmarker, timings, kernel_info.baseline)
    for by_tokens in filter(None, (kernel_info.baseline, kernel_info.heuristic)):
        pending.start((by_tokens.at(count), count) for count in spec.tokens)
    trials = [(seed, count) for seed in seeds for count in spec.tokens]
    for _ in range(1 + _ITERATIONS):
        pending.start((config, count) for config, count in trials if config[:6] in allowed)
        pending.drain()
        best_configs = {count: timings.ranking(count)[0] for count in spec.tokens}
        trials = [(c, n) for n, best in best_configs.items() for c in neighbours(best, axes, STEPS)]

    finals = [
        BenchmarkRequest(tuple(timings.ranking(n)[:_FINALISTS]), n, _REPETITIONS)
        for n in spec.tokens
    ]
    winners = {}
    for count, outcome in zip(spec.tokens, benchmarker.run(finals), strict=True):
        timed = (c for c in timings.times[count] if c in outcome)
        times = {c: typical(timing) for c in timed if isinstance(timing := outcome[c], Timing)}
        winners[count] = min(times, key=times.__getitem__)
    return winners


def read_winners(path: str) -> dict[str, dict[int, Config]]:
    return {
        name: {int(count): Config.from_settings(settings) for count, settings in table.items()}
        for name, table in json.loads(Path(path).read_text()).items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", nargs="+", choices=SHAPES)
    args = parser.parse_args()
    tables = {}
    with open_benchmarker(WORKERS["vllm"]) as benchmarker:
        for name in args.only or SHAPES:
            started, counts = time.monotonic(), expert_counts(name)
            routing = Routing.SKEWED if counts else Routing.UNIFORM
            winners = climb(
                benchmarker, BenchmarkSpec(SHAPES[name], TOKENS, "auto", counts, routing=routing)
            )
            tables[name] = {count: config.settings() for count, config in winners.items()}
            args.out.write_text(json.dumps(tables))
            print(f"{name}: {time.monotonic() - started:.0f} s", flush=True)


if __name__ == "__main__":
    main()
