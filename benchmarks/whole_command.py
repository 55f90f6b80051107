"""Times the whole `moetune tune` command, start-up included, with a cold cache. Needs a GPU.

    python -m benchmarks.whole_command [--cores 16 4] [--runs 3] -- MODEL [OPTION ...]

With --moe-backend triton, no other backend is timed. The command's own lines of progress show where
the time goes. The last line is JSON.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.memory import MemoryWatch
from moetune import Result


def time_ours(arguments: Sequence[str], cores: int, out: Path) -> dict[str, Any]:
    cpus = ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))
    command = [sys.executable, "-m", "moetune", "tune", *arguments, f"--out={out}"]
    memory, started = MemoryWatch(), time.monotonic()
    subprocess.run(["taskset", "-c", cpus, *command], check=True)
    seconds = time.monotonic() - started
    result = Result.read(out / "result.json")
    return {
        "cores": cpus.count(",") + 1,
        "seconds": round(seconds, 1),
        "memory_gib": memory.peak_gib(),
        "configs_tried": result.configs_tried,
        "speedup": round(result.speedup, 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arguments", nargs="+", help="of moetune tune")
    parser.add_argument("--cores", type=int, nargs="+", default=[16, 4])
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    medians = {}
    for cores in args.cores:
        runs = []
        for _ in range(args.runs):
            with tempfile.TemporaryDirectory() as folder:
                runs.append(time_ours(args.arguments, cores, Path(folder)))
            print(json.dumps(runs[-1]), flush=True)
        medians[runs[0]["cores"]] = median(run["seconds"] for run in runs)
    print(json.dumps({"median_seconds_by_cores": medians}))


if __name__ == "__main__":
    main()
