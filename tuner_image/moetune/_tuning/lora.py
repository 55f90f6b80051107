"""Tunes one shape's LoRA kernels: first for stock vLLM, and then for the plugin."""

from collections.abc import Callable, Sequence

from moetune._kernel.benchmark import ShapeBenchmarker
from moetune._kernel.config import ConfigByTokens
from moetune._kernel.lora_config import NAIVE, LoraConfig
from moetune._kernel.setup import BenchmarkSpec
from moetune._records.lora_result import LoraResult, LoraRow
from moetune._records.options import Effort
from moetune._search.accept.finalists import select
from moetune._search.accept.paired import beside
from moetune._search.accept.token_range import validate_ranges
from moetune._search.pending import PendingBatches
from moetune._search.refine.lora import lora_batches
from moetune._search.timings import SearchTimings

_STEPS = {Effort.QUICK: 1, Effort.STANDARD: 4, Effort.EXHAUSTIVE: 16}


def tune_lora(
    benchmarker: ShapeBenchmarker,
    spec: BenchmarkSpec,
    keys: Sequence[int],
    effort: Effort,
    go_on: Callable[[], bool],
) -> LoraResult:
    kernel_info = benchmarker.load(spec)
    baseline, lora = kernel_info.baseline, kernel_info.lora
    assert spec.adapters is not None
    assert lora is not None
    timings = SearchTimings.empty(spec.tokens)
    batches = lora_batches(baseline, lora.uses_tiles, spec.adapters.rank, _STEPS[effort], timings)
    PendingBatches(benchmarker, timings, baseline).run(batches, go_on)
    recorded = bool(spec.expert_counts)
    tuned, selections = select(benchmarker, timings, baseline, keys, lora.steps, recorded=recorded)
    gains: dict[int, float] = {}
    if lora.last_naive is not None:  # The plugin can do the opposite of vLLM's rule for sorting.
        opposite = {n: _flagged(tuned, naive=n > lora.last_naive) for n in spec.tokens}
        tuned, gains = validate_ranges(benchmarker, tuned, opposite, keys, lora.steps)
    # The slowdown when the folder variable is set, and these kernels have no files.
    unfiled = ConfigByTokens.always(lora.without_lora_files)
    tests = beside(benchmarker, unfiled, baseline, spec.tokens)
    rows = (
        LoraRow(
            tokens=each.tokens,
            before_us=round(each.before_us, 2),
            unfiled_us=None if test.failure else round(each.before_us * test.speedup, 2),
            after_us=round(each.after_us, 2),
            plugin_us=None
            if lora.last_naive is None
            else round(each.after_us / gains.get(each.tokens, 1), 2),
        )
        for each, test in zip(selections, tests.values(), strict=True)
    )
    return LoraResult(
        **spec.adapters._asdict(),
        configs_tried=len(timings.tried),
        rows=tuple(rows),
        steps={start: LoraConfig.unpack(config) for start, config in tuned.steps},
    )


def _flagged(tuned: ConfigByTokens, *, naive: bool) -> ConfigByTokens:
    return tuned.of((start, config.with_extra(((NAIVE, naive),))) for start, config in tuned.steps)
