"""Describes a MoE layer as tables and kernels know it."""

import re
from typing import NamedTuple

UNQUANTIZED, BY_TENSOR, BY_CHANNEL = "unquantized", "fp8 by tensor", "fp8 by channel"
ACTIVATIONS = "silu", "gelu", "gelu_tanh"
_BY_BLOCK = re.compile(r"fp8 by ([1-9][0-9]{0,3})x([1-9][0-9]{0,3})")


class Layer(NamedTuple):
    """One rank's share of a layer: all that a kernel's speed depends on, apart from the GPU."""

    experts: int  # on this rank
    routed_experts: int
    top_k: int
    hidden: int
    intermediate: int  # with any padding that the backend adds
    activation: str
    inputs: str  # "bfloat16" or "float16"
    weights: str  # one of the names above, or a block's rows and columns: "fp8 by 128x128"
    clamped: bool = False

    @property
    def block(self) -> tuple[int, int] | None:
        found = _BY_BLOCK.fullmatch(self.weights)
        return (int(found[1]), int(found[2])) if found else None

    def why_unreadable(self) -> str | None:
        """Return why no kernel of the plugin can compute this layer, if that is so."""
        sizes = self.experts, self.routed_experts, self.top_k, self.hidden, self.intermediate
        if not all(type(size) is int and 0 < size < 2**17 for size in sizes):
            return f"the layer's sizes {sizes} are not all between 1 and {2**17 - 1}"
        if self.activation not in ACTIVATIONS:
            return f"it takes gated SiLU and GELU, and not {self.activation}"
        if self.inputs not in ("bfloat16", "float16"):
            return f"it does not take {self.inputs} inputs"
        is_known = self.block or self.weights in (UNQUANTIZED, BY_TENSOR, BY_CHANNEL)
        return None if is_known else f"it does not take {self.weights} weights"

    def __str__(self) -> str:
        return f"E={self.experts},N={self.intermediate}"
