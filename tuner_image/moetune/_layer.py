"""A model's whole MoE layer, and how a server divides it among its GPUs."""

import math
from collections.abc import Iterable
from typing import Annotated, Self

from pydantic import Field, model_validator

from moetune._engines.vllm.files import file_name
from moetune._errors import MoetuneError
from moetune._schema import Resource
from moetune._shape import Activation, Dtype, QuantMethod, Shape

Width = Annotated[int, Field(strict=True, ge=1, le=131_072)]
Ranks = Annotated[int, Field(ge=1, le=1024)]
_FINEST_BLOCK = 32


class Parallelism(Resource):
    """One way in which the model is served."""

    tensor: Ranks = 1
    """The server's --tensor-parallel-size."""
    data: Ranks = 1
    """The server's --data-parallel-size."""
    expert: bool = False
    """Whether the server has --enable-expert-parallel."""

    @property
    def ranks(self) -> int:
        return self.tensor * self.data

    def __str__(self) -> str:
        return f"TP {self.tensor}" + (f" x DP {self.data}" if self.data > 1 else "")


class Layer(Resource):
    """The MoE layer of the whole model, before any parallelism."""

    experts: Annotated[int, Field(strict=True, ge=1, le=4096)]
    """Routed experts. Shared experts do not count."""
    top_k: Annotated[int, Field(strict=True, ge=1, le=256)]
    """Experts that each token is sent to."""
    hidden: Width
    """Width of an expert's input and output."""
    intermediate: Width
    """Inner width of one expert."""
    gated: bool = True
    """Whether an expert has a gate projection beside its up projection."""
    activation: Activation = "silu"
    dtype: Dtype = "bfloat16"
    """Type of the experts' weights."""
    block_shape: Annotated[tuple[Width, ...], Field(min_length=2, max_length=2)] | None = None
    """The checkpoint's quantisation block, such as [128, 128]. Needed for fp8_w8a8."""
    quant_method: QuantMethod | None = None
    """The checkpoint's quant_method, which decides the backend. The default is fp8."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.top_k > self.experts:
            raise ValueError(f"top-k {self.top_k} is more than the {self.experts} experts")
        if (self.dtype == "fp8_w8a8") != (self.block_shape is not None):
            raise ValueError("dtype fp8_w8a8 and a block shape go together")
        if any(size < _FINEST_BLOCK or size & (size - 1) for size in self.block_shape or ()):
            raise ValueError(f"block sizes must be powers of two from {_FINEST_BLOCK} up")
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
    if way.expert:
        if way.ranks > layer.experts:
            raise MoetuneError(f"{way} is more ranks than the model's {layer.experts} experts.")
        width = layer.intermediate
        counts = {math.ceil(layer.experts / way.ranks), layer.experts // way.ranks}
    else:
        width, rest = divmod(layer.intermediate, way.ranks)
        if rest:
            sizes = ", ".join(str(n) for n in range(1, 17) if layer.intermediate % n == 0)
            raise MoetuneError(
                f"{way} does not divide the experts' intermediate size {layer.intermediate}. "
                f"Sizes that do: {sizes}."
            )
        counts = {layer.experts}
    return [
        Shape(
            experts=experts,
            top_k=layer.top_k,
            hidden=layer.hidden,
            intermediate=width,
            gated=layer.gated,
            activation=layer.activation,
            dtype=layer.dtype,
            block_shape=_served_block(layer, width, way),
            quant_method=(layer.quant_method or "fp8") if layer.block_shape else None,
            ranks=way.ranks,
            remote_experts=layer.experts - experts,
        )
        for experts in sorted(counts, reverse=True)
    ]


def _served_block(layer: Layer, width: int, way: Parallelism) -> tuple[int, int] | None:
    """vLLM cuts blocks finer where a rank's width would split one, and names its file by those."""
    if layer.block_shape is None:
        return None
    rows, columns = layer.block_shape
    if width % rows == 0 and (width == layer.intermediate or width % columns == 0):
        return rows, columns
    finer = math.gcd(rows, columns, width, layer.hidden)
    if finer < _FINEST_BLOCK or layer.quant_method == "compressed-tensors":
        raise MoetuneError(
            f"{way} leaves each GPU an intermediate size of {width}, which does not divide into "
            f"this checkpoint's {rows}x{columns} fp8 blocks, so vLLM's Triton kernel cannot "
            "serve it. Use fewer ranks, or expert parallelism."
        )
    return finer, finer
