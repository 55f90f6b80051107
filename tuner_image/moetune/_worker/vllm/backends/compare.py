"""Times vLLM's other backends, interleaved with tuned Triton, on the shape that is loaded."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from statistics import mean, median

import torch
from vllm.forward_context import ForwardContext, override_forward_context
from vllm.platforms import current_platform

from moetune._base.errors import MoetuneError, summary
from moetune._kernel.config import ConfigByTokens
from moetune._kernel.setup import BenchmarkSpec
from moetune._worker.gpu.benchmark import wrong_output
from moetune._worker.gpu.graph_timer import TimedGraph
from moetune._worker.gpu.reference import Reference
from moetune._worker.gpu.timer import Gpu
from moetune._worker.gpu.workload import Workload, sample_all
from moetune._worker.vllm.backends.layer import BackendLayer
from moetune._worker.vllm.backends.permute import Permuters
from moetune._worker.vllm.experts import VllmExperts


class BackendBenchmark:
    def __init__(
        self, gpu: Gpu, spec: BenchmarkSpec, workload: Workload, experts: VllmExperts
    ) -> None:
        self._gpu, self._spec, self._workload, self._experts = gpu, spec, workload, experts

    def time_backend(self, name: str, tuned: ConfigByTokens, repetitions: int) -> dict[int, float]:
        """Return the backend's time over tuned Triton's, by token count."""
        with _failure_as_reason(), override_forward_context(_plain_step()):
            layer = BackendLayer(self._spec, name, current_platform.fp8_dtype(), self._gpu.device)
            reference = Reference(layer.shape, layer.up, layer.down, self._workload.uneven)
            # The largest first, so that no buffer grows once a graph points into it.
            layer.warm_up(reference.batch.head(max(self._spec.tokens)))
            return {
                n: self._ratio(layer, reference, tuned, n, repetitions) for n in self._spec.tokens
            }

    def permutes(self, repetitions: int) -> dict[int, dict[str, float]]:
        with _failure_as_reason():
            return {count: self._permutes(count, repetitions) for count in self._spec.tokens}

    def _ratio(
        self,
        layer: BackendLayer,
        reference: Reference,
        tuned: ConfigByTokens,
        tokens: int,
        repetitions: int,
    ) -> float:
        config = tuned.at(tokens)
        batches = sample_all(self._workload.routings, tokens)
        self._experts.poison(tokens)
        # Some backends hand small batches to Triton, which then has vLLM's own config.
        error = reference.error(layer.prepared(reference.batch.head(tokens))())
        if failure := wrong_output(reference, error, tokens):
            raise MoetuneError(failure.reason)
        ours = [partial(self._experts, config, batch) for batch in batches]
        ours[0]()  # Compiling cannot be captured.
        times_us = self._time_interleaved([*ours, *map(layer.prepared, batches)], repetitions)
        sides = times_us[: len(batches)], times_us[len(batches) :]
        triton, other = ([mean(each) for each in zip(*side, strict=True)] for side in sides)
        return float(median(other_us / us for us, other_us in zip(triton, other, strict=True)))

    def _permutes(self, tokens: int, repetitions: int) -> dict[str, float]:
        times_us: dict[str, list[float]] = {}
        for batches in self._workload.routings:
            kernels = Permuters(
                self._spec.shape, batches[0].head(tokens), current_platform.fp8_dtype()
            )
            calls = {
                f"{name}_{step}": call
                for name, pair in (("triton", kernels.triton()), ("cuda", kernels.cuda()))
                for step, call in pair._asdict().items()
            }
            for name, times in zip(
                calls, self._time_interleaved(list(calls.values()), repetitions), strict=True
            ):
                times_us.setdefault(name, []).append(median(times))
        return {name: round(mean(times), 2) for name, times in times_us.items()}

    def _time_interleaved(
        self, calls: Sequence[Callable[[], object]], repetitions: int
    ) -> list[list[float]]:
        """Return the times of each call, without the first repetition, which only warms up."""
        timer = self._gpu.graph_timer
        graphs = [TimedGraph(timer.capture(call)) for call in calls]
        return [times_us[1:] for times_us in timer.time_interleaved(graphs, repetitions)]


def _plain_step() -> ForwardContext:
    """Return what a server tells its layers of each step. Humming asks it for the other ranks."""
    return ForwardContext(no_compile_layers={}, attn_metadata={}, slot_mapping={})


@contextmanager
def _failure_as_reason() -> Iterator[None]:
    """Turn a missing or broken backend into a message for the user, if the GPU still works."""
    reason = None
    try:
        yield
    except Exception as error:
        reason = str(error) if isinstance(error, MoetuneError) else summary(error)
    torch.cuda.synchronize()
    gc.collect()
    torch.cuda.empty_cache()
    if reason is not None:
        raise MoetuneError(reason)
