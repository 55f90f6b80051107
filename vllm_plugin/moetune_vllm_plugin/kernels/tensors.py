"""Defines what a kernel is given: plain tensors, and a description of how they are held."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from ..layer import BY_CHANNEL, Layer


class Layout(NamedTuple):
    """The order of the gate's and the value's rows in the up projection, and in its scales."""

    gate_first: bool = True
    run: int | None = None  # The two alternate in runs of this many rows. None: each is one half.


class Form(NamedTuple):
    """What all calls of a layer share. A kernel is compiled for this and its parameters alone."""

    layer: Layer
    layout: Layout = Layout()
    limit: float | None = None  # of the gate and the value, if the layer is clamped
    capability: int = 0  # of an NVIDIA GPU, such as 90
    # In a row of the up projection's scales, each so many are equal. vLLM cuts a checkpoint's
    # blocks finer if they do not divide a rank's share, and repeats their scales.
    equal_scales: int = 1

    @property
    def has_pdl(self) -> bool:
        """Whether programmatic dependent launch can start a kernel before the last has ended."""
        return self.capability >= 90

    @property
    def launch_early(self) -> dict[str, bool]:
        return {"launch_pdl": True} if self.has_pdl else {}  # AMD's Triton has no such option.

    def block(self, weights: torch.Tensor) -> tuple[int, int]:
        """Return the rows and columns of a projection's weights that share a scale."""
        _, rows, columns = weights.shape
        return self.layer.block or (1 if self.layer.weights == BY_CHANNEL else rows, columns)


class Tensors(NamedTuple):
    """All are contiguous, except that the weights' rows may be padded."""

    inputs: torch.Tensor  # tokens x hidden
    ids: torch.Tensor  # tokens x top-k. An id outside the routed experts is padding.
    shares: torch.Tensor  # tokens x top-k: the router's weights
    expert_map: torch.Tensor | None  # this rank's index of each routed expert, or -1
    up: torch.Tensor  # experts x (2 x intermediate) x hidden
    down: torch.Tensor  # experts x hidden x intermediate
    up_scales: torch.Tensor | None  # one for each block, with fp8 weights
    down_scales: torch.Tensor | None
    # Lends this many bytes that the server has anyway, or None. Each loan overwrites the last.
    borrow: Callable[[int], torch.Tensor | None] = lambda size: None
