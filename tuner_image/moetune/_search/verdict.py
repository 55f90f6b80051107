"""Decides where a config has earned the place of the engine's own choice.

The fastest of many noisy timings is partly luck, and a GPU's clock drifts. So the finalists race
in turns, and the first of them must then beat the engine's choice again, on fresh routings.
The engine also uses a file's config at nearby token counts, so those are raced too.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median

from moetune._bench import Bench, Failure, Heat, Timing
from moetune._config import Config, Schedule, cell
from moetune._search.claims import Claim, settle
from moetune._search.duel import MIN_SPEEDUP, NO_WORSE, holds, typical
from moetune._search.findings import Findings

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
    ) -> None:
        """`keys` are the token counts that share out the range between them, tuned or not.

        At `other_steps` the engine changes something that `baseline` does not show. `guests` are
        finalists in any case.
        """
        self._baseline = baseline
        self._steps = other_steps
        self._keys = sorted(keys)
        self._probe_edges = probe_edges
        self._guests = guests or {}
        # By token count: a guest's time, as a share of that of the engine's choice.
        self.guest_shares: dict[int, float] = {}

    def decide(self, bench: Bench, findings: Findings) -> list[Verdict]:
        verdicts, challengers = self._playoffs(bench, findings)
        claims = [self._claim(config, tokens) for tokens, config in challengers.items()]
        for claim, share in settle(bench, self._baseline, claims, self._steps):
            config, tokens = claim.config, claim.tokens
            first, last = (
                (claim.first, claim.last) if self._probe_edges else cell(tokens, self._keys)
            )
            # Time and noise stay the playoff's, since fresh rounds differ in their work.
            after = verdicts[tokens].before_us * share
            verdicts[tokens] = replace(
                verdicts[tokens], after_us=after, winner=config, first=first, last=last
            )
        return list(verdicts.values())

    def schedule(self, verdicts: Sequence[Verdict]) -> Schedule:
        schedule = self._baseline
        for verdict in verdicts:
            if verdict.winner:
                schedule = schedule.replace(verdict.first, verdict.last, verdict.winner)
        return schedule

    def _playoffs(
        self, bench: Bench, findings: Findings
    ) -> tuple[dict[int, Verdict], dict[int, Config]]:
        """For each token count, the verdict if nothing wins, and the challenger if there is one."""
        verdicts: dict[int, Verdict] = {}
        challengers: dict[int, Config] = {}
        for wave in range(_WAVES):
            undecided = (tokens for tokens in findings.times if tokens not in challengers)
            heats = list(filter(None, (self._playoff(findings, n, wave) for n in undecided)))
            for heat, outcome in zip(heats, bench.run(heats), strict=True):
                old = outcome[heat.configs[0]]
                rough = findings.times[heat.tokens][heat.configs[0]]
                before = typical(old) if isinstance(old, Timing) else rough
                verdicts.setdefault(heat.tokens, Verdict(heat.tokens, before, before, _noise(old)))
                guest = (
                    outcome.get(self._guests[heat.tokens]) if heat.tokens in self._guests else None
                )
                if isinstance(guest, Timing):
                    self.guest_shares.setdefault(heat.tokens, typical(guest) / before)
                times = {
                    config: typical(new)
                    for config, new in outcome.items()
                    if isinstance(new, Timing) and isinstance(old, Timing) and holds((old, new))
                }
                if times and min(times.values()) < before * NO_WORSE:
                    challengers[heat.tokens] = min(times, key=times.__getitem__)
        return verdicts, challengers

    def _playoff(self, findings: Findings, tokens: int, wave: int) -> Heat | None:
        """The fastest may all lose under one routing. Those behind them then get their turn."""
        incumbent, times = self._baseline.at(tokens), findings.times[tokens]
        rivals = [config for config in findings.ranking(tokens) if config != incumbent]
        rivals = rivals[wave * _FINALISTS :][:_FINALISTS]
        if wave and not any(times[incumbent] / times[c] >= MIN_SPEEDUP for c in rivals):
            return None
        if not wave and self._guests.get(tokens) in times.keys() - {incumbent, *rivals}:
            rivals.append(self._guests[tokens])
        return Heat((incumbent, *rivals), tokens, _PLAYOFF_ROUNDS)

    def _claim(self, config: Config, tokens: int) -> Claim:
        first, last = cell(tokens, self._keys) if self._probe_edges else (tokens, tokens)
        return Claim(config, tokens, first, last or tokens)


def _noise(timing: Timing | Failure) -> float:
    if isinstance(timing, Failure):
        return 0
    return median(abs(us / typical(timing) - 1) for us in timing.rounds[1:])
