"""Chooses among a run's set-ups. The command line, the status and the webhook all state this."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from moetune._records.backend_comparison import MIN_FLAG_SPEEDUP
from moetune._records.result import Result, Setup
from moetune._records.shape_result import ShapeResult
from moetune._records.table import Table
from moetune._records.traffic import Traffic
from moetune._records.verification import step_gain, why_no_room_for_plugin

WITHDRAWN = "a server did not come back with it"
_MIN_PLUGIN_SPEEDUP = 1.01


@dataclass(frozen=True)
class Allowed:
    """What a server may be given. Each text is why it may not, and empty if it may."""

    why_nothing: str = ""
    why_no_flag: str = ""
    why_no_plugin: str = ""
    kernels: Collection[str] | None = None  # None is all of them.
    plugins: Collection[str] | None = None  # the digests of the sources that are at hand
    withdrawn: Collection[str] = ()  # the names of set-ups
    min_speedup: float = 1
    needs_proof: bool = False  # A flag and the plugin must have been verified.


@dataclass(frozen=True)
class Gain:
    """How one set-up compares with the server as it is."""

    setup: Setup
    layer: float  # the speed-up of the MoE layer
    step: float | None  # the speed-up of the whole engine's step
    refuted: str | None  # what a verification or a server has shown against it
    obstacle: str | None  # why it may not be given: that, or anything else


@dataclass(frozen=True)
class Verdict:
    result: Result  # under the traffic that it is for
    gains: Sequence[Gain]  # the best first. If the server's backend was not timed, only the files.
    why_no_files: Sequence[str | None]  # by shape
    files_help: bool  # The files alone are known to help the server's own backend enough.

    @property
    def winner(self) -> Gain | None:
        return self.best()

    def best(self, *, flag: bool = True, plugin: bool = True) -> Gain | None:
        """Return the winner for a pod that may be unable to take a flag, or the plugin."""
        fit = (g for g in self.gains if (flag or not g.setup.backend) and not g.obstacle)
        return next((each for each in fit if plugin or not each.setup.kernels), None)

    @property
    def is_known(self) -> bool:
        return all(part.stock_us for part in self.result.shapes)

    @property
    def files_alone(self) -> Gain:
        return next(each for each in self.gains if each.setup == self.result.setups[0])

    @property
    def with_plugin(self) -> Gain | None:
        """The winner if it has the plugin, or else the best set-up that does."""
        found = (each for each in (self.winner, *self.gains) if each and each.setup.kernels)
        return next(found, None)

    @property
    def without_plugin(self) -> Gain | None:
        """The best set-up that is not refuted and needs no plugin. It may need a flag."""
        return next((g for g in self.gains if not (g.setup.kernels or g.refuted)), None)

    @property
    def stated(self) -> Gain | None:
        """The gain to state in one figure. The plugin counts only where it is given."""
        return self.winner if self.winner and self.winner.setup.kernels else self.without_plugin

    def reason(self, gain: Gain) -> str | None:
        """Return why a set-up has lost, or None for the winner."""
        return None if gain is self.winner else gain.obstacle or "another set-up is better"


def choose(
    result: Result, traffic: Traffic | None = None, allowed: Allowed | None = None
) -> Verdict:
    """Rank a result's set-ups. A flag and the plugin must each be worth their change."""
    result, allowed = result.under(traffic or result.traffic), allowed or Allowed()
    is_known = all(part.stock_us for part in result.shapes)
    by_shape = [_why_no_files(result, part, allowed) for part in result.shapes]
    gains = [_gain(result, s, allowed, by_shape) for s in result.setups[: None if is_known else 1]]
    gains.sort(key=lambda each: -each.layer / _threshold(each.setup))
    proven = (g.setup for g in gains if not g.obstacle and g.setup != result.setups[0])
    if any(each.has_files for each in proven):  # It was measured together with all the files.
        by_shape = [None if p.won else why for p, why in zip(result.shapes, by_shape, strict=True)]
    helps = any(_files_help(part, result.traffic, allowed) for part in result.shapes)
    return Verdict(result, gains, by_shape, helps)


