"""Times a tuned shape beside the engine's other backends."""

from collections.abc import Callable
from statistics import median

from moetune._base.errors import EngineError
from moetune._kernel.benchmark import AskingBench, Failure, Heat
from moetune._kernel.setup import Load
from moetune._records.backend_comparison import MAX_REASON, TRITON, Permutes, Standings
from moetune._records.options import Options
from moetune._records.result import ShapeResult
from moetune._search.accept.paired import typical

_ROUNDS, _PASSES = 8, 3


def compare_shape(
    bench: AskingBench, part: ShapeResult, options: Options, report: Callable[[str], None]
) -> Standings:
    tokens, tuned = tuple(row.tokens for row in part.rows), part.schedule
    report("timing tuned Triton")
    # Another seed, since the tuning chose its winners on the first.
    routing, with_lora = options.routing, options.lora is not None
    bench.load(Load(part.shape, tokens, "auto", options.expert_counts, 1, routing, with_lora))
    heats = [Heat((tuned.at(count),), count, _ROUNDS) for count in tokens]
    ours = {}
    for heat, outcome in zip(heats, bench.run(heats), strict=True):
        if isinstance(timing := outcome[heat.configs[0]], Failure):
            raise EngineError(f"The tuned config fails at {heat.tokens} tokens: {timing.reason}")
        ours[heat.tokens] = round(typical(timing), 2)
    if isinstance(names := bench.ask("rivals"), Failure):
        raise EngineError(f"The engine cannot list its backends: {names.reason}")

    times, not_run = {TRITON: ours}, {}
    for name in names:
        report(f"timing {name}")
        # Each is timed in turns with Triton, and scaled by it, since a GPU's clock drifts.
        if isinstance(ratios := bench.ask("duel", name, tuned, _ROUNDS), Failure):
            not_run[name] = ratios.reason[:MAX_REASON]
        else:
            times[name] = {count: round(us * ratios[count], 2) for count, us in ours.items()}
    report("timing the permute kernels")
    if isinstance(permutes := _permutes(bench), Failure):
        reason = permutes.reason[:MAX_REASON]
        return Standings(times=times, not_run=not_run, permutes={}, permutes_not_run=reason)
    return Standings(times=times, not_run=not_run, permutes=permutes)


def _permutes(bench: AskingBench) -> dict[int, Permutes] | Failure:
    """A race of such short kernels takes milliseconds, so one stall would spoil all its rounds."""
    passes = []
    for _ in range(_PASSES):
        if isinstance(answer := bench.ask("permutes", _ROUNDS), Failure):
            return answer
        passes.append(answer)
    return {
        count: Permutes(**{name: median(each[count][name] for each in passes) for name in names})
        for count, names in passes[0].items()
    }
