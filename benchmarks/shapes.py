"""Tunes ten shapes, one of them under steeper skews too, in one run. Needs a GPU and vLLM.

    python -m benchmarks.shapes OUT [--engine sglang] [--only NAME ...]

For SGLang it tunes four. It watches the memory and audits each file. OUT gets each shape's files
and every audited point. A line of JSON is printed for each shape.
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

from benchmarks.audit import audit, figures
from benchmarks.memory import MemoryWatch
from moetune._bench import Environment, Load, Routing
from moetune._config import Config
from moetune._engines.catalogue import ENGINES, EngineName
from moetune._engines.workers import WORKERS
from moetune._measure.bench import open_bench
from moetune._measure.process import START_SECONDS, EngineProcess
from moetune._measure.protocol import Recipe
from moetune._measure.runtime import local_host
from moetune._options import DEFAULT_TOKENS, Options
from moetune._result import ShapeResult, mean_speedup
from moetune._shape import Shape
from moetune._tune_shape import Watch, tune_shape


def _shape(experts: int, width: int, hidden: int, top_k: int, ranks: int = 1) -> Shape:
    return Shape(experts=experts, intermediate=width, hidden=hidden, top_k=top_k, ranks=ranks)


def _fp8(shape: Shape, block: int) -> Shape:
    return replace(shape, dtype="fp8_w8a8", block_shape=(block, block))


SHAPES = {
    "qwen3": _shape(128, 768, 2048, 8),
    "qwen3-tp2": _shape(128, 384, 2048, 8, 2),
    "qwen3-tp4": _shape(128, 192, 2048, 8, 4),
    "qwen3-fp8": _fp8(_shape(128, 768, 2048, 8), 128),
    "qwen3-fp8-tp4": _fp8(_shape(128, 192, 2048, 8, 4), 64),
    "qwen3-fp8-tp8": _fp8(_shape(128, 96, 2048, 8, 8), 32),
    "kimi-vl": _shape(16, 1408, 2048, 6),
    "mixtral-tp2": _shape(8, 7168, 4096, 2, 2),
    "glm-air-fp8-tp4": replace(_shape(128, 352, 4096, 8, 4), dtype="fp8_w8a8", per_channel=True),
    "deepseek-fp8-tp8": _fp8(_shape(256, 256, 7168, 8, 8), 128),
}
# As a user's expert counts would give them: popularity falls as rank to this power.
ALONE = "qwen3-skew-1.5-alone"  # with --routing skewed
SKEWS = {"qwen3-skew-1": 1.0, "qwen3-skew-1.5": 1.5, ALONE: 1.5}
SHAPES |= dict.fromkeys(SKEWS, SHAPES["qwen3"])
SGLANG_SHAPES = {
    "kimi-vl": SHAPES["kimi-vl"],
    "kimi-vl-ep4": replace(SHAPES["kimi-vl"], remote_experts=48, ranks=4),
    "qwen3-vl": SHAPES["qwen3"],
    "qwen3-vl-ep4": replace(SHAPES["qwen3"], experts=32, remote_experts=96, ranks=4),
}


def _expert_counts(name: str) -> tuple[int, ...] | None:
    ranks = range(1, SHAPES["qwen3"].routed_experts + 1)
    return tuple(round(1e6 / rank ** SKEWS[name]) for rank in ranks) if name in SKEWS else None


def _choices(
    loader: EngineProcess, shape: Shape, folder: Path, tokens: Sequence[int]
) -> list[tuple[Config, ...]]:
    return list(loader.call("at", shape, tokens, str(folder.resolve()), patience=START_SECONDS))


def _write(part: ShapeResult, environment: Environment, folder: Path) -> None:
    engine, version = ENGINES[environment.engine], environment.triton_version
    files = folder / engine.subfolder(version)
    files.mkdir(parents=True, exist_ok=True)
    for name, table in part.tables.items():
        (files / name).write_text(engine.file_text(table, version))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--engine", type=EngineName, choices=EngineName, default=EngineName.VLLM)
    parser.add_argument("--only", nargs="+", choices=SHAPES | SGLANG_SHAPES)
    args = parser.parse_args()
    names = args.only or (SHAPES if args.engine is EngineName.VLLM else SGLANG_SHAPES)
    memory, host = MemoryWatch(), local_host()
    path = ":".join(filter(None, [str(Path(__file__).parents[1]), host.env["PYTHONPATH"]]))
    host = replace(host, env={**host.env, "PYTHONPATH": path})
    recipe = Recipe(f"benchmarks.{args.engine}_choices", "Choices")
    with closing(EngineProcess(host, recipe)) as loader, open_bench(WORKERS[args.engine]) as bench:
        print(json.dumps(asdict(bench.environment)))
        for name in names:
            started, folder = time.monotonic(), args.out / name
            shape = (SHAPES | SGLANG_SHAPES)[name]
            counts = _expert_counts(name)
            routing = Routing.SKEWED if name == ALONE else Routing.BOTH
            options = Options(engine=args.engine, expert_counts=counts, routing=routing)
            part = tune_shape(bench, shape, options, Watch())
            facts = {
                "shape": name,
                "seconds": round(time.monotonic() - started),
                "memory_gib": memory.peak_gib(),
                "claimed": round(mean_speedup(part.rows), 3),
            } | part.model_dump(include={"baseline", "configs_tried", "dropped", "warnings"})
            _write(part, bench.environment, folder)
            load = Load(shape, DEFAULT_TOKENS, expert_counts=counts)
            keys = chain(*part.tables.values())
            points = audit(bench, load, keys, partial(_choices, loader, shape, folder))
            record = {"result": part.model_dump(mode="json"), "points": list(map(asdict, points))}
            (folder / "audit.json").write_text(json.dumps(record))
            print(json.dumps(facts | figures(DEFAULT_TOKENS, points)), flush=True)


if __name__ == "__main__":
    main()
