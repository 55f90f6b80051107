"""Times a tuned shape beside the server's own backend, or beside all of the engine's."""

from collections.abc import Callable
from statistics import median

from moetune._base.errors import EngineError
from moetune._formats.engine import Feature
from moetune._formats.engines import ENGINES
from moetune._kernel.benchmark import BackendBenchmarker, BenchmarkRequest, Failure
from moetune._kernel.setup import BenchmarkSpec
from moetune._records.backend_comparison import (
    MAX_REASON,
    TRITON,
    BackendComparison,
    DefaultBackend,
    Permutes,
)
from moetune._records.options import Options
from moetune._records.result import ShapeResult
from moetune._search.accept.paired import typical

_REPETITIONS, _PASSES = 8, 3
_Report = Callable[[str], None]


def lacks_default(shape_result: ShapeResult, options: Options) -> bool:
    """Return whether the server's own backend is not Triton, and is yet to be timed."""
    backend, timed = shape_result.backend, shape_result.default
    if backend is None or shape_result.is_read:
        return False
    is_timed = timed is not None and timed.backend == backend.name and not timed.problem
    return Feature.COMPARE in ENGINES[options.engine].features and not is_timed


def with_backends(
    benchmarker: BackendBenchmarker, shape_result: ShapeResult, options: Options, report: _Report
) -> ShapeResult:
    """Add the timings of the server's own backend, and of all others if the options ask."""
    if not (options.compare_backends or lacks_default(shape_result, options)):
        return shape_result
    tokens = tuple(row.tokens for row in shape_result.rows)
    # Another seed, since the tuning chose its winners on the first.
    routing, with_lora = options.routing, options.lora is not None
    benchmarker.load(
        BenchmarkSpec(
            shape_result.shape, tokens, "auto", options.expert_counts, 1, routing, with_lora
        )
    )
    standings = _compare(benchmarker, shape_result, report) if options.compare_backends else None
    default = (
        None if shape_result.is_read else _default(benchmarker, shape_result, standings, report)
    )
    return shape_result.model_copy(update={"standings": standings, "default": default})


def _default(
    benchmarker: BackendBenchmarker,
    shape_result: ShapeResult,
    standings: BackendComparison | None,
    report: _Report,
) -> DefaultBackend:
    assert shape_result.backend is not None
    backend = shape_result.backend.name
    if isinstance(name := benchmarker.ask("flag_of", backend), Failure):
        return DefaultBackend(backend=backend, problem=name.reason[:MAX_REASON])
    if standings and name in standings.times:
        ours, its = standings.times[TRITON], standings.times[name]
        ratios = {count: its[count] / us for count, us in ours.items()}
    elif standings and name in standings.not_run:
        return DefaultBackend(backend=backend, name=name, problem=standings.not_run[name])
    else:
        report(f"timing the server's own backend, {backend}")
        answer = benchmarker.ask("time_backend", name, shape_result.schedule, _REPETITIONS)
        if isinstance(answer, Failure):
            return DefaultBackend(backend=backend, name=name, problem=answer.reason[:MAX_REASON])
        ratios = answer
    rounded = {count: round(ratio, 4) for count, ratio in ratios.items()}
    return DefaultBackend(backend=backend, name=name, time_ratios=rounded)


def _compare(
    benchmarker: BackendBenchmarker, shape_result: ShapeResult, report: _Report
) -> BackendComparison:
    tokens, tuned = (row.tokens for row in shape_result.rows), shape_result.schedule
    report("timing tuned Triton")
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
