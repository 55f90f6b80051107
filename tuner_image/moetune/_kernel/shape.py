"""The work that one GPU does in a MoE layer. Imports only the standard library."""

from dataclasses import dataclass
from typing import Literal

Dtype = Literal["bfloat16", "float16", "fp8_w8a8", "int8_w8a8", "int8_w8a16", "int4_w4a16"]
Activation = Literal["silu", "gelu", "gelu_tanh", "relu2", "swigluoai", "situ"]
QuantMethod = Literal["compressed-tensors", "gptq", "awq"]


@dataclass(frozen=True, kw_only=True)
class Shape:
    """One rank's share of a MoE layer."""

    experts: int
    top_k: int
    hidden: int
    intermediate: int
    gated: bool = True
    dtype: Dtype = "bfloat16"
    block_shape: tuple[int, int] | None = None
    # The fields below are not in a file's name, but decide which kernel or backend runs.
    activation: Activation = "silu"
    clamped: bool = False
    bias: bool = False
    per_channel: bool = False
    static_inputs: bool = False
    group_size: int | None = None
    zero_points: bool = False
    float16_inputs: bool = False
    quant_method: QuantMethod | None = None
    ranks: int = 1
    remote_experts: int = 0
    # Every token goes to these. They are the last of `experts`, and count in `top_k`.
    shared_experts: int = 0
    down_block_shape: tuple[int, int] | None = None  # where it is not `block_shape`
    joined_lora: bool = False  # One adapter spans the gate and up projections.

    @property
    def routed_experts(self) -> int:
        """The experts that the router chooses from, on this rank and on others."""
        return self.experts - self.shared_experts + self.remote_experts

    @property
    def lora_slices(self) -> int:
        return 2 if self.gated and not self.joined_lora else 1

    @property
    def up_width(self) -> int:
        return self.intermediate * (2 if self.gated else 1)

    @property
    def weight_bits(self) -> int:
        return 16 if "float16" in self.dtype else 4 if self.dtype == "int4_w4a16" else 8

    @property
    def input_bits(self) -> int:
        return 8 if self.dtype.endswith("a8") else 16

    @property
    def weight_sizes(self) -> tuple[tuple[int, int, int], tuple[int, int, int]]:
        """The sizes of the up and down weights as engines store them: two int4 values to a byte."""
        packing = 2 if self.weight_bits == 4 else 1
        return (
            (self.experts, self.up_width, self.hidden // packing),
            (self.experts, self.hidden, self.intermediate // packing),
        )

    @property
    def scale_block(self) -> list[int] | None:
        """The engines' `block_shape` argument, which also carries a group's size."""
        block = (0, self.group_size) if self.group_size else self.block_shape
        return list(block) if block else None

    def __str__(self) -> str:
        scales = " per channel" if self.per_channel else ""
        if self.block_shape:
            scales = " in {}x{} blocks".format(*self.block_shape)
        if self.group_size:
            scales = f" in groups of {self.group_size}"
        shared = f" ({self.shared_experts} shared)" if self.shared_experts else ""
        return (
            f"E={self.experts}{shared} N={self.intermediate} hidden={self.hidden} "
            f"top-{self.top_k} {self.dtype}{scales}"
        )
