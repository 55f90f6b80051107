"""Checks and times all kinds of candidate alike: Triton's configs, backends and plugin kernels."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.platforms import current_platform

from moetune._base.errors import MoetuneError
from moetune._kernel.candidate import TRITON, Candidate, OnBackend, Prepared
from moetune._kernel.setup import BenchmarkSpec
from moetune._plugin.backend_weights import BackendWeights, Call, UnsupportedError
from moetune._plugin.hook import named_arguments, reason
from moetune._plugin.kernels import KERNELS
from moetune._worker.gpu.benchmark import KernelBenchmark
from moetune._worker.gpu.graph_timer import GraphTimer
from moetune._worker.gpu.reference import Reference
from moetune._worker.gpu.weights import random_matrix
from moetune._worker.gpu.workload import Batch, Workload
from moetune._worker.vllm.experts import VllmExperts


class _Backend(NamedTuple):
    """A backend's layer, once for each copy of the weights."""

    reference: Reference
    layers: Sequence[Any]  # none for Triton, whose configs `VllmExperts` launches
    plugin: Sequence[tuple[BackendWeights, Call]]
    prepared: Prepared


class CandidateBenchmark(KernelBenchmark):
    def __init__(
        self, spec: BenchmarkSpec, workload: Workload, triton: VllmExperts, graph_timer: GraphTimer
    ) -> None:
        reference = Reference(spec.shape, workload.up, workload.down, workload.uneven)
        super().__init__(workload.routings, triton, reference, graph_timer, len(workload.copies))
        self._spec, self._workload = spec, workload
        calls = [partial(triton.apply, workload.uneven, copy) for copy in range(self._copies)]
        self._backends = {TRITON: _Backend(reference, (), *self._for_plugin(calls))}

    def prepare(self, name: str) -> Prepared:
        if name not in self._backends:
            self._backends[name] = self._built(name)
            if failure := self._check(OnBackend(name), min(self._spec.tokens)):
                self.release(name)
                raise MoetuneError(failure.reason)
        return self._backends[name].prepared

    def release(self, name: str) -> None:
        if name != TRITON:
            self._backends.pop(name, None)

    def _built(self, name: str) -> _Backend:
        from moetune._worker.vllm.backends.layer import BackendLayer, checked_shape

        shape, batch = checked_shape(self._spec, name), self._workload.uneven
        up, down = self._workload.up, self._workload.down
        reference = self._backends[TRITON].reference
        if shape != self._spec.shape:
            where = current_platform.fp8_dtype(), str(batch.inputs.device)
            up = random_matrix(shape, shape.up_width, shape.hidden, *where)
            down = random_matrix(shape, shape.hidden, shape.intermediate, *where)
            reference = Reference(shape, up, down, batch)
        layers = [BackendLayer(self._spec, shape, name, up, down) for _ in range(self._copies)]
        for layer in layers:
            layer.warm_up(batch)
        calls = [partial(layer, batch.head(1)) for layer in layers]
        return _Backend(reference, layers, *self._for_plugin(calls))

    def _for_plugin(
        self, calls: Sequence[Callable[[], object]]
    ) -> tuple[list[tuple[BackendWeights, Call]], Prepared]:
        """Give the plugin what each layer passes to `FusedMoEKernel.apply`, as in a server."""
        found = []

        def note(kernel: Any, *args: Any, **kwargs: Any) -> None:
            call = named_arguments(args, kwargs)
            found.append((BackendWeights(kernel, call), call))

        try:
            if self._spec.with_lora:
                raise UnsupportedError("it does not take LoRA")
            with patch.object(FusedMoEKernel, "apply", note):
                for call in calls:
                    call()
            if not found:
                raise UnsupportedError("it does not take a backend that routes by itself")
        except Exception as error:
            return [], Prepared(why_no_plugin=reason(error))
        weights = found[0][0]
        return found, Prepared(weights.form.layer._asdict(), weights.experts_class)

    def _launch(self, candidate: Candidate, batch: Batch, copy: int) -> Any:
        if not isinstance(candidate, OnBackend):
            return super()._launch(candidate, batch, copy)
        backend = self._backends[candidate.backend]
        if not candidate.kernel:
            return backend.layers[copy](batch)
        weights, call = backend.plugin[copy]
        ours = {"hidden_states": batch.inputs, "topk_ids": batch.expert_ids}
        call = {**call, **ours, "topk_weights": batch.expert_weights}
        return weights.launch(call, candidate.kernel, dict(candidate.parameters))

    def launch(self, candidate: Candidate, tokens: int) -> Any:
        if isinstance(candidate, OnBackend):
            self._refuse_unfit(candidate)
        return super().launch(candidate, tokens)

    def _refuse_unfit(self, candidate: OnBackend) -> None:
        backend = self._backends.get(candidate.backend)
        if backend is None or not (candidate.kernel or backend.layers):
            raise MoetuneError(f"the backend {candidate.backend} was not prepared")
        if candidate.kernel and not backend.plugin:
            raise MoetuneError(backend.prepared.why_no_plugin)
        if candidate.kernel:
            layer = backend.plugin[0][0].form.layer
            KERNELS[candidate.kernel].check(layer, dict(candidate.parameters))

    def _error(self, candidate: Candidate, tokens: int) -> tuple[float, float]:
        if not isinstance(candidate, OnBackend):
            return super()._error(candidate, tokens)
        with _poisoned_allocations():
            output = self.launch(candidate, tokens)
        backend = self._backends[candidate.backend]
        tolerance = backend.reference.tolerance
        if candidate.kernel:
            tolerance = KERNELS[candidate.kernel].tolerance(backend.plugin[0][0].form.layer)
        return backend.reference.error(output), tolerance

    def _slot(self, batch: Batch) -> Batch:
        layers = (each for backend in self._backends.values() for each in backend.layers)
        needs_logits = any(layer.routes_by_itself for layer in layers)
        return batch.slot().with_logits(self._spec.shape) if needs_logits else batch.slot()


@contextmanager
def _poisoned_allocations() -> Iterator[None]:
    """Fill new buffers with NaN, since torch hands out those that hold the last right answer."""
    new_empty = torch.Tensor.new_empty

    def poisoned(like: torch.Tensor, *size: Any, **options: Any) -> torch.Tensor:
        buffer = new_empty(like, *size, **options)
        if buffer.is_floating_point() and buffer.numel():
            buffer.view(-1).view(torch.uint8).fill_(255)
        return buffer

    with patch.object(torch.Tensor, "new_empty", poisoned):
        yield
