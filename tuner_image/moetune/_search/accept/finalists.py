"""Decides where a config has earned the place of the engine's own choice.

The fastest of many noisy timings is partly luck, and a GPU's clock drifts. So the finalists race
in turns, and the first of them must then beat the engine's choice again, on fresh routings.
The engine also uses a file's config at nearby token counts, so those are raced too.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median

from moetune._kernel.benchmark import Bench, Failure, Heat, Outcome, Timing
from moetune._kernel.config import Config, Schedule, cell
from moetune._search.accept.paired import MIN_SPEEDUP, NO_WORSE, holds, typical
from moetune._search.accept.token_range import Claim, Win, settle
from moetune._search.timings import Findings

_FINALISTS, _WAVES = 3, 4
_PLAYOFF_ROUNDS = 5


@dataclass(frozen=True)
class Verdict:
    tokens: int
    before_us: float
    after_us: float
    # How far the engine's own choice typically lay from its median, as a share of that.
    noise: float = 0
    winner: Config | None = None
    # The token counts that the winner serves; None is no end.
    first: int = 0
    last: int | None = 0


class Judge:
    def __init__(
        self,
        baseline: Schedule,
        keys: Sequence[int],
        *,
        probe_edges: bool,
        other_steps: Sequence[int] = (),
        guests: Mapping[int, Config] | None = None,
        recorded: bool = False,
    ) -> None:
        """`keys` are the token counts that share out the range between them, tuned or not.

        At `other_steps` the engine changes something that `baseline` does not show. `guests` are
        finalists in any case. If `recorded`, the last routing is what the user serves, so it
        alone orders the finalists.
        """
        self._baseline = baseline
        self._steps = other_steps
        self._keys = sorted(keys)
        self._probe_edges = probe_edges
        self._guests = guests or {}
        self._ordered_by = slice(-1 if recorded else 0, None)
        # By token count: a guest's time, as a share of that of the engine's choice.
        self.guest_shares: dict[int, float] = {}

    def decide(self, bench: Bench, findings: Findings) -> list[Verdict]:
        """The fastest may lose under one routing, or on one draw. The next then get their turn."""
        verdicts: dict[int, Verdict] = {}
        waiting = {
            n: [config for config in findings.ranking(n) if config != self._baseline.at(n)]
            for n in findings.times
        }
        for wave in range(_WAVES):
            playoffs = (self._playoff(findings, n, rivals, wave) for n, rivals in waiting.items())
            heats, claims = list(filter(None, playoffs)), []
            for heat, outcome in zip(heats, bench.run(heats), strict=True):
                tokens = heat.tokens
                verdicts.setdefault(tokens, self._unchanged(findings, heat, outcome))
                ahead = _ahead(outcome[heat.configs[0]], outcome, self._ordered_by)
                claims += [self._claim(config, tokens) for config in ahead[:1]]
                behind = [config for config in waiting[tokens] if config not in outcome]
                waiting[tokens] = ahead[1:] + behind
            for win in settle(bench, self._baseline, claims, self._steps):
                verdicts[win.claim.tokens] = self._won(verdicts[win.claim.tokens], win)
                del waiting[win.claim.tokens]
        return list(verdicts.values())

    def schedule(self, verdicts: Sequence[Verdict]) -> Schedule:
        schedule = self._baseline
        for verdict in verdicts:
            if verdict.winner:
                schedule = schedule.replace(verdict.first, verdict.last, verdict.winner)
        return schedule

    def _playoff(
        self, findings: Findings, tokens: int, waiting: Sequence[Config], wave: int
    ) -> Heat | None:
        incumbent, times = self._baseline.at(tokens), findings.times[tokens]
        rivals = list(waiting[:_FINALISTS])
        if wave and not any(times[incumbent] / times[c] >= MIN_SPEEDUP for c in rivals):
            return None
        if not wave and self._guests.get(tokens) in times.keys() - {incumbent, *rivals}:
            rivals.append(self._guests[tokens])
        return Heat((incumbent, *rivals), tokens, _PLAYOFF_ROUNDS)

    def _unchanged(self, findings: Findings, heat: Heat, outcome: Outcome) -> Verdict:
        """The verdict if nothing wins. Also notes the guest's time."""
        tokens, incumbent = heat.tokens, heat.configs[0]
        old = outcome[incumbent]
        before = typical(old) if isinstance(old, Timing) else findings.times[tokens][incumbent]
        guest = outcome.get(self._guests[tokens]) if tokens in self._guests else None
        if isinstance(guest, Timing):
            self.guest_shares.setdefault(tokens, typical(guest) / before)
        return Verdict(tokens, before, before, _noise(old))

    def _won(self, verdict: Verdict, win: Win) -> Verdict:
        claim = win.claim
        held = (claim.first, claim.last)
        first, last = held if self._probe_edges else cell(claim.tokens, self._keys)
        # Time and noise stay the playoff's, since fresh rounds differ in their work.
        after = verdict.before_us * win.share
        return replace(verdict, after_us=after, winner=claim.config, first=first, last=last)

    def _claim(self, config: Config, tokens: int) -> Claim:
        first, last = cell(tokens, self._keys) if self._probe_edges else (tokens, tokens)
        return Claim(config, tokens, first, last or tokens)


def _ahead(old: Timing | Failure, playoff: Outcome, routings: slice) -> list[Config]:
    """Those that beat `old` and lose under no routing, from the fastest under `routings` on."""
    if isinstance(old, Failure):
        return []
    times = {
        config: typical(Timing(new.by_routing[routings]))
        for config, new in playoff.items()
        if isinstance(new, Timing) and holds((old, new)) and typical(new) < typical(old) * NO_WORSE
    }
    return sorted(times, key=times.__getitem__)


def _noise(timing: Timing | Failure) -> float:
    if isinstance(timing, Failure):
        return 0
    return median(abs(us / typical(timing) - 1) for us in timing.rounds[1:])
