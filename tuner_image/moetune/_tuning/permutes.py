"""Times vLLM's kernels that sort tokens by expert, for a comparison of backends."""

from statistics import median
from typing import Any

from moetune._kernel.benchmark import BackendBenchmarker, Failure
from moetune._records.backend_comparison import MAX_REASON, Permutes

_REPETITIONS, _PASSES = 8, 3  # One stall can spoil a whole pass.


def time_permutes(benchmarker: BackendBenchmarker) -> dict[str, Any]:
    """Return the fields of a `BackendComparison` that hold them."""
    passes = []
    for _ in range(_PASSES):
        if isinstance(answer := benchmarker.ask("permutes", _REPETITIONS), Failure):
            return {"permutes": {}, "permutes_not_run": answer.reason[:MAX_REASON]}
        passes.append(answer)
    permutes = {
        count: Permutes(**{name: median(each[count][name] for each in passes) for name in names})
        for count, names in passes[0].items()
    }
    return {"permutes": permutes}
