"""Selects the config that replaces the baseline at each token count, if any does.

The fastest of many noisy timings is partly luck, and a GPU's clock drifts. So the finalists are
timed again, interleaved, and the fastest must then beat the baseline on held-out routing samples.
The engine also uses a file's config at nearby token counts, so it is validated there too.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Generic

from moetune._kernel.benchmark import Benchmarker, BenchmarkRequest, Failure, Outcome, Timing
from moetune._kernel.candidate import C
from moetune._kernel.config import ByTokens, nearest_key_range
from moetune._search.accept.paired import MIN_SPEEDUP, NO_WORSE, speedups_by_routing, typical
from moetune._search.accept.token_range import RangeCandidate, validate_ranges
from moetune._search.timings import Timings

_FINALISTS, _PASSES, _REPETITIONS = 3, 4, 5


@dataclass(frozen=True)
class Selection(Generic[C]):
    tokens: int
    before_us: float
    after_us: float
    noise: float = 0  # the baseline's median absolute deviation, as a fraction of its time
    winner: C | None = None
    # The token counts that the winner serves; None is no end.
    first: int = 0
    last: int | None = 0


class Selector(Generic[C]):
    def __init__(
        self,
        baseline: ByTokens[C],
        keys: Sequence[int],
        *,
        probe_edges: bool,
        other_steps: Sequence[int] = (),
        user_candidates: Mapping[int, C] | None = None,
        recorded: bool = False,
        limit: Callable[[C], int | None] = lambda candidate: None,
    ) -> None:
        """`keys` are the file's token counts, tuned or not. Each serves the counts nearest to it.

        At `other_steps` the engine changes something that `baseline` does not show.
        `user_candidates` are always finalists. If `recorded`, the last routing is the user's own,
        and it alone orders the finalists. `limit` gives the most tokens that a candidate takes.
        """
        self._baseline, self._limit = baseline, limit
        self._steps = other_steps
        self._keys = sorted(keys)
        self._probe_edges = probe_edges
        self._user_candidates = user_candidates or {}
        self._ordered_by = slice(-1 if recorded else 0, None)
        # By token count: the user candidate's time over the baseline's.
        self.user_time_ratios: dict[int, float] = {}

    def select(self, benchmarker: Benchmarker, timings: Timings[C]) -> list[Selection[C]]:
        """Return a selection for each token count.

        The fastest finalist may lose under one routing, or on one sample. The next ones are then
        tried in a further pass.
        """
        selections: dict[int, Selection[C]] = {}
        waiting = {
            n: [config for config in timings.ranking(n) if config != self._baseline.at(n)]
            for n in timings.times
        }
        for number in range(_PASSES):
            finals = (self._finalists(timings, n, each, number == 0) for n, each in waiting.items())
            requests, candidates = list(filter(None, finals)), []
            for request, outcome in zip(requests, benchmarker.run(requests), strict=True):
                tokens = request.tokens
                selections.setdefault(tokens, self._unchanged(timings, request, outcome))
                timed = {c: outcome[c] for c in timings.times[tokens] if c in outcome}
                ahead = _ahead(outcome[request.configs[0]], timed, self._ordered_by)
                candidates += [self._range_candidate(config, tokens) for config in ahead[:1]]
                waiting[tokens] = ahead[1:] + [c for c in waiting[tokens] if c not in outcome]
            accepted = validate_ranges(benchmarker, self._baseline, candidates, self._steps)
            for winner, ratio in accepted.items():
                selections[winner.tokens] = self._with_winner(
                    selections[winner.tokens], winner, ratio
                )
                del waiting[winner.tokens]
        return list(selections.values())

    def apply(self, selections: Sequence[Selection[C]]) -> ByTokens[C]:
        """Return the baseline with each winner in its range."""
        by_tokens = self._baseline
        for selection in selections:
            if selection.winner:
                by_tokens = by_tokens.replace(selection.first, selection.last, selection.winner)
        return by_tokens

    def _finalists(
        self, timings: Timings[C], tokens: int, waiting: Sequence[C], first_pass: bool
    ) -> BenchmarkRequest | None:
        baseline, times = self._baseline.at(tokens), timings.times[tokens]
        finalists = list(waiting[:_FINALISTS])
        if not first_pass and all(times[baseline] / times[c] < MIN_SPEEDUP for c in finalists):
            return None
        users = self._user_candidates.get(tokens)
        if first_pass and users and users in times.keys() - {baseline, *finalists}:
            finalists.append(users)
        return BenchmarkRequest((baseline, *finalists), tokens, _REPETITIONS)

    def _unchanged(
        self, timings: Timings[C], request: BenchmarkRequest, outcome: Outcome
    ) -> Selection[C]:
        """Return the selection in which nothing wins, and note the user candidate's time."""
        tokens, baseline = request.tokens, self._baseline.at(request.tokens)
        old, users = outcome[baseline], self._user_candidates.get(tokens)
        before = typical(old) if isinstance(old, Timing) else timings.times[tokens][baseline]
        if users and isinstance(timing := outcome.get(users), Timing):
            self.user_time_ratios.setdefault(tokens, typical(timing) / before)
        return Selection(tokens, before, before, _noise(old))

    def _with_winner(
        self, old: Selection[C], winner: RangeCandidate[C], time_ratio: float
    ) -> Selection[C]:
        config, tokens, first, end = winner
        first, last = (first, end) if self._probe_edges else nearest_key_range(tokens, self._keys)
        # Only the ratio is taken, since the held-out samples differ in their amount of work.
        after = old.before_us * time_ratio
        return replace(old, after_us=after, winner=config, first=first, last=last)

    def _range_candidate(self, config: C, tokens: int) -> RangeCandidate[C]:
        if not self._probe_edges:
            return RangeCandidate(config, tokens, tokens, tokens)
        first, last = nearest_key_range(tokens, self._keys)
        end = last or tokens
        return RangeCandidate(config, tokens, first, min(end, self._limit(config) or end))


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
        and min(map(median, speedups_by_routing((old, new)))) >= NO_WORSE
        and typical(new) < typical(old) * NO_WORSE
    }
    return sorted(times, key=times.__getitem__)


def _noise(timing: Timing | Failure) -> float:
    if isinstance(timing, Failure):
        return 0
    return median(abs(us / typical(timing) - 1) for us in timing.repetitions[1:])
