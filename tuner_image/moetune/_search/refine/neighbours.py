"""The configs that lie one step from another."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from moetune._kernel.config import Config, neighbours_on

Axes = Mapping[str, Sequence[int]]  # ascending values, by key
Move = Mapping[str, int]  # by key: 1 is a step up, and -1 a step down. It is also taken backwards.
# Each keeps a thread's registers or a block's shared memory about as they were.
WIDER_WITH_WARPS: Move = {"BLOCK_SIZE_N": 1, "num_warps": 1}
DEEPER_FOR_STAGES: Move = {"BLOCK_SIZE_K": 1, "num_stages": -1}


def singles(keys: Iterable[str]) -> list[Move]:
    return [{key: 1} for key in keys]


def neighbours(config: Config, axes: Axes, moves: Iterable[Move] = ()) -> Iterator[Config]:
    """Without `moves`, along each axis by itself."""
    settings = config.settings()
    for move in moves or singles(axes):
        for sign in (-1, 1):
            steps = {
                key: value
                for key, way in move.items()
                for value in neighbours_on(axes[key], settings.get(key, 0))
                if (value - settings.get(key, 0)) * way * sign > 0
            }
            if len(steps) == len(move):
                yield Config.from_settings(settings | steps)
