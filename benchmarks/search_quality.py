"""How close the search comes to the best config of each recording. Needs no GPU.

python -m benchmarks.search_quality recordings/*.json.gz [--noise 0.01 --repeats 10]
"""

import argparse
import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean

from moetune._kernel.benchmark import Bench, Failure, Heat, Outcome
from moetune._kernel.config import Config
from moetune._kernel.setup import Environment, Load, Setup
from moetune._records.options import Options
from moetune._records.result import ShapeResult
from moetune._tuning.replay import read_recording
from moetune._tuning.shape import Watch, tune_shape
from moetune._worker.replay import ReplayTimer, Tape


class TapeBench(Bench):
    """Replays in this process, which spares starting Ray."""

    def __init__(self, tape: Tape) -> None:
        self._timer = ReplayTimer(tape)
        self.asked: set[Config] = set()

    @property
    def environment(self) -> Environment:
        return self._timer.environment()

    def load(self, load: Load) -> Setup:
        return self._timer.load(load)

    def run(self, heats: Sequence[Heat]) -> list[Outcome]:
        self.asked.update(config for heat in heats for config in heat.configs)
        return [self._timer.run(heat) for heat in heats]


def losses(tape: Tape, result: ShapeResult) -> list[float]:
    """At each token count, the written config's recorded time over the best one's."""
    timed = {config: row for config, row in tape.rows.items() if not isinstance(row, Failure)}
    return [
        timed[Config.from_settings(result.configs[tokens])][tokens]
        / min(row[tokens] for row in timed.values())
        for tokens in tape.defaults
    ]


def disturbed(tape: Tape, noise: float, seed: int) -> Tape:
    """As if recorded again. This shows whether a good result was only luck."""
    draw = random.Random(seed)
    rows = {
        config: row
        if isinstance(row, Failure)
        else {tokens: us * draw.lognormvariate(0, noise) for tokens, us in row.items()}
        for config, row in tape.rows.items()
    }
    return replace(tape, rows=rows)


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
            tape = disturbed(read_recording(path), args.noise, seed)
            bench = TapeBench(tape)
            found = losses(tape, tune_shape(bench, tape.shape, Options(), Watch()))
            tried.append(len(bench.asked))
            means.append(geometric_mean(found) - 1)
            worst.append(max(found) - 1)
        print(f"{path.name:45} {max(tried):5} {max(means):10.2%} {max(worst):11.2%}")


if __name__ == "__main__":
    main()
