"""Times `moetune tune` beside vLLM's own tuner, on one GPU and with cold caches.

    python -m benchmarks.against_vllm MODEL path/to/benchmark_moe.py [--cores 16 4]

benchmark_moe.py is in vLLM's source distribution, under benchmarks/kernels. Its whole run takes
hours, so a sample of its grid is timed, and the total is extrapolated. Ours is the whole
command, start-up included. The last line is JSON.
"""

import argparse
import json
import os
import random
import runpy
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.whole_command import time_ours
from moetune import Result, Shape, plan

# Its default. moetune also tunes 8,192 and 16,384 tokens, which counts against moetune.
_THEIR_TOKENS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)


def time_theirs(script: Path, shape: Shape, strata: int, cache: Path) -> dict[str, Any]:
    """Time the inner loop of vLLM's tuner, without its start-up and cache clearing."""
    os.environ["TRITON_CACHE_DIR"] = str(cache)
    import torch
    import triton

    tuner = runpy.run_path(str(script))
    torch.set_default_device("cuda")
    grid = tuner["get_configs_compute_bound"](True, None)
    sizes = (shape.experts, shape.up_width, shape.hidden, shape.top_k, torch.bfloat16)

    def cost(config: dict[str, int]) -> float:
        started, skipped = time.monotonic(), Counter[str]()
        for tokens in _THEIR_TOKENS:
            try:
                tuner["benchmark_config"](config, tokens, *sizes, False, False, num_iters=20)
            except (triton.runtime.autotuner.OutOfResources, RuntimeError) as error:
                skipped[type(error).__name__] += 1  # vLLM's tuner skips these too.
        seconds = time.monotonic() - started
        print(f"{seconds:5.1f} s {config}, skipped token counts: {dict(skipped)}", flush=True)
        return seconds

    cost(grid[0] | {"GROUP_SIZE_M": 2})  # what only the first config pays; this is not in the grid
    return extrapolate(grid, cost, strata)


def extrapolate(
    grid: Sequence[dict[str, int]], cost: Callable[[dict[str, int]], float], strata: int
) -> dict[str, Any]:
    """Estimate the whole grid's time from two random configs in each stratum.

    A config that spills registers costs ten times as much as another, so a plain sample would be
    decided by how many of those it happens to hold.
    """

    def register_pressure(config: dict[str, int]) -> tuple[float, int]:
        tile = config["BLOCK_SIZE_M"] * config["BLOCK_SIZE_N"]
        return tile / config["num_warps"], config["BLOCK_SIZE_K"]

    ordered, rng = sorted(grid, key=register_pressure), random.Random(0)
    total = variance = 0.0
    for index in range(strata):
        stratum = ordered[index * len(grid) // strata : (index + 1) * len(grid) // strata]
        costs = list(map(cost, rng.sample(stratum, 2)))
        total += len(stratum) * statistics.mean(costs)
        variance += len(stratum) ** 2 * statistics.variance(costs) / 2
    return {
        "grid": len(grid),
        "sampled": 2 * strata,
        "seconds": round(total),
        "standard_error": round(variance**0.5),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="with bf16 weights")
    parser.add_argument("script", type=Path)
    parser.add_argument("--cores", type=int, nargs="+", default=[16, 4])
    parser.add_argument("--strata", type=int, default=16, help="two configs are timed in each")
    args = parser.parse_args()
    (shape,) = plan(args.model)
    if shape.dtype != "bfloat16":
        parser.error("the model must have bf16 weights")
    with tempfile.TemporaryDirectory() as folder:
        ours = [
            time_ours(
                [args.model, "--moe-backend=triton", "--no-kernels"], cores, Path(folder, "out")
            )
            for cores in args.cores
        ]
        environment = Result.read(Path(folder, "out", "result.json")).environment
        theirs = time_theirs(args.script, shape, args.strata, Path(folder, "cache"))
    for run in ours:
        run["times_faster"] = round(theirs["seconds"] / run["seconds"])
    print(
        json.dumps({"environment": vars(environment), "vllm_extrapolated": theirs, "moetune": ours})
    )


if __name__ == "__main__":
    main()
