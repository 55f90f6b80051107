"""Tries the decode kernel against a tuned shape, with the output check and test of any config."""

from collections.abc import Callable

from moetune._kernel.benchmark import ShapeBenchmarker
from moetune._kernel.decode_config import MAX_TOKENS, DecodeConfig, why_unsupported
from moetune._kernel.setup import BenchmarkSpec
from moetune._records.backend_comparison import MAX_REASON
from moetune._records.decode_result import DecodeResult, DecodeRow
from moetune._records.options import Options
from moetune._records.result import ShapeResult
from moetune._search.accept.finalists import Selector
from moetune._search.decode import search_decode


def lacks_decode(shape_result: ShapeResult, options: Options) -> bool:
    return options.decode_kernel and not (shape_result.decode and shape_result.decode.rows)


def with_decode(
    benchmarker: ShapeBenchmarker,
    shape_result: ShapeResult,
    options: Options,
    report: Callable[[str], None],
) -> ShapeResult:
    if not lacks_decode(shape_result, options):
        return shape_result
    report("tuning the decode kernel")
    found = _tune(benchmarker, shape_result, options)
    decode = DecodeResult(problem=found[:MAX_REASON]) if isinstance(found, str) else found
    return shape_result.model_copy(update={"decode": decode})


def _tune(
    benchmarker: ShapeBenchmarker, shape_result: ShapeResult, options: Options
) -> DecodeResult | str:
    """Return the result, or why the kernel cannot be used."""
    shape, tuned = shape_result.shape, shape_result.schedule
    if why := "it does not run LoRA adapters" if options.lora else why_unsupported(shape):
        return why
    if not (tokens := tuple(row.tokens for row in shape_result.rows if row.tokens <= MAX_TOKENS)):
        return f"it is for up to {MAX_TOKENS} tokens, and no such count was tuned"
    counts, routing = options.expert_counts, options.routing
    spec = BenchmarkSpec(shape, tokens, "triton", counts, routing=routing, with_decode=True)
    kernel_info = benchmarker.load(spec)
    if kernel_info.why_no_decode:
        return kernel_info.why_no_decode

    timings = search_decode(benchmarker, shape, tuned, tokens)
    if failed := [tuned.at(n) for n in tokens if tuned.at(n) in timings.dropped]:
        return f"tuned Triton could not be timed beside it: {timings.dropped[failed[0]]}"
    if not any(DecodeConfig.unpack(config) for config in timings.tried - timings.dropped.keys()):
        return f"none of its configs ran: {next(iter(timings.dropped.values()))}"
    # It serves only the very counts at which it wins, so there is no range to probe.
    selector = Selector(tuned, tokens, probe_edges=False, recorded=bool(counts))
    rows = (
        DecodeRow(
            tokens=each.tokens,
            before_us=round(each.before_us, 2),
            after_us=round(each.after_us, 2),
            floor_us=kernel_info.rooflines.get(each.tokens),
            config=DecodeConfig.unpack(each.winner) if each.winner else None,
        )
        for each in selector.select(benchmarker, timings)
    )
    return DecodeResult(rows=tuple(rows))
