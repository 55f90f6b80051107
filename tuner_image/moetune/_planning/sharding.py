"""Divides a model's MoE layer among GPUs as a server does."""

import math
from collections.abc import Iterable
from dataclasses import fields, replace
from typing import Any

from moetune._base.errors import MoetuneError, UnsureError
from moetune._formats.engine import Engine, Feature
from moetune._formats.engines import ENGINES, EngineName, titles_with
from moetune._kernel.layer import FINEST, Layer, Parallelism
from moetune._kernel.shape import Shape

_SHAPE_FIELDS = {field.name for field in fields(Shape)} - {"shared_experts", "joined_lora"}


def shard(
    layers: Iterable[Layer],
    parallelisms: Iterable[Parallelism],
    engine: EngineName = EngineName.VLLM,
    *,
    lora: bool = False,
) -> list[Shape]:
    """Return one shape for each file that the servers will look up."""
    layers = list(layers)
    by_file: dict[str, Shape] = {}
    for parallelism in parallelisms:
        for layer in layers:
            for shape in _shard(layer, parallelism, ENGINES[engine]):
                served = replace(shape, joined_lora=lora and layer.joined_lora)
                by_file.setdefault(ENGINES[engine].file_name(shape, ""), served)
    return list(by_file.values())


def _shard(layer: Layer, parallelism: Parallelism, engine: Engine) -> list[Shape]:
    can, pads = engine.features, Feature.PADDED_WIDTH in engine.features
    _check_layout(parallelism, engine)
    if layer.dtype == "int8_w8a8" and layer.block_shape and Feature.INT8_BLOCKS not in can:
        raise UnsureError(f"{engine.title} has no kernel for int8 weights in blocks.")
    total, groups = layer.experts + parallelism.redundant_experts, parallelism.expert_ranks
    width, counts = _width(layer, parallelism, pads=pads), {total}
    if parallelism.expert or groups > 1:
        if groups > total:
            raise MoetuneError(f"{parallelism} is more ranks than the model's {total} experts.")
        uneven = Feature.UNEVEN_EXPERTS in can
        if total % groups and (parallelism.redundant_experts or not uneven):
            who = "balancing" if uneven else engine.title
            raise MoetuneError(
                f"{parallelism} does not divide the {total} experts, as {who} needs."
            )
        total += -total % groups if layer.pads_experts else 0
        counts = {math.ceil(total / groups), total // groups}
    elif parallelism.redundant_experts:
        raise MoetuneError("Redundant experts need expert parallelism.")
    if layer.pads_to_blocks and layer.block_shape and pads:
        block = layer.block_shape[0]
        width += -width % block
        layer = layer.model_copy(update={"hidden": layer.hidden + -layer.hidden % block})
    facts = layer.model_dump(by_alias=False, include=_SHAPE_FIELDS)
    facts |= _refined_blocks(layer, width, parallelism, engine)
    is_fused = layer.shared_fusion == "always" or groups == 1
    fused = layer.shared_experts if is_fused and Feature.SHARED_EXPERT_FUSION in can else 0
    facts |= {
        "intermediate": width,
        "group_size": _served_group(layer, width, parallelism, refines=Feature.FINER_GROUPS in can),
        "ranks": parallelism.ranks,
        "shared_experts": fused,
        "top_k": layer.top_k + fused,
    }
    return [
        replace(Shape(**facts), experts=experts + fused, remote_experts=total - experts)
        for experts in sorted(counts, reverse=True)
    ]


def _check_layout(parallelism: Parallelism, engine: Engine) -> None:
    if parallelism.ranks > parallelism.tensor and Feature.DATA_PARALLELISM not in engine.features:
        raise MoetuneError(
            f"{engine.title}'s data parallelism does not divide the experts. "
            "Give its --tp-size alone."
        )
    groups, partial = parallelism.expert_ranks, Feature.PARTIAL_EXPERT_PARALLELISM
    if parallelism.ranks % groups:
        raise MoetuneError(f"An expert-parallel size of {groups} does not divide {parallelism}.")
    if groups not in (1, parallelism.ranks) and partial not in engine.features:
        raise MoetuneError(
            f"{engine.title} divides the experts among all ranks or none. "
            f"A smaller expert-parallel size is for {titles_with(partial)}."
        )


def _width(layer: Layer, parallelism: Parallelism, *, pads: bool) -> int:
    if (parts := parallelism.ranks // parallelism.expert_ranks) == 1:
        return layer.intermediate
    whole = layer.intermediate
    if pads and parallelism.tensor > 1:
        whole = max(whole, (layer.min_rank_width or 0) * parallelism.tensor)
    if whole % parts:
        sizes = ", ".join(str(n) for n in range(1, 17) if layer.intermediate % n == 0)
        raise MoetuneError(
            f"{parallelism} does not divide the experts' intermediate size {layer.intermediate}. "
            f"Sizes that do: {sizes}."
        )
    return whole // parts


def _refined_blocks(
    layer: Layer, width: int, parallelism: Parallelism, engine: Engine
) -> dict[str, Any]:
    """Return the shape's finer fp8 blocks, if a rank's width would split the checkpoint's."""
    rows, columns = layer.block_shape or (1, 1)
    if not (width % rows or (width != layer.intermediate and width % columns)):
        return {}
    blocks = engine.refine_blocks((rows, columns), width, layer.intermediate, layer.hidden)
    _check_finer(layer, blocks.finest, width, parallelism, f"{rows}x{columns} fp8 blocks")
    return {"block_shape": blocks.up, "down_block_shape": blocks.down}


def _served_group(
    layer: Layer, width: int, parallelism: Parallelism, *, refines: bool
) -> int | None:
    size = layer.group_size
    if size is None or width % size == layer.hidden % size == 0:
        return size
    finer = math.gcd(size, width, layer.hidden)
    _check_finer(layer, finer if refines else 0, width, parallelism, f"groups of {size}")
    return finer


def _check_finer(
    layer: Layer, finer: int, width: int, parallelism: Parallelism, units: str
) -> None:
    if finer < FINEST or layer.quant_method == "compressed-tensors":
        raise UnsureError(
            f"{parallelism} leaves each GPU an intermediate size of {width}, which does not "
            f"divide into this checkpoint's {units}, so the engine's Triton kernel cannot serve "
            "it. Use fewer ranks, or expert parallelism."
        )
