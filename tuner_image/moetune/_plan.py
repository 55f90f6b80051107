"""Which shapes a model needs tuned. Needs no GPU and no engine."""

import os

from pydantic import ValidationError

from moetune._errors import MoetuneError
from moetune._layer import Parallelism, shard
from moetune._models.layers import load_layers
from moetune._schema import explain
from moetune._serving import Overrides
from moetune._shape import Shape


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
) -> list[Shape]:
    """The per-rank shapes of a hub model, a folder or a config.json, one for each file."""
    try:
        way = Parallelism(tensor=tp, data=dp, expert=ep, redundant_experts=redundant_experts)
        overrides = Overrides.model_validate({"dtype": dtype, "quantization": quantization})
    except ValidationError as error:
        raise MoetuneError(f"Bad option {explain(error)}.") from None
    return shard(load_layers(os.fspath(model), revision, overrides), [way])
