"""Times the GPU's work in each step of the engine, without its waits for the host.

Two CUDA events around a step would count those waits. So the GPU is first given a delay, during
which the host queues the work, and only what follows the delay is timed. CUDA's queue holds about
a thousand launches, which is less than a step without graphs. A step is therefore cut into spans,
each with a delay of its own, at a graph's replay or a MoE layer.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

# A span is cut once the host has spent this long on it. The rest of the delay lets the host reach
# the next place to cut.
_SPAN_MS, _DELAY_MS = 8, 20
_TRIAL_CYCLES = 10**7


class GpuClock:
    def __init__(self) -> None:
        self._steps: list[list[tuple[Any, Any]]] = []
        self._start: Any = None  # the event that began the open span
        self._opened = 0.0
        self._delay_cycles = int(_DELAY_MS * max(_cycles_per_ms() for _ in range(3)))

    @contextmanager
    def running(self, runner: Any) -> Iterator[None]:
        """Time the steps of vLLM's model runner, which takes two calls for each."""
        with ExitStack() as stack:
            for owner, name, wrap in (
                (runner, "execute_model", lambda work: self._timed(work, is_new_step=True)),
                (runner, "sample_tokens", lambda work: self._timed(work, is_new_step=False)),
                (torch.cuda.CUDAGraph, "replay", self._cutting),
                (MoERunner, "_forward_impl", self._cutting),
            ):
                stack.enter_context(patch.object(owner, name, wrap(getattr(owner, name))))
            yield

    def read(self) -> list[float]:
        """Return the milliseconds of each step since the last call."""
        torch.cuda.synchronize()
        steps, self._steps = self._steps, []
        return [sum(start.elapsed_time(end) for start, end in spans) for spans in steps]

    def _timed(self, work: Callable[..., Any], *, is_new_step: bool) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            self._steps += [[]] if is_new_step or not self._steps else []
            self._open()
            try:
                return work(*args, **kwargs)
            finally:
                self._close()

        return timed

    def _cutting(self, work: Callable[..., Any]) -> Callable[..., Any]:
        def cutting(*args: Any, **kwargs: Any) -> Any:
            # An idle data-parallel rank also runs the model, outside any step.
            if self._start is not None and 1000 * (time.perf_counter() - self._opened) > _SPAN_MS:
                self._close()
                self._open()
            return work(*args, **kwargs)

        return cutting

    def _open(self) -> None:
        torch.cuda._sleep(self._delay_cycles)
        self._start, self._opened = _event(), time.perf_counter()

    def _close(self) -> None:
        self._steps[-1].append((self._start, _event()))
        self._start = None


def _event() -> Any:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _cycles_per_ms() -> float:
    start = _event()
    torch.cuda._sleep(_TRIAL_CYCLES)
    end = _event()
    end.synchronize()
    return _TRIAL_CYCLES / float(start.elapsed_time(end))
