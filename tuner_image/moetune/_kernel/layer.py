"""A model's whole MoE layer, and the ways in which it is served."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from moetune._base.schema import Resource
from moetune._kernel.shape import Activation, Dtype, QuantMethod

Width = Annotated[int, Field(ge=1, le=131_072)]
Ranks = Annotated[int, Field(ge=1, le=1024)]
FINEST = 32  # of blocks and groups


class Parallelism(Resource):
    """One way in which the model is served."""

    tensor: Ranks = 1
    """The server's --tensor-parallel-size, or SGLang's --tp-size."""
    data: Ranks = 1
    """The server's --data-parallel-size."""
    prefill_context: Ranks = 1
    """The server's --prefill-context-parallel-size."""
    expert: bool = False
    """Whether the server has --enable-expert-parallel, or SGLang's --ep-size is tensor."""
    expert_size: Ranks | None = None
    """SGLang's --ep-size, where it is less than tensor. The other ranks divide the width."""
    redundant_experts: Annotated[int, Field(ge=0, le=1024)] = 0
    """The copies of experts that load balancing (EPLB) adds."""

    @property
    def ranks(self) -> int:
        return self.tensor * self.data * self.prefill_context

    @property
    def expert_ranks(self) -> int:
        """The number of ranks among which the experts are divided."""
        return self.expert_size or (self.ranks if self.expert else 1)

    def __str__(self) -> str:
        others = {"DP": self.data, "PCP": self.prefill_context}
        return f"TP {self.tensor}" + "".join(f" x {k} {n}" for k, n in others.items() if n > 1)


class Weights(Resource):
    """How the experts' weights are stored."""

    dtype: Dtype = "bfloat16"
    """Type of the experts' weights, and for w8a8 of their inputs."""
    block_shape: Annotated[tuple[Width, ...], Field(min_length=2, max_length=2)] | None = None
    """For fp8_w8a8 with a scale for each block, such as [128, 128]."""
    per_channel: bool = False
    """For w8a8 with a scale for each output and token. Otherwise there is one for each tensor."""
    static_inputs: bool = False
    """For w8a8 whose input scales are in the checkpoint."""
    group_size: Width | None = None
    """For w4a16 and w8a16: the inputs that share a scale."""
    zero_points: bool = False
    """For w4a16 and w8a16 that are not symmetric."""
    float16_inputs: bool = False
    """For quantised weights in a model that is served in float16."""
    # Left out while it is unset, since a recording's digest covers its layer.
    pads_to_blocks: bool = Field(default=False, exclude_if=lambda value: not value)
    """For weights that vLLM quantises in blocks as it loads them, and so pads to whole blocks."""
    quant_method: QuantMethod | None = None
    """The checkpoint's quant_method, where that decides the backend."""

    @model_validator(mode="after")
    def _scales_fit_the_type(self) -> Self:
        if self.block_shape and not self.dtype.endswith("a8"):
            raise ValueError("a block shape needs dtype fp8_w8a8 or int8_w8a8")
        if (self.per_channel or self.static_inputs) and not self.dtype.endswith("a8"):
            raise ValueError("per-channel and static scales need dtype fp8_w8a8 or int8_w8a8")
        if self.dtype == "int8_w8a8" and not (self.per_channel or self.block_shape):
            raise ValueError("int8_w8a8 is tuned with per-channel or block scales only")
        if sum(map(bool, (self.block_shape, self.per_channel, self.static_inputs))) > 1:
            raise ValueError("block, per-channel and static scales exclude each other")
        if (self.group_size or self.zero_points) and not self.dtype.endswith("a16"):
            raise ValueError("groups and zero points need dtype int4_w4a16 or int8_w8a16")
        if not self.group_size and (self.dtype == "int4_w4a16" or self.zero_points):
            raise ValueError(f"vLLM's Triton kernel takes {self.dtype} only with a group size")
        sizes = filter(None, (*(self.block_shape or ()), self.group_size))
        if any(size < FINEST or size & (size - 1) for size in sizes):
            raise ValueError(f"block and group sizes must be powers of two from {FINEST} up")
        return self


class Layer(Weights):
    """The MoE layer of the whole model, before any parallelism."""

    experts: Annotated[int, Field(ge=1, le=4096)]
    """Routed experts. Shared experts do not count."""
    top_k: Annotated[int, Field(ge=1, le=256)]
    """Experts that each token is sent to."""
    hidden: Width
    """Width of an expert's input and output."""
    intermediate: Width
    """Inner width of one expert."""
    gated: bool = True
    """Whether an expert has a gate projection beside its up projection."""
    activation: Activation = "silu"
    clamped: bool = False
    """Whether a gated silu has a limit, as with swiglu_limit in a config."""
    bias: bool = False
    min_rank_width: Width | None = None
    """For a model whose code pads each rank's width up to this."""
    pads_experts: bool = False
    """For a model whose code adds experts until all ranks have equally many."""
    shared_experts: Annotated[int, Field(ge=0, le=8)] = 0
    """For SGLang: shared experts that it serves as further routed ones."""
    shared_fusion: Literal["tensor", "always"] = "tensor"
    """Whether it does so only without expert parallelism, or always."""
    joined_lora: bool = False
    """For a model whose adapters span the gate and up projections together, as gpt-oss's do."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.top_k > self.experts:
            raise ValueError(f"top-k {self.top_k} is more than the {self.experts} experts")
        if not self.gated and self.activation in ("swigluoai", "situ"):
            raise ValueError(f"the activation {self.activation} needs a gate")
        if self.clamped and not (self.gated and self.activation == "silu"):
            raise ValueError("only a gated silu can be clamped")
        if self.gated and self.activation == "relu2":
            raise ValueError("the activation relu2 has no gate")
        return self
