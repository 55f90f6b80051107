"""How a server divides a model's MoE layer among its GPUs."""

import math
from collections.abc import Iterable
from dataclasses import fields, replace
from typing import Any

from moetune._base.errors import MoetuneError
from moetune._formats.engines import ENGINES, EngineName
from moetune._kernel.layer import FINEST, Layer, Parallelism
from moetune._kernel.shape import Shape

_SHAPE_FIELDS = {field.name for field in fields(Shape)} - {"shared_experts", "joined_lora"}


def shard(
    layers: Iterable[Layer],
    ways: Iterable[Parallelism],
    engine: EngineName = EngineName.VLLM,
    *,
    lora: bool = False,
) -> list[Shape]:
    """One shape for each file that the servers will look up."""
    layers = list(layers)
    by_file: dict[str, Shape] = {}
    for way in ways:
        for layer in layers:
            for shape in _shard(layer, way, engine):
                served = replace(shape, joined_lora=lora and layer.joined_lora)
                by_file.setdefault(ENGINES[engine].file_name(shape, ""), served)
    return list(by_file.values())


def _shard(layer: Layer, way: Parallelism, engine: EngineName) -> list[Shape]:
    is_vllm = engine is EngineName.VLLM
    if way.data > 1 and not is_vllm:
        raise MoetuneError(
            "SGLang's data parallelism does not divide the experts. Give its --tp-size alone."
        )
    total, width = layer.experts + way.redundant_experts, _width(layer, way, pads=is_vllm)
    counts = {total}
    if way.expert:
        if way.ranks > total:
            raise MoetuneError(f"{way} is more ranks than the model's {total} experts.")
        if total % way.ranks and (way.redundant_experts or not is_vllm):
            who = "balancing" if is_vllm else "SGLang"
            raise MoetuneError(f"{way} does not divide the {total} experts, as {who} needs.")
        total += -total % way.ranks if layer.pads_experts else 0
        counts = {math.ceil(total / way.ranks), total // way.ranks}
    elif way.redundant_experts:
        raise MoetuneError("Redundant experts need expert parallelism.")
    facts = layer.model_dump(by_alias=False, include=_SHAPE_FIELDS)
    facts |= (_vllm_blocks if is_vllm else _sglang_blocks)(layer, width, way)
    fused = 0 if is_vllm else _fused_shared(layer, way)
    facts |= {
        "intermediate": width,
        "group_size": _served_group(layer, width, way, refines=is_vllm),
        "ranks": way.ranks,
        "shared_experts": fused,
        "top_k": layer.top_k + fused,
    }
    return [
        replace(Shape(**facts), experts=experts + fused, remote_experts=total - experts)
        for experts in sorted(counts, reverse=True)
    ]


def _fused_shared(layer: Layer, way: Parallelism) -> int:
    divided = way.expert and way.ranks > 1
    fuses = layer.shared_fusion == "always" or not divided
    return layer.shared_experts if fuses else 0


def _width(layer: Layer, way: Parallelism, *, pads: bool) -> int:
    if way.expert:
        return layer.intermediate
    whole = layer.intermediate
    if pads and way.tensor > 1:
        whole = max(whole, (layer.min_rank_width or 0) * way.tensor)
    if whole % way.ranks:
        sizes = ", ".join(str(n) for n in range(1, 17) if layer.intermediate % n == 0)
        raise MoetuneError(
            f"{way} does not divide the experts' intermediate size {layer.intermediate}. "
            f"Sizes that do: {sizes}."
        )
    return whole // way.ranks


def _splits_blocks(layer: Layer, width: int) -> bool:
    rows, columns = layer.block_shape or (1, 1)
    return bool(width % rows or (width != layer.intermediate and width % columns))


def _vllm_blocks(layer: Layer, width: int, way: Parallelism) -> dict[str, Any]:
    """It cuts blocks finer where a rank's width would split one, and names its file by those."""
    if layer.block_shape is None or not _splits_blocks(layer, width):
        return {}
    finer = math.gcd(*layer.block_shape, width, layer.hidden)
    _check_finer(layer, finer, width, way, "{}x{} fp8 blocks".format(*layer.block_shape))
    return {"block_shape": (finer, finer)}


def _sglang_blocks(layer: Layer, width: int, way: Parallelism) -> dict[str, Any]:
    """It cuts only the side that the ranks divide, and names its file by the up projection's."""
    if layer.block_shape is None or not _splits_blocks(layer, width):
        return {}
    rows, columns = layer.block_shape
    finer = math.gcd(columns, width)
    whole = math.gcd(layer.intermediate, layer.hidden) % math.lcm(rows, columns) == 0
    _check_finer(layer, finer if whole else 0, width, way, f"{rows}x{columns} fp8 blocks")
    return {"block_shape": (math.gcd(rows, width), columns), "down_block_shape": (rows, finer)}


def _served_group(layer: Layer, width: int, way: Parallelism, *, refines: bool) -> int | None:
    size = layer.group_size
    if size is None or width % size == layer.hidden % size == 0:
        return size
    finer = math.gcd(size, width, layer.hidden)
    _check_finer(layer, finer if refines else 0, width, way, f"groups of {size}")
    return finer


def _check_finer(layer: Layer, finer: int, width: int, way: Parallelism, units: str) -> None:
    if finer < FINEST or layer.quant_method == "compressed-tensors":
        raise MoetuneError(
            f"{way} leaves each GPU an intermediate size of {width}, which does not divide into "
            f"this checkpoint's {units}, so the engine's Triton kernel cannot serve it. "
            "Use fewer ranks, or expert parallelism."
        )
