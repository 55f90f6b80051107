"""The MoE layer in plain float32 torch, to hold kernels' outputs against."""

from collections.abc import Callable
from functools import partial

import torch
from torch.nn import functional

from moetune._gpu.workload import Batch, Matrix
from moetune._shape import Activation, Shape

_ACTIVATIONS: dict[Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu2": lambda x: functional.relu(x).square(),
}


class Reference:
    """A token's output does not depend on the others, so one batch serves every token count."""

    def __init__(self, shape: Shape, up: Matrix, down: Matrix, batch: Batch) -> None:
        self.batch = batch
        self.output = torch.zeros_like(batch.inputs, dtype=torch.float32)
        activate = _ACTIVATIONS[shape.activation]
        for expert in range(shape.experts):
            rows, slots = torch.where(batch.expert_ids == expert)
            inner = batch.inputs[rows].float() @ up.expert(expert).T
            if shape.gated:
                gate, value = inner.chunk(2, dim=-1)
                inner = activate(gate) * value
            else:
                inner = activate(inner)
            weights = batch.expert_weights[rows, slots, None]
            self.output.index_add_(0, rows, weights * (inner @ down.expert(expert).T))
        self._norms = self.output.norm(dim=-1).clamp_min(1e-6)
        # Rounding the activations to fp8 twice costs about 5% by itself; to 16 bits, under 1%.
        self.tolerance = 0.15 if shape.dtype == "fp8_w8a8" else 0.03

    def error(self, output: torch.Tensor) -> float:
        """The worst token's relative error. One wrong tile would vanish in a mean."""
        tokens = len(output)
        errors = (output - self.output[:tokens]).norm(dim=-1) / self._norms[:tokens]
        return float(errors.nan_to_num(nan=torch.inf).max())
