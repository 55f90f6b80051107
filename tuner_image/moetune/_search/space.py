"""Lists the configs that are worth considering for a shape."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import product

from moetune._kernel.config import Config
from moetune._kernel.parameters import KEYS, MMA_ROWS, PARAMETERS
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


def candidates(
    shape: Shape,
    shared_memory: int | None,
    given: Mapping[str, Sequence[int]] | None = None,
    baseline: Iterable[Config] = (),
    warp_size: int = 32,
) -> list[Config]:
    """Return every combination of the parameters' values that can run and is no duplicate.

    `given` replaces the values of some parameters, and may add parameters.
    """
    block = shape.block_shape
    axes: dict[str, Iterable[int]] = {key: PARAMETERS[key].values for key in KEYS}
    # If the baseline has smaller tiles than the table, this kernel and Triton take them.
    axes["BLOCK_SIZE_M"] = [
        *axes["BLOCK_SIZE_M"],
        *(config.block_m for config in baseline if 0 < config.block_m < MMA_ROWS),
    ]
    if block:
        axes["BLOCK_SIZE_K"] = block_k_values(block[1] if shape.down_block_shape else min(block))
    axes |= given or {}
    extra_keys = sorted(axes.keys() - KEYS)
    tiles, extras = (
        list(product(*(sorted(set(axes[key])) for key in keys))) for keys in (KEYS, extra_keys)
    )

    def fits(c: Config) -> bool:
        bits = (c.block_m * shape.input_bits + c.block_n * shape.weight_bits) * c.block_k
        # Above 128 accumulators a thread spills registers; below 2 it has nothing to do.
        sensible = 2 <= c.block_m * c.block_n / (c.warps * warp_size) <= 128
        return sensible and bits / 8 * (c.stages - 1) <= (shared_memory or math.inf)

    return [
        config._replace(extra=tuple(zip(extra_keys, extra, strict=True)))
        for config in filter(fits, (Config._make((*tile, (), ())) for tile in tiles))
        for extra in extras
    ]


def block_k_values(block: int | None) -> tuple[int, ...]:
    """Return the values of BLOCK_SIZE_K up to a quantisation block.

    Beyond it, vLLM clamps the value, and SGLang computes wrong numbers.
    """
    return tuple(k for k in PARAMETERS["BLOCK_SIZE_K"].values if k <= (block or math.inf))


def rows_per_expert(shape: Shape, tokens: int) -> float:
    return tokens * shape.top_k / shape.routed_experts


def block_m_bounds(shape: Shape, tokens: int) -> tuple[float, float]:
    """Return generous bounds on BLOCK_SIZE_M.

    A larger tile is mostly padding, and a smaller one reads the weights too many times.
    """
    rows = rows_per_expert(shape, tokens)
    return min(64, rows / 8), max(64, rows * 16)
