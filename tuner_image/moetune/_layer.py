"""A model's whole MoE layer, and how a server divides it among its GPUs."""

import math
from collections.abc import Iterable
from dataclasses import fields, replace
from typing import Annotated, Self

from pydantic import Field, model_validator

from moetune._engines.vllm.files import file_name
from moetune._errors import MoetuneError
from moetune._schema import Resource
from moetune._shape import Activation, Dtype, QuantMethod, Shape

Width = Annotated[int, Field(ge=1, le=131_072)]
Ranks = Annotated[int, Field(ge=1, le=1024)]
_FINEST = 32  # of blocks and groups


class Parallelism(Resource):
    """One way in which the model is served."""

    tensor: Ranks = 1
    """The server's --tensor-parallel-size."""
    data: Ranks = 1
    """The server's --data-parallel-size."""
    expert: bool = False
    """Whether the server has --enable-expert-parallel."""
    redundant_experts: Annotated[int, Field(ge=0, le=1024)] = 0
    """The copies of experts that load balancing (EPLB) adds."""

    @property
    def ranks(self) -> int:
        return self.tensor * self.data

    def __str__(self) -> str:
        return f"TP {self.tensor}" + (f" x DP {self.data}" if self.data > 1 else "")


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
    quant_method: QuantMethod | None = None
    """The checkpoint's quant_method, where that decides the backend."""

    @model_validator(mode="after")
    def _scales_fit_the_type(self) -> Self:
        if self.block_shape and self.dtype != "fp8_w8a8":
            raise ValueError("a block shape needs dtype fp8_w8a8")
        if (self.per_channel or self.static_inputs) and not self.dtype.endswith("a8"):
            raise ValueError("per-channel and static scales need dtype fp8_w8a8 or int8_w8a8")
        if self.dtype == "int8_w8a8" and not self.per_channel:
            raise ValueError("int8_w8a8 is tuned with per-channel scales only")
        if sum(map(bool, (self.block_shape, self.per_channel, self.static_inputs))) > 1:
            raise ValueError("block, per-channel and static scales exclude each other")
        if (self.group_size or self.zero_points) and not self.dtype.endswith("a16"):
            raise ValueError("groups and zero points need dtype int4_w4a16 or int8_w8a16")
        if not self.group_size and (self.dtype == "int4_w4a16" or self.zero_points):
            raise ValueError(f"vLLM's Triton kernel takes {self.dtype} only with a group size")
        sizes = filter(None, (*(self.block_shape or ()), self.group_size))
        if any(size < _FINEST or size & (size - 1) for size in sizes):
            raise ValueError(f"block and group sizes must be powers of two from {_FINEST} up")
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


def shard(layers: Iterable[Layer], ways: Iterable[Parallelism]) -> list[Shape]:
    """One shape for each file that the servers will look up."""
    layers = list(layers)
    by_file: dict[str, Shape] = {}
    for way in ways:
        for layer in layers:
            for shape in _shard(layer, way):
                by_file.setdefault(file_name(shape, ""), shape)
    return list(by_file.values())


def _shard(layer: Layer, way: Parallelism) -> list[Shape]:
    total, width = layer.experts + way.redundant_experts, _width(layer, way)
    counts = {total}
    if way.expert:
        if way.ranks > total:
            raise MoetuneError(f"{way} is more ranks than the model's {total} experts.")
        if way.redundant_experts and total % way.ranks:
            raise MoetuneError(f"{way} does not divide the {total} experts, as balancing needs.")
        total += -total % way.ranks if layer.pads_experts else 0
        counts = {math.ceil(total / way.ranks), total // way.ranks}
    elif way.redundant_experts:
        raise MoetuneError("Redundant experts need expert parallelism.")
    shared = layer.model_dump(by_alias=False, include={field.name for field in fields(Shape)})
    shared |= {
        "intermediate": width,
        "block_shape": _served_block(layer, width, way),
        "group_size": _served_group(layer, width, way),
        "ranks": way.ranks,
    }
    return [
        replace(Shape(**shared), experts=experts, remote_experts=total - experts)
        for experts in sorted(counts, reverse=True)
    ]


def _width(layer: Layer, way: Parallelism) -> int:
    if way.expert:
        return layer.intermediate
    whole = layer.intermediate
    if way.tensor > 1:
        whole = max(whole, (layer.min_rank_width or 0) * way.tensor)
    if whole % way.ranks:
        sizes = ", ".join(str(n) for n in range(1, 17) if layer.intermediate % n == 0)
        raise MoetuneError(
            f"{way} does not divide the experts' intermediate size {layer.intermediate}. "
            f"Sizes that do: {sizes}."
        )
    return whole // way.ranks


def _served_block(layer: Layer, width: int, way: Parallelism) -> tuple[int, int] | None:
    """vLLM cuts blocks finer where a rank's width would split one, and names its file by those."""
    if layer.block_shape is None:
        return None
    rows, columns = layer.block_shape
    if width % rows == 0 and (width == layer.intermediate or width % columns == 0):
        return rows, columns
    finer = _finer(layer, math.gcd(rows, columns), width, way, f"{rows}x{columns} fp8 blocks")
    return finer, finer


def _served_group(layer: Layer, width: int, way: Parallelism) -> int | None:
    size = layer.group_size
    if size is None or width % size == layer.hidden % size == 0:
        return size
    return _finer(layer, size, width, way, f"groups of {size}")


def _finer(layer: Layer, size: int, width: int, way: Parallelism, units: str) -> int:
    finer = math.gcd(size, width, layer.hidden)
    if finer < _FINEST or layer.quant_method == "compressed-tensors":
        raise MoetuneError(
            f"{way} leaves each GPU an intermediate size of {width}, which does not divide into "
            f"this checkpoint's {units}, so vLLM's Triton kernel cannot serve it. "
            "Use fewer ranks, or expert parallelism."
        )
    return finer
