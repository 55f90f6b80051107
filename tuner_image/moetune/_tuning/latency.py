"""Summarises the times of the whole engine's steps, and tells a difference from noise."""

from collections.abc import Sequence
from statistics import median, quantiles
from typing import Self

from moetune._base.schema import Record
from moetune._records.verification import MIN_DIFFERENCE, Clock, Phase, Step, Verdict

# Two starts of one engine differ by this much on each clock, so less is never a difference.
_NOISE: dict[Clock, float] = {"GPU": MIN_DIFFERENCE, "wall": 0.03}
_HOST_BOUND = 1.15  # a step's time on the wall clock, over the GPU's work in it


class Latency(Record):
    median_ms: float
    quartiles_ms: tuple[float, float]
    run_medians_ms: tuple[float, ...]
    margin_ms: float  # how far chance may have moved the median

    @classmethod
    def of(cls, runs: Sequence[Sequence[float]], like: Sequence[Sequence[float]] = ()) -> Self:
        """A single run is taken to vary as much from start to start as the runs of `like` do."""
        steps, medians = [ms for run in runs for ms in run], tuple(map(median, runs))
        low, middle, high = quantiles(steps)
        starts = medians if len(runs) > 1 else tuple(map(median, like))
        margin = max(high - middle, middle - low)
        if len(starts) > 1:
            # At about 95%: a box plot's notch for the steps, and Student's t for two starts.
            margin = 1.58 * (high - low) / len(steps) ** 0.5 + 1.5 * (max(starts) - min(starts))
        return cls(
            median_ms=middle, quartiles_ms=(low, high), run_medians_ms=medians, margin_ms=margin
        )

    def is_below(self, other: "Latency", by: float) -> bool:
        least = max(self.margin_ms + other.margin_ms, by * self.median_ms)
        return other.median_ms - self.median_ms > least


class Comparison(Record):
    phase: Phase
    size: int  # the batch, or the prompt's length
    clock: Clock
    without: Latency
    tuned: Latency
    speedup: float
    verdict: Verdict

    @classmethod
    def of(
        cls,
        phase: Phase,
        size: int,
        clock: Clock,
        stock: Sequence[Sequence[float]],
        ours: Sequence[Sequence[float]],
    ) -> Self:
        """Each side has a list of milliseconds for each start of its engine."""
        without, tuned, noise = Latency.of(stock), Latency.of(ours, like=stock), _NOISE[clock]
        faster, slower = tuned.is_below(without, noise), without.is_below(tuned, noise)
        return cls(
            phase=phase,
            size=size,
            clock=clock,
            without=without,
            tuned=tuned,
            speedup=without.median_ms / tuned.median_ms,
            verdict="faster" if faster else "slower" if slower else "within noise",
        )


def step_of(gpu: Comparison, wall: Comparison, context: int) -> Step:
    """Take a step's times and verdict from one clock.

    That is the GPU's, unless the host bounds the step and the set-up costs the host more.
    """
    is_host_bound = wall.tuned.median_ms > _HOST_BOUND * gpu.tuned.median_ms
    taken = wall if is_host_bound and wall.verdict == "slower" else gpu
    return Step(
        phase=taken.phase,
        size=taken.size,
        context=context if taken.phase == "decode" else None,
        clock=taken.clock,
        before_ms=round(taken.without.median_ms, 4),
        after_ms=round(taken.tuned.median_ms, 4),
        verdict=taken.verdict,
        host_ms=round(wall.tuned.median_ms, 4) if is_host_bound else None,
    )
