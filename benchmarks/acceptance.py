"""How often validation errs, on simulated timings. Needs no GPU, and repeats exactly.

    python -m benchmarks.acceptance [--noise 0.02] [--repeats 2000]

Every timing gets independent normal noise. A candidate at 512 tokens has the same true speed-up
through its range of 385 to 768 tokens. In the last case it loses only beside its own count, and
only under one routing.
"""

import argparse
import random
from collections.abc import Callable, Sequence
from statistics import mean

from moetune._kernel.benchmark import Benchmarker, BenchmarkRequest, Outcome, Timing
from moetune._kernel.candidate import Candidate
from moetune._kernel.config import Config, ConfigByTokens, nearest_key_range
from moetune._search.accept.finalists import select
from moetune._search.timings import SearchTimings

_BASELINE, _CANDIDATE = Config(64, 64, 64, 1, 4, 3), Config(64, 128, 64, 1, 4, 3)
_TOKENS, _KEYS = 512, [256, 512, 1024]

Truth = Callable[[int, int], float]  # the true speed-up, by token count and routing
CASES: dict[str, Truth] = {
    "gains 4%": lambda tokens, routing: 1.04,
    "gains 2%": lambda tokens, routing: 1.02,
    "is equal": lambda tokens, routing: 1,
    "loses 2%": lambda tokens, routing: 0.98,
    "loses 2% beside its count": lambda n, routing: 0.98 if routing and n != _TOKENS else 1.1,
}


class _Noisy(Benchmarker):
    def __init__(self, truth: Truth, noise: float, seed: int) -> None:
        self._truth, self._noise, self._rng = truth, noise, random.Random(seed)

    def run(self, requests: Sequence[BenchmarkRequest]) -> list[Outcome]:
        return [{c: self._timing(c, request) for c in request.configs} for request in requests]

    def _timing(self, config: Candidate, request: BenchmarkRequest) -> Timing:
        speedups = (self._truth(request.tokens, r) if config == _CANDIDATE else 1 for r in (0, 1))
        repetitions = range(request.repetitions)
        return Timing(
            tuple(
                tuple(100 / speedup * self._rng.gauss(1, self._noise) for _ in repetitions)
                for speedup in speedups
            )
        )


def simulate(truth: Truth, noise: float, repeats: int) -> tuple[float, float]:
    """Return the mean share of the range that is kept, and how often a loss ships."""
    first, last = nearest_key_range(_TOKENS, _KEYS)
    assert last is not None
    shares, losses = [], []
    for seed in range(repeats):
        # The search has found it ahead, by luck or not.
        timings = SearchTimings({_TOKENS: {_BASELINE: 100, _CANDIDATE: 96}}, {})
        baseline = ConfigByTokens.always(_BASELINE)
        tuned, _ = select(_Noisy(truth, noise, seed), timings, baseline, _KEYS)
        served = range(*tuned.starts[1:]) if _CANDIDATE in dict(tuned.steps).values() else range(0)
        shares.append(len(served) / (last + 1 - first))
        losses.append(any(truth(tokens, 1) < 1 for tokens in served))
    return mean(shares), mean(losses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--noise", type=float, default=0.02)
    parser.add_argument("--repeats", type=int, default=2000)
    args = parser.parse_args()
    print(f"{'the candidate':28} range kept  a loss ships")
    for name, truth in CASES.items():
        kept, shipped = simulate(truth, args.noise, args.repeats)
        print(f"{name:28} {kept:10.1%} {shipped:13.2%}")


if __name__ == "__main__":
    main()
