"""Selects the config that replaces the baseline at each token count, if any does.

The fastest of many noisy timings is partly luck, and a GPU's clock drifts. So the finalists are
timed again, interleaved, and the fastest must then beat the baseline on held-out routing samples.
The engine also uses a file's config at nearby token counts, so it is validated there too.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from statistics import median

from moetune._kernel.benchmark import Benchmarker, BenchmarkRequest, Failure, Timing
from moetune._kernel.candidate import C, Candidate, OnBackend
from moetune._kernel.config import ByTokens
from moetune._plugin.kernels import KERNELS
from moetune._search.accept.paired import MIN_SPEEDUP, NO_WORSE, speedups_by_routing, typical
from moetune._search.accept.token_range import validate_ranges
from moetune._search.timings import Timings

_FINALISTS, _PASSES, _REPETITIONS = 3, 4, 5


@dataclass
class Selection:
    """The times at one token count."""

    tokens: int
    before_us: float
    after_us: float
    noise: float  # the baseline's median absolute deviation, as a fraction of its time
    users_us: float | None  # of the user's candidate


def select(
    benchmarker: Benchmarker,
    timings: Timings[C],
    baseline: ByTokens[C],
    keys: Collection[int],
    steps: Collection[int] = (),
    *,
    probe_edges: bool = True,
    user_candidates: Mapping[int, C] | None = None,
    recorded: bool = False,
) -> tuple[ByTokens[C], list[Selection]]:
    """Return the baseline with each winner in its range, and a selection for each token count.

    The fastest finalist may lose under one routing, or on one sample. The next ones are then tried
    in a further pass. `user_candidates` are always finalists. If `recorded`, the last routing is
    the user's own, and it alone orders the finalists.
    """
    tuned, times, users = baseline, timings.times, user_candidates or {}
    selections: dict[int, Selection] = {}
    waiting = {n: [c for c in timings.ranking(n) if c != baseline.at(n)] for n in times}
    for number in range(_PASSES):
        requests, proposals = [], {}
        for n, configs in waiting.items():
            own, finalists = baseline.at(n), configs[:_FINALISTS]
            if number == 0 and users.get(n) in times[n].keys() - {own, *finalists}:
                finalists.append(users[n])
            if number == 0 or any(times[n][own] / times[n][c] >= MIN_SPEEDUP for c in finalists):
                requests.append(BenchmarkRequest((own, *finalists), n, _REPETITIONS))
        for request, outcome in zip(requests, benchmarker.run(requests), strict=True):
            n, old = request.tokens, outcome[request.configs[0]]
            if number == 0:
                before = _time(old) or times[n][baseline.at(n)]
                users_us = _time(outcome.get(users[n])) if n in users else None
                selections[n] = Selection(n, before, before, _noise(old), users_us)
            timed = {c: outcome[c] for c in times[n] if c in outcome}
            if ahead := _ahead(old, timed, slice(-1 if recorded else 0, None)):
                proposals[n] = tuned.replace(1, _most_tokens(ahead[0]), ahead[0])
            waiting[n] = ahead[1:] + [c for c in waiting[n] if c not in outcome]
        tuned, speedups = validate_ranges(
            benchmarker, tuned, proposals, keys, steps, probe_edges=probe_edges
        )
        for n, speedup in speedups.items():
            # Only the ratio is taken, since the held-out samples differ in their amount of work.
            selections[n].after_us /= speedup
            del waiting[n]
    return tuned, list(selections.values())


def _most_tokens(candidate: Candidate) -> int | None:
    return KERNELS[candidate.kernel].max_tokens if isinstance(candidate, OnBackend) else None


def _time(timing: Timing | Failure | None) -> float | None:
    return typical(timing) if isinstance(timing, Timing) else None


def _ahead(
    old: Timing | Failure, outcome: Mapping[C, Timing | Failure], routings: slice
) -> list[C]:
    """Return the configs that beat `old` and lose under no routing, the fastest first."""
    if isinstance(old, Failure):
        return []
    times = {
        config: typical(Timing(new.by_routing[routings]))
        for config, new in outcome.items()
        if isinstance(new, Timing)
        and min(map(median, speedups_by_routing(old, new))) >= NO_WORSE
        and typical(new) < typical(old) * NO_WORSE
    }
    return sorted(times, key=times.__getitem__)


def _noise(timing: Timing | Failure) -> float:
    if isinstance(timing, Failure):
        return 0
    return median(abs(us / typical(timing) - 1) for us in timing.repetitions[1:])
