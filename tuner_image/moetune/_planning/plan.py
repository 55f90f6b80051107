"""Finds the shapes that a model needs tuned. It needs no GPU and no engine."""

import os

from pydantic import ValidationError

from moetune._base.errors import MoetuneError, NothingToTuneError
from moetune._base.schema import explain
from moetune._formats.engine import Feature
from moetune._formats.engines import ENGINES, EngineName, titles_with
from moetune._kernel.layer import Parallelism
from moetune._kernel.serving import Overrides
from moetune._kernel.shape import Shape
from moetune._planning.layers import load_layers
from moetune._planning.sharding import shard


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
) -> list[Shape]:
    """Return the per-rank shapes of a hub model, a folder or a config.json, one for each file."""
    if engine not in list(EngineName):
        raise MoetuneError(f"The engine is {' or '.join(EngineName)}, not {engine[:40]!r}.")
    fusion = Feature.SHARED_EXPERT_FUSION
    if fuse_shared_experts is not None and fusion not in ENGINES[engine].features:
        raise MoetuneError(f"Only {titles_with(fusion)} fuses shared experts: set --engine.")
    types = {"dtype": dtype, "quantization": quantization}
    try:
        parallelism = Parallelism(
            tensor=tp, data=dp, expert=ep, redundant_experts=redundant_experts
        )
        overrides = Overrides.model_validate(types | {"fuse_shared_experts": fuse_shared_experts})
    except ValidationError as error:
        raise MoetuneError(f"Bad option {explain(error)}.") from None
    try:
        layers = load_layers(os.fspath(model), revision, overrides)
    except NothingToTuneError as error:
        if lora:
            raise MoetuneError(f"{error} For its LoRA kernels, add --quantization none.") from None
        raise
    return shard(layers, [parallelism], EngineName(engine), lora=lora)
