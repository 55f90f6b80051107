"""Computes the MoE layer in plain float32 torch, to check the kernels' outputs."""

import torch
from torch.nn import functional

from moetune._kernel.shape import Shape
from moetune._worker.gpu.weights import Matrix
from moetune._worker.gpu.workload import Batch

SITU_BETA = 4.0  # A model's own value changes no timing.


class Reference:
    """The expected output for one batch, whose first rows serve every smaller token count."""

    def __init__(self, shape: Shape, up: Matrix, down: Matrix, batch: Batch) -> None:
        self.batch = batch
        self.output = torch.zeros_like(batch.inputs, dtype=torch.float32)
        for expert in range(shape.experts):
            rows, slots = torch.where(batch.expert_ids == expert)
            inner = _activate(shape, _project(up, expert, batch.inputs[rows].float()))
            weights = batch.expert_weights[rows, slots, None]
            self.output.index_add_(0, rows, weights * _project(down, expert, inner))
        # Rounding the inputs to 8 bits twice costs about 6% by itself; to 16 bits, under 1%.
        self.tolerance = 0.15 if shape.input_bits == 8 else 0.03

    def error(self, output: torch.Tensor) -> float:
        return worst_error(output, self.output)


def worst_error(output: torch.Tensor, expected: torch.Tensor) -> float:
    """Return the worst token's relative error. One wrong tile would vanish in a mean."""
    expected = expected[: len(output)]
    errors = (output - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-6)
    return float(errors.nan_to_num(nan=torch.inf).max())


def _project(matrix: Matrix, expert: int, inputs: torch.Tensor) -> torch.Tensor:
    bias = None if matrix.bias is None else matrix.bias[expert].float()
    return functional.linear(inputs, matrix.expert(expert), bias)


def _activate(shape: Shape, inner: torch.Tensor) -> torch.Tensor:
    gate, value = inner.chunk(2, dim=-1) if shape.gated else (inner, 1)
    match shape.activation:
        case "silu":
            return functional.silu(gate) * value
        case "gelu":
            return functional.gelu(gate) * value
        case "gelu_tanh":
            return functional.gelu(gate, approximate="tanh") * value
        case "relu2":
            return functional.relu(gate).square() * value
        case "situ":
            return SITU_BETA * torch.tanh(gate / SITU_BETA) * gate.sigmoid() * value
        case "swigluoai":  # Gate and value alternate.
            gate, value = inner[:, ::2].clamp(max=7), inner[:, 1::2].clamp(-7, 7)
            return gate * torch.sigmoid(1.702 * gate) * (value + 1)
