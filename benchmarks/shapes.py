"""Tunes ten shapes, one of them under steeper skews too, in one run. Needs a GPU and vLLM.

    python -m benchmarks.shapes OUT [--only NAME ...]

It watches the memory and audits each file. OUT gets each shape's files and every audited point.
A line of JSON is printed for each shape.
"""

import argparse
import json
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from benchmarks.audit import Point, audit
from benchmarks.memory import MemoryWatch
from moetune._bench import Routing
from moetune._config import Config
from moetune._engines.vllm.files import file_text
from moetune._engines.vllm.workers import WORKERS
from moetune._measure.bench import open_bench
from moetune._measure.process import START_SECONDS, EngineProcess
from moetune._measure.protocol import Recipe
from moetune._measure.runtime import local_host
from moetune._options import Options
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


def _expert_counts(name: str) -> tuple[int, ...] | None:
    ranks = range(1, SHAPES[name].routed_experts + 1)
    return tuple(round(1e6 / rank ** SKEWS[name]) for rank in ranks) if name in SKEWS else None


def figures(part: ShapeResult, points: Sequence[Point]) -> dict[str, Any]:
    """Means and bests are over the tuned token counts, and the worst is over all."""
    tuned = [point for point in points if point.tokens in {row.tokens for row in part.rows}]

    def by_routing(speedups: list[tuple[float, ...]]) -> dict[str, Any]:
        return {
            name: {"mean": round(geometric_mean(each), 3), "best": round(max(each), 3)}
            for name, each in zip(("uniform", "skewed"), zip(*speedups, strict=True), strict=True)
        }

    worst = min(points, key=lambda point: min(point.over_vllm))
    return {
        "claimed": round(mean_speedup(part.rows), 3),
        "baseline": part.baseline,
        "over_vllm": by_routing([point.over_vllm for point in tuned]),
        "over_heuristic": by_routing([point.over_heuristic for point in tuned]),
        "audited": len(points),
        "changed": sum(point.changed for point in points),
        "worst": {"tokens": worst.tokens, "speedup": min(worst.over_vllm)},
        "warnings": part.warnings,
    }


def _choices(
    loader: EngineProcess, shape: Shape, folder: Path, tokens: Sequence[int]
) -> list[tuple[Config, ...]]:
    return list(loader.call("at", shape, tokens, str(folder.resolve()), patience=START_SECONDS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", nargs="+", choices=SHAPES, default=list(SHAPES))
    args = parser.parse_args()
    memory, host = MemoryWatch(), local_host()
    path = ":".join(filter(None, [str(Path(__file__).parents[1]), host.env["PYTHONPATH"]]))
    host = replace(host, env={**host.env, "PYTHONPATH": path})
    recipe = Recipe("benchmarks.vllm_choices", "Choices")
    with closing(EngineProcess(host, recipe)) as loader, open_bench(WORKERS) as bench:
        print(json.dumps(asdict(bench.environment)))
        for name in args.only:
            started, folder = time.monotonic(), args.out / name
            counts = _expert_counts(name)
            routing = Routing.SKEWED if name == ALONE else Routing.BOTH
            options = Options(expert_counts=counts, routing=routing)
            part = tune_shape(bench, SHAPES[name], options, Watch())
            cost = {"seconds": round(time.monotonic() - started), "memory_gib": memory.peak_gib()}
            folder.mkdir(parents=True, exist_ok=True)
            for file, table in part.tables.items():
                (folder / file).write_text(file_text(table, bench.environment.triton_version))
            points = audit(bench, part, partial(_choices, loader, part.shape, folder), counts)
            record = {"result": part.model_dump(mode="json"), "points": list(map(asdict, points))}
            (folder / "audit.json").write_text(json.dumps(record))
            print(json.dumps({"shape": name} | cost | figures(part, points)), flush=True)


if __name__ == "__main__":
    main()
