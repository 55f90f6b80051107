"""How close the search comes to the best config of each recording. Needs no GPU.

python -m benchmarks.search_quality recordings/*.json.gz [--noise 0.01 --repeats 10]
"""

import argparse
import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean

from moetune._kernel.benchmark import Benchmarker, BenchmarkRequest, Failure, Outcome
from moetune._kernel.candidate import Candidate
from moetune._kernel.config import Config
from moetune._kernel.setup import BenchmarkSpec, Environment, KernelInfo
from moetune._records.options import Options
from moetune._records.shape_result import ShapeResult
from moetune._tuning.hooks import SearchHooks
from moetune._tuning.replay import read_recording
from moetune._tuning.shape import tune_shape
from moetune._worker.replay import Recording, ReplayTimer


class ReplayBenchmarker(Benchmarker):
    """Replays in this process, which spares starting Ray."""

    def __init__(self, recording: Recording) -> None:
        self._timer = ReplayTimer(recording)
        self.asked: set[Candidate] = set()

    @property
    def environment(self) -> Environment:
        return self._timer.environment()

    def load(self, spec: BenchmarkSpec) -> KernelInfo:
        return self._timer.load(spec)

    def run(self, requests: Sequence[BenchmarkRequest]) -> list[Outcome]:
        self.asked.update(config for request in requests for config in request.configs)
        return [self._timer.run(request) for request in requests]


def losses(recording: Recording, result: ShapeResult) -> list[float]:
    """Return the written config's recorded time over the best one's, at each token count."""
    timed = {config: row for config, row in recording.rows.items() if not isinstance(row, Failure)}
    return [
        timed[Config.from_settings(result.configs[tokens])][tokens]
        / min(row[tokens] for row in timed.values())
        for tokens in recording.defaults
    ]


def disturbed(recording: Recording, noise: float, seed: int) -> Recording:
    """Return the recording with noise added, which shows whether a good result was only luck."""
    rng = random.Random(seed)
    rows = {
        config: row
        if isinstance(row, Failure)
        else {tokens: us * rng.lognormvariate(0, noise) for tokens, us in row.items()}
        for config, row in recording.rows.items()
    }
    return replace(recording, rows=rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", nargs="+", type=Path)
    parser.add_argument("--noise", type=float, default=0)
    parser.add_argument("--repeats", type=int, default=1)
    args = parser.parse_args()
    print(f"{'recording':45} tried  mean loss  worst loss")
    for path in args.recordings:
        tried, means, worst = [], [], []
        for seed in range(args.repeats):
            recording = disturbed(read_recording(path), args.noise, seed)
            benchmarker = ReplayBenchmarker(recording)
            found = losses(
                recording, tune_shape(benchmarker, recording.shape, Options(), SearchHooks())
            )
            tried.append(len(benchmarker.asked))
            means.append(geometric_mean(found) - 1)
            worst.append(max(found) - 1)
        print(f"{path.name:45} {max(tried):5} {max(means):10.2%} {max(worst):11.2%}")


if __name__ == "__main__":
    main()
