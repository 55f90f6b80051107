"""Finds the shapes that a model needs tuned. It needs no GPU and no engine."""

import os
from typing import NamedTuple

from moetune._base.errors import MoetuneError, NothingToTuneError
from moetune._base.schema import explained
from moetune._formats.engine import Feature
from moetune._formats.engines import ENGINES, EngineName, titles_with
from moetune._kernel.layer import Parallelism
from moetune._kernel.serving import Overrides
from moetune._kernel.shape import Shape
from moetune._planning.fields import family_of
from moetune._planning.layers import read_model
from moetune._planning.server_args import ServerArgs
from moetune._planning.sharding import shard
from moetune._planning.source import Description, describe


class Choices(NamedTuple):
    """How a model is served, in the terms of the command line."""

    tp: int = 1
    dp: int = 1
    pcp: int = 1
    ep: bool = False
    ep_size: int | None = None
    redundant_experts: int = 0
    revision: str | None = None
    dtype: str = "auto"
    quantization: str = "auto"
    fuse_shared_experts: bool | None = None


class Estimate(NamedTuple):
    shapes: list[Shape]
    doubts: tuple[str, ...]  # sentences that say where they may be wrong
    family: str  # the model's type


def plan(
    model: str | os.PathLike[str],
    *,
    tp: int = 1,
    dp: int = 1,
    ep: bool = False,
    redundant_experts: int = 0,
    revision: str | None = None,
    dtype: str = "auto",
    quantization: str = "auto",
    engine: str = "vllm",
    fuse_shared_experts: bool | None = None,
    lora: bool = False,
    pcp: int = 1,
    ep_size: int | None = None,
) -> list[Shape]:
    """Return the per-rank shapes of a hub model, a folder or a config.json, one for each file."""
    layout = tp, dp, pcp, ep, ep_size, redundant_experts
    choices = Choices(*layout, revision, dtype, quantization, fuse_shared_experts)
    return estimate(os.fspath(model), engine, choices, lora=lora).shapes


def estimate(model: str, engine: str, choices: Choices, *, lora: bool) -> Estimate:
    if engine not in list(EngineName):
        raise MoetuneError(f"The engine is {' or '.join(EngineName)}, not {engine[:40]!r}.")
    fusion = Feature.SHARED_EXPERT_FUSION
    if choices.fuse_shared_experts is not None and fusion not in ENGINES[engine].features:
        raise MoetuneError(f"Only {titles_with(fusion)} fuses shared experts: set --engine.")
    with explained("Bad option"):
        parallelism = Parallelism(
            tensor=choices.tp,
            data=choices.dp,
            prefill_context=choices.pcp,
            expert=choices.ep,
            expert_size=choices.ep_size,
            redundant_experts=choices.redundant_experts,
        )
        overrides = Overrides.model_validate(choices._asdict())
    description = describe(model, choices.revision)
    try:
        layers, doubts = read_model(description, overrides, model)
    except NothingToTuneError as error:
        if lora:
            raise MoetuneError(f"{error} For its LoRA kernels, add --quantization none.") from None
        raise
    shapes = shard(layers, [parallelism], EngineName(engine), lora=lora)
    return Estimate(shapes, doubts, family_of(description.config))


def estimate_server(model: Description, name: str, args: ServerArgs, *, lora: bool) -> Estimate:
    """Plan a server whose parallelism is known. Messages call its model `name`."""
    parallelism = args.parallelism()
    assert parallelism is not None
    layers, doubts = read_model(model, args.overrides(), name, args.layer_flags)
    shapes = shard(layers, [parallelism], EngineName(args.engine), lora=lora)
    return Estimate(shapes, doubts, family_of(model.config))
