"""Times a tuned shape beside the engine's other backends."""

from collections.abc import Callable
from statistics import median

from moetune._base.errors import EngineError
from moetune._kernel.benchmark import BackendBenchmarker, BenchmarkRequest, Failure
from moetune._kernel.setup import BenchmarkSpec
from moetune._records.backend_comparison import MAX_REASON, TRITON, BackendComparison, Permutes
from moetune._records.options import Options
from moetune._records.result import ShapeResult
from moetune._search.accept.paired import typical

_REPETITIONS, _PASSES = 8, 3


def compare_shape(
    benchmarker: BackendBenchmarker,
    shape_result: ShapeResult,
    options: Options,
    report: Callable[[str], None],
) -> BackendComparison:
    tokens, tuned = tuple(row.tokens for row in shape_result.rows), shape_result.schedule
    report("timing tuned Triton")
    # Another seed, since the tuning chose its winners on the first.
    routing, with_lora = options.routing, options.lora is not None
    benchmarker.load(
        BenchmarkSpec(
            shape_result.shape, tokens, "auto", options.expert_counts, 1, routing, with_lora
        )
    )
    requests = [BenchmarkRequest((tuned.at(count),), count, _REPETITIONS) for count in tokens]
    ours = {}
    for request, outcome in zip(requests, benchmarker.run(requests), strict=True):
        if isinstance(timing := outcome[request.configs[0]], Failure):
            raise EngineError(f"The tuned config fails at {request.tokens} tokens: {timing.reason}")
        ours[request.tokens] = round(typical(timing), 2)
    if isinstance(names := benchmarker.ask("other_backends"), Failure):
        raise EngineError(f"The engine cannot list its backends: {names.reason}")

    times, not_run = {TRITON: ours}, {}
    for name in names:
        report(f"timing {name}")
        # Each is interleaved with Triton, and scaled by it, since a GPU's clock drifts.
        ratios = benchmarker.ask("time_backend", name, tuned, _REPETITIONS)
        if isinstance(ratios, Failure):
            not_run[name] = ratios.reason[:MAX_REASON]
        else:
            times[name] = {count: round(us * ratios[count], 2) for count, us in ours.items()}
    report("timing the permute kernels")
    if isinstance(permutes := _permutes(benchmarker), Failure):
        reason = permutes.reason[:MAX_REASON]
        return BackendComparison(times=times, not_run=not_run, permutes={}, permutes_not_run=reason)
    return BackendComparison(times=times, not_run=not_run, permutes=permutes)


def _permutes(benchmarker: BackendBenchmarker) -> dict[int, Permutes] | Failure:
    """Time the permute kernels in several passes, since one stall can spoil a whole pass."""
    passes = []
    for _ in range(_PASSES):
        if isinstance(answer := benchmarker.ask("permutes", _REPETITIONS), Failure):
            return answer
        passes.append(answer)
    return {
        count: Permutes(**{name: median(each[count][name] for each in passes) for name in names})
        for count, names in passes[0].items()
    }
