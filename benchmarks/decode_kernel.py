"""Tunes the decode kernel for earlier results, and times it again on new routings. Needs a GPU.

    python -m benchmarks.decode_kernel RESULT ...

Each RESULT is a folder that `benchmarks.servers` or `moetune tune` wrote. The result with the
decode kernel goes to RESULT/decode, so that `moetune verify` can take either. A line of JSON is
printed for each shape: the seconds that the kernel added, and by token count its speed-up over
tuned Triton and its time over the roofline.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

from moetune import Result
from moetune._kernel.benchmark import BenchmarkRequest, ShapeBenchmarker
from moetune._kernel.setup import BenchmarkSpec
from moetune._records.result import ShapeResult, result_path
from moetune._runner.ray_benchmarker import open_benchmarker
from moetune._runner.workers import WORKERS
from moetune._search.accept.paired import median_speedup, paired_timing
from moetune._tuning.decode import with_decode

_SAMPLES, _SEED = 16, 2


def audit(benchmarker: ShapeBenchmarker, part: ShapeResult) -> dict[str, Any]:
    if not (part.decode and part.decode.rows):
        raise RuntimeError(f"The kernel did not run: {part.decode}")
    rows, tuned = part.decode.rows, part.schedule
    speedups = {row.tokens: 1.0 for row in rows}
    benchmarker.load(BenchmarkSpec(part.shape, tuple(speedups), seed=_SEED, with_decode=True))
    requests = [
        BenchmarkRequest((tuned.at(count), config.pack()), count, 1 + _SAMPLES, held_out=True)
        for count, config in part.decode.table.items()
    ]
    for request, outcome in zip(requests, benchmarker.run(requests), strict=True):
        if (paired := paired_timing(outcome)) is None:
            raise RuntimeError(f"A config fails at {request.tokens} tokens: {outcome}")
        speedups[request.tokens] = median_speedup(paired[0].repetitions, paired[1].repetitions)
    return {
        "over_tuned_triton": {count: round(each, 3) for count, each in speedups.items()},
        "over_roofline": {r.tokens: round(r.after_us / r.floor_us, 2) for r in rows if r.floor_us},
        "configs": {count: str(config) for count, config in part.decode.table.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    paths = [result_path(each) for each in parser.parse_args().results]
    with open_benchmarker(WORKERS["vllm"]) as benchmarker:
        for path in paths:
            result, parts = Result.read(path).without_decode(), []
            options = result.options.model_copy(update={"decode_kernel": True})
            for part in result.shapes:
                started = time.monotonic()
                parts.append(with_decode(benchmarker, part, options, lambda text: None))
                line = {"shape": str(part.shape), "seconds": round(time.monotonic() - started, 1)}
                print(json.dumps(line | audit(benchmarker, parts[-1])), flush=True)
            update = {"options": options, "shapes": tuple(parts)}
            result.model_copy(update=update).write(path.parent / "decode")


if __name__ == "__main__":
    main()
