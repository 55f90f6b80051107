"""Which shapes a model needs tuned. Needs no GPU and no engine."""

import os

from pydantic import ValidationError

from moetune._errors import MoetuneError
from moetune._layer import Parallelism, shard
from moetune._models.layers import load_layers
from moetune._schema import explain
from moetune._shape import Shape


def plan(
    model: str | os.PathLike[str],
    *,
    tp: int = 1,
    dp: int = 1,
    ep: bool = False,
    revision: str | None = None,
) -> list[Shape]:
    """The per-rank shapes of a hub model, a folder or a config.json, one for each file."""
    try:
        way = Parallelism(tensor=tp, data=dp, expert=ep)
    except ValidationError as error:
        raise MoetuneError(f"Bad parallel size for {explain(error)}.") from None
    return shard(load_layers(os.fspath(model), revision), [way])
