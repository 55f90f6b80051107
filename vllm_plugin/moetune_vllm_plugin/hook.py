"""Gives the token counts of a table to the plugin's kernels, and all others to the backend.

It wraps `FusedMoEKernel.apply`, which every backend with a readable layout passes through. A layer
is decided at its first call, which is vLLM's memory profile. That comes before any CUDA graph is
captured, and before the server is ready.

The backend must be as ready as without the plugin, since it keeps some counts. So it also runs for
each batch that is larger than all before, which sizes the workspace that vLLM later locks, and for
each batch of vLLM's warm-up, in which Triton compiles and FlashInfer tunes itself.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import Any

import torch
import triton
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.platforms import current_platform

from . import self_check
from .backend_weights import BackendWeights, Call, UnsupportedError
from .log_lines import SERVES, STANDS_ASIDE, log_once
from .table import Table

_BATCH = ("hidden_states", "topk_ids", "topk_weights")
_ARGUMENTS = list(inspect.signature(FusedMoEKernel.apply).parameters)[1:]


class _Served:
    """A layer that the plugin serves."""

    is_warming_up = False  # of the whole worker

    def __init__(self, weights: BackendWeights, table: Table) -> None:
        self._weights, self._table, self._largest = weights, table, 0

    def __call__(self, call: Call) -> torch.Tensor | None:
        """Return the layer's output, or None if the backend is to compute it."""
        tokens = len(call["hidden_states"])
        if (tokens <= self._largest and not self.is_warming_up) or _is_capturing(call):
            return self._launch(call, tokens)
        if tokens > self._largest:  # The memory profile must see our largest buffers too.
            self._largest, ours = tokens, self._table.largest_up_to(tokens)
            self._launch({**call, **{name: call[name][:ours] for name in _BATCH}}, ours)
        return None

    def _launch(self, call: Call, tokens: int) -> torch.Tensor | None:
        if (found := self._table.at(tokens)) and self._weights.takes(call):
            return self._weights.launch(call, found.kernel, found.parameters)
        return None


def install(tables: Sequence[Table]) -> None:
    apply = FusedMoEKernel.apply
    if hasattr(FusedMoEKernel, "_moetune"):
        return
    undecided = object()

    @functools.wraps(apply)
    def apply_by_table(self: Any, *args: Any, **kwargs: Any) -> Any:
        # vLLM compiles the layer as one opaque operator. If it were traced, one graph would serve
        # all token counts.
        if not torch.compiler.is_compiling() and self._moetune is not None:
            call = named_arguments(args, kwargs)
            try:
                if self._moetune is undecided and not _is_capturing(call):
                    self._moetune = _decide(self, call, tables, functools.partial(apply, self))
                if self._moetune is not undecided and (output := self._moetune(call)) is not None:
                    return output
            except Exception as error:
                self._moetune = None
                log_once(STANDS_ASIDE + reason(error))
        return apply(self, *args, **kwargs)

    FusedMoEKernel._moetune, FusedMoEKernel.apply = undecided, apply_by_table


def named_arguments(args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
    return dict(zip(_ARGUMENTS, args, strict=False)) | kwargs


def reason(error: Exception) -> str:
    text = str(error) if isinstance(error, UnsupportedError) else f"it failed with {error!r}"
    return " ".join(text.split())[:300]


def _decide(
    kernel: Any, call: Call, tables: Sequence[Table], backend: Callable[..., Any]
) -> _Served:
    weights = BackendWeights(kernel, call)
    table = _table_for(weights, tables)
    self_check.check(weights, table, kernel.fused_experts, call, backend)
    _note_warm_up()
    log_once(f"{SERVES}{table.layer}: {table.summary()}")
    return _Served(weights, table)


def _table_for(weights: BackendWeights, tables: Sequence[Table]) -> Table:
    layer, why = weights.form.layer, f"it has no table for {weights.form.layer!r}"
    here = {
        "device_name": current_platform.get_device_name(0),
        "experts_class": weights.experts_class,
        "vllm": metadata.version("vllm"),
        "triton": triton.__version__,
    }
    for table in (each for each in tables if each.layer == layer):
        theirs = {name: getattr(table, name) or value for name, value in here.items()}
        if (name := next((name for name in here if theirs[name] != here[name]), None)) is None:
            return table
        why = f"its table for {layer} has {name} {theirs[name]}, and this server {here[name]}"
    raise UnsupportedError(why)


@functools.cache
def _note_warm_up() -> None:
    """Wrap the worker's warm-up. Only a worker's process has imported it, and only by now."""
    if module := sys.modules.get("vllm.v1.worker.gpu_worker"):
        warm_up = module.Worker.compile_or_warm_up_model

        @functools.wraps(warm_up)
        def noted(*args: Any, **kwargs: Any) -> Any:
            _Served.is_warming_up = True
            try:
                return warm_up(*args, **kwargs)
            finally:
                _Served.is_warming_up = False

        module.Worker.compile_or_warm_up_model = noted


def _is_capturing(call: Call) -> bool:
    return bool(call["w1"].is_cuda and torch.cuda.is_current_stream_capturing())
