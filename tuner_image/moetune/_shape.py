"""The work that one GPU does in a MoE layer. Imports only the standard library."""

from dataclasses import dataclass
from typing import Literal

Dtype = Literal["bfloat16", "float16", "fp8_w8a8"]
Activation = Literal["silu", "gelu", "gelu_tanh", "relu2"]
QuantMethod = Literal["fp8", "compressed-tensors"]


@dataclass(frozen=True, kw_only=True)
class Shape:
    """One rank's share of a MoE layer."""

    experts: int
    top_k: int
    hidden: int
    intermediate: int
    gated: bool = True
    activation: Activation = "silu"
    dtype: Dtype = "bfloat16"
    block_shape: tuple[int, int] | None = None
    # The rest names no file, but decides which backend serves and how tokens are routed.
    quant_method: QuantMethod | None = None
    ranks: int = 1
    remote_experts: int = 0

    @property
    def routed_experts(self) -> int:
        """All that the router chooses from, on this rank and on others."""
        return self.experts + self.remote_experts

    @property
    def tile_bytes(self) -> int:
        """Bytes of one element of the kernel's input tiles."""
        return 1 if self.dtype == "fp8_w8a8" else 2

    def __str__(self) -> str:
        blocks = " in {}x{} blocks".format(*self.block_shape) if self.block_shape else ""
        return (
            f"E={self.experts} N={self.intermediate} hidden={self.hidden} "
            f"top-{self.top_k} {self.dtype}{blocks}"
        )
