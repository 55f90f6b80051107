"""Decides from interleaved timings whether a candidate is faster than the baseline, or no slower.

Both are timed on the same routing samples, repetition by repetition, so that the drift of a GPU's
clock cancels.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import mean, median, stdev

from moetune._kernel.benchmark import (
    ROUTING_SAMPLES,
    Benchmarker,
    BenchmarkRequest,
    Outcome,
    Timing,
)

MIN_SPEEDUP = 1.01
NO_WORSE = 0.995
_CLEAR_LOSS = 0.98
_DEVIATIONS = 5  # After nine normal samples, the next falls below this bound 1 time in 1,400.
_MAX_MARGIN = 0.01
_SUSPECTS, _REPEATS = 6, 6

PairedTiming = tuple[Timing, Timing]  # of the baseline and of the candidate


def paired_timing(outcome: Outcome) -> PairedTiming | None:
    """Return the two timings of an outcome, or None if either config failed."""
    old, new = outcome.values()
    return (old, new) if isinstance(old, Timing) and isinstance(new, Timing) else None


def typical(timing: Timing) -> float:
    """Return the median time, without the first repetition, which only warms up."""
    return median(timing.repetitions[1:])


def median_speedup(old: Sequence[float], new: Sequence[float]) -> float:
    return median(_speedups(old, new))


def time_ratio(paired: PairedTiming | None) -> float:
    """Return the candidate's time over the baseline's."""
    return 1 / median_speedup(paired[0].repetitions, paired[1].repetitions) if paired else 1


def is_non_inferior(paired: PairedTiming | None) -> bool:
    """Return whether the candidate is no slower under any routing.

    A median could hide losses on nearly half of the samples, so only one clear loss is allowed,
    which may be timing noise.
    """
    return paired is not None and all(
        median(speedups) >= NO_WORSE and sum(each < _CLEAR_LOSS for each in speedups) <= 1
        for speedups in _speedups_by_routing(paired)
    )


def is_faster(paired: PairedTiming) -> bool:
    """Apply a sign test: the candidate must be ahead in all repetitions but one.

    By chance that happens 1 time in 50. It must also gain `MIN_SPEEDUP`, and be non-inferior.
    """
    speedups = _speedups(paired[0].repetitions, paired[1].repetitions)
    clear = median(speedups) >= MIN_SPEEDUP
    return clear and sum(speedup <= 1 for speedup in speedups) <= 1 and is_non_inferior(paired)


def slower_on_a_sample(
    benchmarker: Benchmarker, timed: Mapping[BenchmarkRequest, PairedTiming]
) -> set[BenchmarkRequest]:
    """Return the held-out benchmarks whose candidate loses on some routing sample, or fails.

    The experts that a batch reaches decide how many waves of blocks the GPU needs, so a gain can
    turn into a loss on one sample in twenty. A short benchmark seldom meets that sample, but its
    repetitions vary widely. Such a candidate is timed on all the other samples too.
    """
    doubtful = [request for request, paired in timed.items() if _varies_widely(paired)]
    longer = [_on(each, range(each.repetitions + 1, ROUTING_SAMPLES + 1)) for each in doubtful]
    slower, suspects, thresholds = set(), {}, {}
    for request, more, outcome in zip(doubtful, longer, benchmarker.run(longer), strict=True):
        if not (paired := paired_timing(outcome)):
            slower.add(request)
            continue
        limits = thresholds[request] = list(map(_loss_threshold, _speedups_by_routing(paired)))
        if slow := _slow(request, timed[request], limits) | _slow(more, paired, limits):
            suspects[request] = sorted(slow, key=slow.__getitem__)[:_SUSPECTS]
    # One slow repetition may be timing noise. A slow sample is slow again.
    repeats = [_on(request, sorted(samples * _REPEATS)) for request, samples in suspects.items()]
    again = zip(suspects, map(paired_timing, benchmarker.run(repeats)), strict=True)
    return slower | {
        request for request, paired in again if not paired or _is_slow(paired, thresholds[request])
    }


def _speedups(old: Sequence[float], new: Sequence[float]) -> list[float]:
    return [before / after for before, after in zip(old[1:], new[1:], strict=True)]


def _speedups_by_routing(paired: PairedTiming) -> list[list[float]]:
    return list(map(_speedups, paired[0].by_routing, paired[1].by_routing))


def _varies_widely(paired: PairedTiming) -> bool:
    lower_bounds = (mean(s) - _DEVIATIONS * stdev(s) for s in _speedups_by_routing(paired))
    return min(lower_bounds) < _CLEAR_LOSS


def _on(request: BenchmarkRequest, samples: Sequence[int]) -> BenchmarkRequest:
    """Return the request for these samples, with one more repetition to warm up."""
    return replace(request, repetitions=1 + len(samples), samples=(samples[0], *samples))


def _loss_threshold(speedups: Sequence[float]) -> float:
    """Return the lowest speed-up to accept. It has a margin, as an unseen sample can be worse."""
    return _CLEAR_LOSS + min(stdev(speedups), _MAX_MARGIN)


def _slow(
    request: BenchmarkRequest, paired: PairedTiming, thresholds: Sequence[float]
) -> dict[int, float]:
    """Return the samples that fall below the threshold under some routing, each with its gap."""
    gaps = map(min, zip(*_gaps(paired, thresholds), strict=True))
    samples = request.sample_by_repetition[1:]
    return {sample: gap for sample, gap in zip(samples, gaps, strict=True) if gap < 0}


def _is_slow(repeated: PairedTiming, thresholds: Sequence[float]) -> bool:
    return any(
        median(gaps[start : start + _REPEATS]) < 0
        for gaps in _gaps(repeated, thresholds)
        for start in range(0, len(gaps), _REPEATS)
    )


def _gaps(paired: PairedTiming, thresholds: Sequence[float]) -> list[list[float]]:
    by_routing = zip(_speedups_by_routing(paired), thresholds, strict=True)
    return [[speedup - threshold for speedup in each] for each, threshold in by_routing]
