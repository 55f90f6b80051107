"""Tunes eleven shapes, one of them under steeper skews too, in one run. Needs a GPU and vLLM.

    python -m benchmarks.shapes OUT [--engine sglang] [--only NAME ...] [--rivals FILE]
        [--redraws N] [--counts N] [--also TOKENS ...]

For SGLang it tunes four. It watches the memory and audits each file. OUT gets each shape's files
and every audited point. A line of JSON is printed for each shape. With the file that
benchmarks.neighbours writes, it also times each of our files against those winners. With
--redraws it times the tuned token counts on N more routing samples, and gives the spread.
The token counts of --also are audited and resampled, besides the others.
"""

import argparse
import json
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from itertools import chain
from pathlib import Path

from benchmarks.audit import (
    RANDOM_COUNTS,
    audit,
    figures,
    match_figures,
    matches,
    resamples,
    spread,
)
from benchmarks.memory import MemoryWatch
from benchmarks.neighbours import read_winners
from benchmarks.suite import ALONE, SGLANG_SHAPES, SHAPES, expert_counts
from moetune._formats.engines import ENGINES, EngineName
from moetune._kernel.config import Config
from moetune._kernel.protocol import WorkerFactory
from moetune._kernel.setup import BenchmarkSpec, Environment, Routing
from moetune._kernel.shape import Shape
from moetune._records.options import DEFAULT_TOKENS, Options
from moetune._records.shape_result import ShapeResult, mean_speedup
from moetune._runner.process import EngineProcess
from moetune._runner.ray_benchmarker import open_benchmarker
from moetune._runner.ray_runtime import local_worker_env
from moetune._runner.workers import WORKERS
from moetune._tuning.hooks import SearchHooks
from moetune._tuning.shape import tune_shape


def _choices(
    loader: EngineProcess, shape: Shape, folder: Path, tokens: Sequence[int]
) -> list[tuple[Config, ...]]:
    return list(loader.call("at", shape, tokens, str(folder.resolve())))


def _write(part: ShapeResult, environment: Environment, folder: Path) -> None:
    engine, version = ENGINES[environment.engine], environment.triton_version
    files = folder / engine.subfolder(version)
    files.mkdir(parents=True, exist_ok=True)
    for name, table in part.config_files.items():
        (files / name).write_text(engine.file_text(table, version))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--engine", type=EngineName, choices=EngineName, default=EngineName.VLLM)
    parser.add_argument("--only", nargs="+", choices=SHAPES | SGLANG_SHAPES)
    parser.add_argument("--rivals", type=read_winners, default={})
    parser.add_argument("--redraws", type=int, choices=range(2, 101), metavar="2..100")
    parser.add_argument("--counts", type=int, default=RANDOM_COUNTS, help="random ones to audit")
    parser.add_argument("--also", type=int, nargs="+", default=(), metavar="TOKENS")
    args = parser.parse_args()
    most = BenchmarkSpec(SHAPES["qwen3"], DEFAULT_TOKENS).max_tokens
    if beyond := [count for count in args.also if not 1 <= count <= most]:
        parser.error(f"--also takes token counts from 1 to {most}, not {beyond[0]}")
    names = args.only or (SHAPES if args.engine is EngineName.VLLM else SGLANG_SHAPES)
    memory, worker_env = MemoryWatch(), local_worker_env()
    path = ":".join(filter(None, [str(Path(__file__).parents[1]), worker_env.env["PYTHONPATH"]]))
    worker_env = replace(worker_env, env={**worker_env.env, "PYTHONPATH": path})
    factory = WorkerFactory(f"benchmarks.{args.engine}_choices", "Choices")
    with (
        closing(EngineProcess(worker_env, factory)) as loader,
        open_benchmarker(WORKERS[args.engine]) as benchmarker,
    ):
        print(json.dumps(asdict(benchmarker.environment)))
        for name in names:
            started, folder = time.monotonic(), args.out / name
            shape = (SHAPES | SGLANG_SHAPES)[name]
            counts = expert_counts(name)
            routing = Routing.SKEWED if name == ALONE else Routing.BOTH
            options = Options(engine=args.engine, expert_counts=counts, routing=routing)
            part = tune_shape(benchmarker, shape, options, SearchHooks())
            facts = {
                "shape": name,
                "seconds": round(time.monotonic() - started),
                "memory_gib": memory.peak_gib(),
                "claimed": round(mean_speedup(part.rows), 3),
            } | part.model_dump(include={"baseline", "configs_tried", "dropped", "warnings"})
            _write(part, benchmarker.environment, folder)
            spec = BenchmarkSpec(shape, DEFAULT_TOKENS, expert_counts=counts)
            keys = chain(*part.config_files.values(), args.also)
            choose = partial(_choices, loader, shape, folder)
            points = audit(benchmarker, spec, keys, choose, args.counts)
            record: dict[str, object] = {"result": part.model_dump(mode="json")}
            record["points"] = list(map(asdict, points))
            if name in args.rivals:
                found = matches(benchmarker, spec, args.rivals[name], choose)
                record["matches"] = list(map(asdict, found))
                facts["rival"] = match_figures(found)
            if args.redraws:
                samples = resamples(benchmarker, spec, choose, args.redraws, args.also)
                record["redraws"] = [[asdict(point) for point in each] for each in samples]
                facts["spread"] = spread(DEFAULT_TOKENS, samples)
            (folder / "audit.json").write_text(json.dumps(record))
            print(json.dumps(facts | figures(DEFAULT_TOKENS, points)), flush=True)


if __name__ == "__main__":
    main()
