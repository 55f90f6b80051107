"""The last races: whether a config wins at one token count, and how far around it that holds.

Time grows in jumps, as tiles overflow and the GPU needs another wave of them, and each config jumps
elsewhere. So a config that is ahead at both ends of a range can be behind within it.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from moetune._kernel.benchmark import FRESH_ROUNDS, Bench, Heat
from moetune._kernel.config import Config, Schedule
from moetune._search.accept.paired import Duel, duel_of, holds, share, wins
from moetune._search.accept.worst_draws import behind_on_a_draw
from moetune._search.timings import Trial

_STRIDE = 16  # Probes lie at most a sixteenth of the token count apart.


class Claim(NamedTuple):
    """A config that would serve from `first` to `last` tokens, and must win at `tokens`."""

    config: Config
    tokens: int
    first: int
    last: int


class Win(NamedTuple):
    claim: Claim  # cut down to where it holds
    share: float  # of the old time, at the claim's `tokens`


def settle(
    bench: Bench, old: Schedule, claims: Sequence[Claim], steps: Collection[int] = ()
) -> list[Win]:
    """At `steps` the engine changes something that `old` does not show."""
    duels = _race(bench, old, [(c.config, c.tokens) for c in claims], lambda duel: wins(*duel))
    won = {c: duel for c in claims if (duel := duels.get((c.config, c.tokens)))}
    starts = {*old.starts, *steps}
    walks = [(c, _probes(c.tokens, end, starts)) for c in won for end in (c.first, c.last)]
    held = {claim: [claim.tokens] for claim in won}
    # One probe at a time on each side, since a loss may be a crash, and each of those is a restart.
    while walks := [(claim, ahead) for claim, ahead in walks if ahead]:
        duels = _race(bench, old, [(claim.config, ahead[0]) for claim, ahead in walks], holds)
        lost = {trial for trial, duel in duels.items() if not duel}
        walks = [(claim, ahead) for claim, ahead in walks if (claim.config, ahead[0]) not in lost]
        for claim, ahead in walks:
            held[claim].append(ahead.pop(0))
    return [
        Win(claim._replace(first=min(held[claim]), last=max(held[claim])), share(duel))
        for claim, duel in won.items()
    ]


def _race(
    bench: Bench, old: Schedule, trials: Iterable[Trial], passes: Callable[[Duel], bool]
) -> dict[Trial, Duel | None]:
    """None for a loss. Leaves out those in which the config is already the one in place."""
    heats = {
        (config, n): Heat((old.at(n), config), n, FRESH_ROUNDS, fresh=True)
        for config, n in trials
        if old.at(n) != config
    }
    duels = zip(heats.values(), map(duel_of, bench.run(list(heats.values()))), strict=True)
    passed = {heat: duel for heat, duel in duels if duel and passes(duel)}
    behind = behind_on_a_draw(bench, passed)
    return {trial: None if heat in behind else passed.get(heat) for trial, heat in heats.items()}


def _probes(tokens: int, end: int, starts: Iterable[int]) -> list[int]:
    """Outwards from `tokens` to `end`, with both sides of each step."""
    low, high = sorted((tokens, end))
    points = {high, *(n for start in starts for n in (start - 1, start) if low < n < high)}
    while low < high:
        points.add(low)
        low += max(1, low // _STRIDE)
    return sorted(points - {tokens}, reverse=end < tokens)
