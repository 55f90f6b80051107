"""Tunes one shape's LoRA kernels: first for stock vLLM, and then for the plugin."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from moetune._kernel.benchmark import Benchmarker, BenchmarkRequest, Outcome, ShapeBenchmarker
from moetune._kernel.config import Config, ConfigByTokens
from moetune._kernel.lora_config import NAIVE, LoraConfig
from moetune._kernel.setup import BenchmarkSpec, LoraKernelInfo
from moetune._records.lora_result import LoraResult, LoraRow
from moetune._records.options import Effort
from moetune._search.accept.finalists import Selector
from moetune._search.accept.paired import rough_speedups
from moetune._search.pending import PendingBatches
from moetune._search.refine.lora import LoraSearch
from moetune._search.timings import SearchTimings

_STEPS = {Effort.QUICK: 1, Effort.STANDARD: 4, Effort.EXHAUSTIVE: 16}
_REPETITIONS = 6
_BY_RULE = Config.from_settings({})


def tune_lora(
    benchmarker: ShapeBenchmarker,
    spec: BenchmarkSpec,
    keys: Sequence[int],
    effort: Effort,
    go_on: Callable[[], bool],
) -> tuple[LoraResult, bool]:
    """Return the result, and whether the search ran to its end."""
    kernel_info = benchmarker.load(spec)
    assert spec.adapters is not None
    assert kernel_info.lora is not None
    baseline = {count: kernel_info.baseline.at(count) for count in spec.tokens}
    search = LoraSearch(benchmarker, baseline, kernel_info.lora.uses_tiles, spec.adapters.rank)
    finished = search.run(_STEPS[effort], go_on)
    jumps, recorded = kernel_info.lora.steps, bool(spec.expert_counts)
    selector = Selector(
        kernel_info.baseline, keys, probe_edges=True, other_steps=jumps, recorded=recorded
    )
    selections = selector.select(benchmarker, search.timings)
    flagged = _SortBenchmarker(benchmarker, selector.apply(selections))
    flags, gains = _for_plugin(flagged, kernel_info.lora, spec.tokens, keys)
    # The slowdown when the folder variable is set, and these kernels have no files.
    unfiled = {n: (kernel_info.lora.without_lora_files, own) for n, own in baseline.items()}
    losses = rough_speedups(benchmarker, unfiled, _REPETITIONS)

    def scaled(us: float, factor: float | None) -> float | None:
        return None if factor is None else round(us * factor, 2)

    rows = (
        LoraRow(
            tokens=selection.tokens,
            before_us=round(selection.before_us, 2),
            unfiled_us=scaled(selection.before_us, losses.get(selection.tokens)),
            after_us=round(selection.after_us, 2),
            plugin_us=scaled(selection.after_us, gains.get(selection.tokens)),
        )
        for selection in selections
    )
    starts = sorted({*flagged.tuned.starts, *flags.starts})
    steps = ConfigByTokens.of((n, flagged.whole(flags.at(n), n)) for n in starts).steps
    result = LoraResult(
        **spec.adapters._asdict(),
        configs_tried=len(search.timings.tried),
        rows=tuple(rows),
        steps={start: LoraConfig.unpack(config) for start, config in steps},
    )
    return result, finished


class _SortBenchmarker(Benchmarker):
    """Times configs that say only whether to sort, each on top of the tuned tiles."""

    def __init__(self, benchmarker: Benchmarker, tuned: ConfigByTokens) -> None:
        self._benchmarker, self.tuned = benchmarker, tuned

    def whole(self, flag: Config, tokens: int) -> Config:
        return Config.from_settings(self.tuned.at(tokens).settings() | flag.settings())

    def run(self, requests: Sequence[BenchmarkRequest]) -> list[Outcome]:
        wholes = [
            replace(
                request,
                configs=tuple(self.whole(c, request.tokens) for c in request.triton_configs),
            )
            for request in requests
        ]
        return [
            {flag: outcome[self.whole(flag, request.tokens)] for flag in request.triton_configs}
            for request, outcome in zip(requests, self._benchmarker.run(wholes), strict=True)
        ]


def _for_plugin(
    benchmarker: _SortBenchmarker,
    kernel_info: LoraKernelInfo,
    tokens: Sequence[int],
    keys: Sequence[int],
) -> tuple[ConfigByTokens, dict[int, float]]:
    """Return where the opposite of vLLM's rule for sorting is faster, and the time ratios."""
    unflagged = ConfigByTokens.of([(1, _BY_RULE)])
    if kernel_info.last_naive is None:
        return unflagged, {}
    timings = SearchTimings.empty(tokens)
    pending = PendingBatches(benchmarker, timings, dict.fromkeys(tokens, _BY_RULE))
    opposite = [(Config.from_settings({NAIVE: n > kernel_info.last_naive}), n) for n in tokens]
    pending.start([*((_BY_RULE, count) for count in tokens), *opposite])
    pending.drain()
    # A flag that fails at one token count may win at another.
    timings.dropped.clear()
    selector = Selector(
        unflagged,
        keys,
        probe_edges=True,
        other_steps=[*kernel_info.steps, *benchmarker.tuned.starts],
    )
    selections = selector.select(benchmarker, timings)
    return selector.apply(selections), {s.tokens: s.after_us / s.before_us for s in selections}
