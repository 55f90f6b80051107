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
from moetune._kernel.config import Config, Schedule
from moetune._kernel.setup import Load
from moetune._runner.ray_benchmarker import open_bench
from moetune._runner.workers import VLLM_WORKERS as WORKERS


def _choices(ours: Schedule, theirs: Schedule, tokens: Sequence[int]) -> list[tuple[Config, ...]]:
    return [(ours.at(count), theirs.at(count), theirs.at(count)) for count in tokens]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("result", type=Path)
    result = Result.read(parser.parse_args().result)
    with open_bench(WORKERS) as bench:
        for shape, lora in ((part.shape, lora) for part in result.shapes for lora in part.lora):
            tokens = tuple(row.tokens for row in lora.rows)
            load = Load(shape, tokens, with_lora=True, adapters=lora.adapters)
            theirs = bench.load(load).baseline
            stock = Schedule.of((n, c._replace(naive=None).pack()) for n, c in lora.steps.items())
            edges = [n for start in lora.steps for n in (start - 1, start) if n]
            found = {"shape": str(shape), "adapters": str(lora.adapters)}
            for name, ours in {"stock": stock, "plugin": lora.schedule}.items():
                points = audit(bench, load, edges, partial(_choices, ours, theirs))
                found[name] = figures(tokens, points)["over_engine"] | {"audited": len(points)}
            print(json.dumps(found), flush=True)


if __name__ == "__main__":
    main()