def _files_help(part: ShapeResult, traffic: Traffic, allowed: Allowed) -> bool:
    gain = _table_gain(part, part.table(None) or Table(), traffic)
    return part.is_read or (gain > 1 and not _too_little(gain, allowed))


def _table_gain(part: ShapeResult, table: Table, traffic: Traffic) -> float:
    stock = part.stock_us
    after = {count: us / table.speedups.get(count, 1) for count, us in stock.items()}
    return traffic.gain(stock, after) if stock else 1


def _threshold(setup: Setup) -> float:
    return MIN_FLAG_SPEEDUP ** bool(setup.backend) * _MIN_PLUGIN_SPEEDUP ** bool(setup.kernels)


def _gain(result: Result, setup: Setup, allowed: Allowed, by_shape: Sequence[str | None]) -> Gain:
    tables, traffic = zip(result.shapes, result.tables_of(setup), strict=True), result.traffic
    layer = geometric_mean(_table_gain(part, table, traffic) for part, table in tables)
    refuted = _why_refuted(result, setup, allowed)
    if setup.backend or setup.kernels:
        obstacle = _why_forbidden(setup, allowed) or _why_unproven(setup, layer, traffic, allowed)
    else:
        has_lora = any(_lora_gains(part, allowed) for part in result.shapes)
        reasons = (why for part, why in zip(result.shapes, by_shape, strict=True) if part.won)
        obstacle = None if has_lora or None in by_shape else next(reasons, by_shape[0])
    step = step_gain(setup.verifications, traffic)
    return Gain(setup, layer, step, refuted, allowed.why_nothing or refuted or obstacle)


def _lora_gains(part: ShapeResult, allowed: Allowed) -> bool:
    return any(each.won and not _too_little(each.speedup(), allowed) for each in part.lora)


def _why_refuted(result: Result, setup: Setup, allowed: Allowed) -> str | None:
    """What speaks against the files alone speaks against every set-up that has them."""
    parts = [setup, result.setups[0]] if setup.has_files else [setup]
    if any(each.name in allowed.withdrawn for each in parts):
        return WITHDRAWN
    harms = (check.harm(result.traffic) for each in parts for check in each.verifications)
    return next(filter(None, harms), None)


def _why_forbidden(setup: Setup, allowed: Allowed) -> str | None:
    reasons = [allowed.why_no_flag * bool(setup.backend)]
    reasons.append(allowed.why_no_plugin * bool(setup.kernels))
    if any(reasons) or not setup.kernels:
        return " and ".join(filter(None, reasons)) or None
    if allowed.kernels is not None and (others := set(setup.kernels) - set(allowed.kernels)):
        return f"the {min(others)} kernel is not allowed"
    is_at_hand = allowed.plugins is None or setup.plugin in allowed.plugins
    return None if is_at_hand else "it was measured with another version of the plugin"


def _why_unproven(setup: Setup, layer: float, traffic: Traffic, allowed: Allowed) -> str | None:
    if layer < _threshold(setup):
        return "it is not clearly faster than the server as it is"
    if (why := _too_little(layer, allowed)) or not allowed.needs_proof:
        return why
    doubts = [each.doubt(traffic) for each in setup.verifications]
    doubts += [
        why_no_room_for_plugin(v.site_packages) for v in setup.verifications if setup.kernels
    ]
    return next(filter(None, doubts), None) if doubts else "the whole engine was not tried with it"


def _why_no_files(result: Result, part: ShapeResult, allowed: Allowed) -> str | None:
    """Return why a server that reads a shape's files is not given them."""
    if why := allowed.why_nothing:
        return why
    if not part.won:
        return f"nothing beat {result.engine.title}'s own choice"
    before, after = (
        {r.tokens: getattr(r, k) for r in part.rows} for k in ("before_us", "after_us")
    )
    gain = result.traffic.gain(before, after)
    return _why_refuted(result, result.setups[0], allowed) or _too_little(gain, allowed)


def _too_little(gain: float, allowed: Allowed) -> str | None:
    if round(gain, 4) >= allowed.min_speedup:
        return None
    return f"the gain of {gain - 1:.1%} is under apply.minGain"
