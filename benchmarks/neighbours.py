"""A second opinion on the search: a plain hill climb. Needs a GPU and vLLM.

    python -m benchmarks.neighbours WINNERS.json [--only NAME ...]

It has one goal, the shortest time at each token count under one routing. It owes no margin and
no promise for other routings or token counts. `benchmarks.shapes --rivals` races its winners.
"""

import argparse
import json
import time
from pathlib import Path

from benchmarks.suite import SHAPES, expert_counts
from moetune._kernel.benchmark import Heat, ShapeBench, Timing
from moetune._kernel.config import KEYS, Config
from moetune._kernel.setup import Load, Routing
from moetune._runner.ray_benchmarker import open_bench
from moetune._runner.workers import VLLM_WORKERS as WORKERS
from moetune._search.accept.paired import typical
from moetune._search.pending import Backlog
from moetune._search.refine.neighbours import (
    DEEPER_FOR_STAGES,
    WIDER_WITH_WARPS,
    neighbours,
    singles,
)
from moetune._search.space import SEEDS, candidates, depths
from moetune._search.timings import Findings

TOKENS = tuple(2**power for power in range(14))
_STEPS, _FINALISTS, _FINAL_ROUNDS = 3, 3, 10
_TILES = (16, 32, 64, 128, 256)
MOVES = (
    *singles(KEYS),
    {"BLOCK_SIZE_N": 1, "BLOCK_SIZE_K": -1},
    WIDER_WITH_WARPS,
    {"BLOCK_SIZE_M": 1, "BLOCK_SIZE_N": -1},
    DEEPER_FOR_STAGES,
)


def climb(bench: ShapeBench, load: Load) -> dict[int, Config]:
    """From the engine's choices and our own seeds, through the leader's neighbours."""
    setup, block = bench.load(load), load.shape.block_shape
    ks = depths(min(block) if block else None)
    values = (_TILES, _TILES, ks, (1, 4, 8, 16, 32, 64), (2, 4, 8), (2, 3, 4, 5, 6, 7, 8))
    axes = dict(zip(KEYS, values, strict=True))
    space = candidates(load.shape, setup.shared_memory, axes)
    allowed = {config[:6] for config in (setup.grid.configs if setup.grid else space)}
    seeds = [c._replace(block_k=min(c.block_k, ks[-1]), extra=setup.needed_keys) for c in SEEDS]

    findings = Findings.empty(load.tokens)
    backlog = Backlog(bench, findings, {count: setup.baseline.at(count) for count in load.tokens})
    for schedule in filter(None, (setup.baseline, setup.heuristic)):
        backlog.start((schedule.at(count), count) for count in load.tokens)
    trials = [(seed, count) for seed in seeds for count in load.tokens]
    for _ in range(1 + _STEPS):
        backlog.start((config, count) for config, count in trials if config[:6] in allowed)
        backlog.settle()
        leaders = {count: findings.ranking(count)[0] for count in load.tokens}
        trials = [(c, n) for n, leader in leaders.items() for c in neighbours(leader, axes, MOVES)]

    finals = [Heat(tuple(findings.ranking(n)[:_FINALISTS]), n, _FINAL_ROUNDS) for n in load.tokens]
    winners = {}
    for count, outcome in zip(load.tokens, bench.run(finals), strict=True):
        times = {c: typical(timing) for c, timing in outcome.items() if isinstance(timing, Timing)}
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
    with open_bench(WORKERS) as bench:
        for name in args.only or SHAPES:
            started, counts = time.monotonic(), expert_counts(name)
            routing = Routing.SKEWED if counts else Routing.UNIFORM
            winners = climb(bench, Load(SHAPES[name], TOKENS, "auto", counts, routing=routing))
            tables[name] = {count: config.settings() for count, config in winners.items()}
            args.out.write_text(json.dumps(tables))
            print(f"{name}: {time.monotonic() - started:.0f} s", flush=True)


if __name__ == "__main__":
    main()
