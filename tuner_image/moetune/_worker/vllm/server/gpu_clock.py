"""Times the model's pass on the GPU, inside vLLM's workers. The CPU's jitter hides small gains."""

from collections.abc import Callable
from typing import Any

import torch

_steps: list[list[torch.cuda.Event]] = []


def install(worker: Any) -> None:
    """Make a worker record CUDA events around all graphs and launches of each step."""
    runner, model = worker.model_runner, worker.get_model()
    execute = runner.execute_model

    def step(*args: Any, **kwargs: Any) -> Any:
        _steps.append([])
        return execute(*args, **kwargs)

    runner.execute_model = step
    model.forward = _marked(model.forward)
    torch.cuda.CUDAGraph.replay = _marked(torch.cuda.CUDAGraph.replay)


def read() -> list[float]:
    """Return the milliseconds of each step since the last call."""
    torch.cuda.synchronize()
    times = [marks[0].elapsed_time(marks[-1]) for marks in _steps if marks]
    _steps.clear()
    return times


def _marked(work: Callable[..., Any]) -> Callable[..., Any]:
    def marked(*args: Any, **kwargs: Any) -> Any:
        _mark()
        result = work(*args, **kwargs)
        _mark()
        return result

    return marked


def _mark() -> None:
    if _steps:  # An idle data-parallel rank also runs the model, outside any step.
        _steps[-1].append(torch.cuda.Event(enable_timing=True))
        _steps[-1][-1].record()
