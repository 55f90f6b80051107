"""Summarises the times of the whole engine's steps, and tells a difference from noise."""

from collections.abc import Sequence
from statistics import median, quantiles
from typing import Self

from moetune._base.schema import Record
from moetune._records.verification import Verdict


class Latency(Record):
    median_ms: float
    quartiles_ms: tuple[float, float]
    run_medians_ms: tuple[float, ...]
    margin_ms: float  # how far chance may have moved the median

    @classmethod
    def of(cls, runs: Sequence[Sequence[float]]) -> Self:
        steps, medians = [ms for run in runs for ms in run], tuple(map(median, runs))
        low, middle, high = quantiles(steps)
        # At about 95%: a box plot's notch for the steps, and Student's t for two engine starts.
        margin = 1.58 * (high - low) / len(steps) ** 0.5 + 1.5 * (max(medians) - min(medians))
        if len(runs) == 1:  # Nothing shows how much starts differ.
            margin = max(high - middle, middle - low)
        return cls(
            median_ms=middle, quartiles_ms=(low, high), run_medians_ms=medians, margin_ms=margin
        )

    def is_below(self, other: "Latency") -> bool:
        return self.median_ms + self.margin_ms < other.median_ms - other.margin_ms


class Comparison(Record):
    phase: str
    size: int  # the batch, or the prompt's length
    clock: str  # "wall" for the whole step, or "GPU" for the model's pass in it
    without: Latency
    tuned: Latency
    speedup: float
    verdict: Verdict

    @classmethod
    def of(cls, phase: str, size: int, clock: str, without: Latency, tuned: Latency) -> Self:
        faster, slower = tuned.is_below(without), without.is_below(tuned)
        return cls(
            phase=phase,
            size=size,
            clock=clock,
            without=without,
            tuned=tuned,
            speedup=without.median_ms / tuned.median_ms,
            verdict="faster" if faster else "slower" if slower else "within noise",
        )
