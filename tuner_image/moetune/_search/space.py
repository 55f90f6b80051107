"""The configs worth considering for a shape."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import product, starmap

from moetune._kernel.config import KEYS, Config
from moetune._kernel.shape import Shape

# One good tile for each regime, from a few rows for each expert to thousands.
SEEDS = (
    Config(16, 32, 128, 1, 4, 4),
    Config(16, 64, 128, 1, 4, 3),
    Config(16, 128, 128, 1, 4, 3),
    Config(32, 128, 128, 1, 4, 3),
    Config(64, 64, 64, 16, 4, 4),
    Config(64, 128, 128, 1, 4, 3),
    Config(64, 256, 64, 16, 8, 4),
    Config(128, 128, 128, 16, 8, 3),
    Config(128, 256, 64, 16, 8, 4),
)
_TILES = (16, 32, 64, 128, 256)
_WARP = 32


def candidates(
    shape: Shape,
    shared_memory: int | None,
    given: Mapping[str, Sequence[int]] | None = None,
    theirs: Iterable[Config] = (),
) -> list[Config]:
    """A superset of vLLM's own grid, less what cannot run or only repeats another config."""
    block = shape.block_shape
    usual_depths = depths((block[1] if shape.down_block_shape else min(block)) if block else None)
    # Where its own choices go below our lowest tile, this kernel and Triton are known to take it.
    heights = [*_TILES, *(c.block_m for c in theirs if 0 < c.block_m < _TILES[0])]
    usual = (heights, _TILES, usual_depths, (1, 8, 16, 32, 64), (2, 4, 8), (2, 3, 4, 5, 6, 8))
    axes = [
        sorted(set((given or {}).get(key, axis))) for key, axis in zip(KEYS, usual, strict=True)
    ]

    def fits(c: Config) -> bool:
        bits = (c.block_m * shape.input_bits + c.block_n * shape.weight_bits) * c.block_k
        # Above 128 accumulators a thread spills registers; below 2 it has nothing to do.
        sensible = 2 <= c.block_m * c.block_n / (c.warps * _WARP) <= 128
        return sensible and bits / 8 * (c.stages - 1) <= (shared_memory or math.inf)

    return list(filter(fits, starmap(Config, product(*axes))))


def depths(block: int | None) -> tuple[int, ...]:
    """Beyond a quantisation block, vLLM clamps K, and SGLang computes wrong numbers."""
    return tuple(k for k in _TILES[1:] if k <= (block or math.inf))


def rows_per_expert(shape: Shape, tokens: int) -> float:
    return tokens * shape.top_k / shape.routed_experts


def suitable_heights(shape: Shape, tokens: int) -> tuple[float, float]:
    """Generous bounds on BLOCK_SIZE_M: taller tiles are mostly padding, lower ones reread."""
    rows = rows_per_expert(shape, tokens)
    return min(64, rows / 8), max(64, rows * 16)
