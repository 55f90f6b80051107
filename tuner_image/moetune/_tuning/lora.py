"""Tunes one shape's LoRA kernels: first for stock vLLM, and then for the plugin."""

from collections.abc import Callable, Sequence

from moetune._kernel.benchmark import Benchmarker, ShapeBenchmarker
from moetune._kernel.config import Config, ConfigByTokens, nearest_key_range
from moetune._kernel.lora_config import NAIVE, LoraConfig
from moetune._kernel.setup import BenchmarkSpec, LoraKernelInfo
from moetune._records.lora_result import LoraResult, LoraRow
from moetune._records.options import Effort
from moetune._search.accept.finalists import Selector
from moetune._search.accept.paired import rough_speedups
from moetune._search.accept.token_range import RangeCandidate, validate_ranges
from moetune._search.refine.lora import LoraSearch

_STEPS = {Effort.QUICK: 1, Effort.STANDARD: 4, Effort.EXHAUSTIVE: 16}
_REPETITIONS = 6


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
    tuned = selector.apply(selections)
    tuned, gains = _with_sort_flags(benchmarker, tuned, kernel_info.lora, spec.tokens, keys)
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
    result = LoraResult(
        **spec.adapters._asdict(),
        configs_tried=len(search.timings.tried),
        rows=tuple(rows),
        steps={start: LoraConfig.unpack(config) for start, config in tuned.steps},
    )
    return result, finished


def _with_sort_flags(
    benchmarker: Benchmarker,
    tuned: ConfigByTokens,
    kernel_info: LoraKernelInfo,
    tokens: Sequence[int],
    keys: Sequence[int],
) -> tuple[ConfigByTokens, dict[int, float]]:
    """Add the opposite of vLLM's rule for sorting where that wins. Also return the time ratios."""
    if kernel_info.last_naive is None:
        return tuned, {}

    def whole(flag: Config, count: int) -> Config:
        return tuned.at(count).with_extra(flag.extra)

    opposite = []
    for count in tokens:
        flag = Config.from_settings({NAIVE: count > kernel_info.last_naive})
        first, last = nearest_key_range(count, list(keys))
        opposite.append(RangeCandidate(flag, count, first, last or count))
    flagged, ratios = tuned, dict.fromkeys(tokens, 1.0)
    accepted = validate_ranges(benchmarker, tuned, opposite, kernel_info.steps, whole)
    for (flag, count, first, last), ratio in accepted.items():
        ratios[count] = ratio
        for start in (first, *(n for n in tuned.starts if first < n <= last)):
            flagged = flagged.replace(start, last, whole(flag, start))
    return flagged, ratios
