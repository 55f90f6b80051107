"""Tunes one shape's LoRA kernels on a bench: first for stock vLLM, then for the plugin."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from moetune._kernel.benchmark import Bench, Heat, Outcome, ShapeBench, Timing
from moetune._kernel.config import Config, Schedule
from moetune._kernel.lora_config import NAIVE, LoraConfig
from moetune._kernel.setup import Load, LoraSetup
from moetune._records.lora_result import LoraResult, LoraRow
from moetune._records.options import Effort
from moetune._search.accept.finalists import Judge
from moetune._search.accept.paired import median_speedup
from moetune._search.pending import Backlog
from moetune._search.refine.lora import LoraSearch
from moetune._search.timings import Findings

_STEPS = {Effort.QUICK: 1, Effort.STANDARD: 4, Effort.EXHAUSTIVE: 16}
_ROUNDS = 6
_BY_RULE = Config.from_settings({})


def tune_lora(
    bench: ShapeBench, load: Load, keys: Sequence[int], effort: Effort, go_on: Callable[[], bool]
) -> tuple[LoraResult, bool]:
    """With whether the search came to its end."""
    setup = bench.load(load)
    assert load.adapters is not None
    assert setup.lora is not None
    baseline = {count: setup.baseline.at(count) for count in load.tokens}
    search = LoraSearch(bench, baseline, setup.lora.tiled, load.adapters.rank)
    finished = search.run(_STEPS[effort], go_on)
    jumps, recorded = setup.lora.steps, bool(load.expert_counts)
    judge = Judge(setup.baseline, keys, probe_edges=True, other_steps=jumps, recorded=recorded)
    verdicts = judge.decide(bench, search.findings)
    flagged = _Flagged(bench, judge.schedule(verdicts))
    flags, gains = _for_plugin(flagged, setup.lora, load.tokens, keys)
    losses = _unfiled(bench, baseline, setup.lora.unfiled)

    def scaled(us: float, factor: float | None) -> float | None:
        return None if factor is None else round(us * factor, 2)

    rows = (
        LoraRow(
            tokens=verdict.tokens,
            before_us=round(verdict.before_us, 2),
            unfiled_us=scaled(verdict.before_us, losses.get(verdict.tokens)),
            after_us=round(verdict.after_us, 2),
            plugin_us=scaled(verdict.after_us, gains.get(verdict.tokens)),
        )
        for verdict in verdicts
    )
    starts = sorted({*flagged.tuned.starts, *flags.starts})
    steps = Schedule.of((n, flagged.whole(flags.at(n), n)) for n in starts).steps
    result = LoraResult(
        **load.adapters._asdict(),
        configs_tried=len(search.findings.tried),
        rows=tuple(rows),
        steps={start: LoraConfig.unpack(config) for start, config in steps},
    )
    return result, finished


class _Flagged(Bench):
    """Its configs say only whether to sort. The tiles are those that stock vLLM will have too."""

    def __init__(self, bench: Bench, tuned: Schedule) -> None:
        self._bench, self.tuned = bench, tuned

    def whole(self, flag: Config, tokens: int) -> Config:
        return Config.from_settings(self.tuned.at(tokens).settings() | flag.settings())

    def run(self, heats: Sequence[Heat]) -> list[Outcome]:
        wholes = [
            replace(h, configs=tuple(self.whole(c, h.tokens) for c in h.configs)) for h in heats
        ]
        return [
            {flag: outcome[self.whole(flag, heat.tokens)] for flag in heat.configs}
            for heat, outcome in zip(heats, self._bench.run(wholes), strict=True)
        ]


def _for_plugin(
    bench: _Flagged, setup: LoraSetup, tokens: Sequence[int], keys: Sequence[int]
) -> tuple[Schedule, dict[int, float]]:
    """Where the opposite of vLLM's rule wins, and the share of the time that it leaves."""
    unflagged = Schedule.of([(1, _BY_RULE)])
    if setup.last_naive is None:
        return unflagged, {}
    findings = Findings.empty(tokens)
    backlog = Backlog(bench, findings, dict.fromkeys(tokens, _BY_RULE))
    opposite = [(Config.from_settings({NAIVE: n > setup.last_naive}), n) for n in tokens]
    backlog.start([*((_BY_RULE, count) for count in tokens), *opposite])
    backlog.settle()
    # A flag that fails at one token count may win at another.
    findings.dropped.clear()
    judge = Judge(
        unflagged, keys, probe_edges=True, other_steps=[*setup.steps, *bench.tuned.starts]
    )
    verdicts = judge.decide(bench, findings)
    return judge.schedule(verdicts), {v.tokens: v.after_us / v.before_us for v in verdicts}


def _unfiled(bench: Bench, baseline: dict[int, Config], unfiled: Config) -> dict[int, float]:
    """How many times as long the kernels take when the variable is set and they have no files."""
    heats = [Heat(tuple({theirs: 0, unfiled: 0}), n, _ROUNDS) for n, theirs in baseline.items()]
    losses = {}
    for heat, outcome in zip(heats, bench.run(heats), strict=True):
        old, new = outcome[heat.configs[0]], outcome[unfiled]
        if isinstance(old, Timing) and isinstance(new, Timing):
            losses[heat.tokens] = median_speedup(new.rounds, old.rounds)
    return losses
