"""Times a tuning's LoRA configs again, against vLLM's without the variable. Needs a GPU and vLLM.

    python -m benchmarks.lora tuned/result.json

A line of JSON is printed for each shape, adapter count and rank: without and with the plugin.
"""

import argparse
import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from benchmarks.audit import audit, figures
from moetune import Result
from moetune._kernel.config import Config, ConfigByTokens
from moetune._kernel.setup import BenchmarkSpec
from moetune._runner.ray_benchmarker import open_benchmarker
from moetune._runner.workers import WORKERS


def _choices(
    ours: ConfigByTokens, baseline: ConfigByTokens, tokens: Sequence[int]
) -> list[tuple[Config, ...]]:
    return [(ours.at(count), baseline.at(count), baseline.at(count)) for count in tokens]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("result", type=Path)
    result = Result.read(parser.parse_args().result)
    with open_benchmarker(WORKERS["vllm"]) as benchmarker:
        for shape, lora in ((part.shape, lora) for part in result.shapes for lora in part.lora):
            tokens = tuple(row.tokens for row in lora.rows)
            spec = BenchmarkSpec(shape, tokens, with_lora=True, adapters=lora.adapters)
            baseline = benchmarker.load(spec).baseline
            stock = ConfigByTokens.of(
                (n, c._replace(naive=None).pack()) for n, c in lora.steps.items()
            )
            edges = [n for start in lora.steps for n in (start - 1, start) if n]
            found = {"shape": str(shape), "adapters": str(lora.adapters)}
            for name, ours in {"stock": stock, "plugin": lora.schedule}.items():
                points = audit(benchmarker, spec, edges, partial(_choices, ours, baseline))
                found[name] = figures(tokens, points)["over_engine"] | {"audited": len(points)}
            print(json.dumps(found), flush=True)


if __name__ == "__main__":
    main()
