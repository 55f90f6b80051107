"""Searches for a separate config for the down projection, to go with each best config.

The engine gives both projections the same BLOCK_SIZE_M. That leaves so few choices that a short
local search is enough.
"""

from collections.abc import Iterator, Mapping
from itertools import product

from moetune._kernel.config import Config
from moetune._kernel.setup import DownFile
from moetune._kernel.shape import Shape
from moetune._search.refine.neighbours import neighbours
from moetune._search.space import block_k_values
from moetune._search.timings import SearchTimings, Trial

_STEPS = 3
_AXES: dict[str, tuple[int, ...]] = {
    "BLOCK_SIZE_N": (32, 64, 128, 256),
    "GROUP_SIZE_M": (1, 64),
    "num_warps": (4, 8),
    "num_stages": (2, 3, 4, 5),
}


def down_projection(
    file: DownFile, shape: Shape, rooflines: Mapping[int, float], timings: SearchTimings
) -> Iterator[list[Trial]]:
    """Search for a `_down` file whose entries are whole configs, as SGLang's are.

    The times of the two projections add up. So each step varies either config by itself, and
    pairs the best two of each.
    """
    down_block = shape.down_block_shape or shape.block_shape
    for _ in range(_STEPS):
        trials = []
        for tokens in file.tokens:
            ranking = timings.ranking(tokens)
            if not ranking or timings.at_roofline(tokens, rooflines):
                continue
            alike = [config for config in ranking if config.block_m == ranking[0].block_m]
            ups = list(dict.fromkeys(config.with_down(None) for config in alike))[:2]
            downs = list(dict.fromkeys(file.served(config, tokens) for config in alike))[:2]
            pairs = [*product(ups, downs), (ups[0], ups[0])]
            pairs += [(up, downs[0]) for up in _neighbours(file, ups[0], shape.block_shape)]
            pairs += [(ups[0], down) for down in _neighbours(file, downs[0], down_block)]
            # Each pair has one spelling, so that none is timed twice.
            trials += [
                (up if file.served(up, tokens) == down else up.with_down(down), tokens)
                for up, down in pairs
            ]
        yield trials


def _neighbours(file: DownFile, config: Config, block: tuple[int, int] | None) -> Iterator[Config]:
    block_k = block_k_values(block[1] if block else None)
    yield from neighbours(config, _AXES | {"BLOCK_SIZE_K": block_k})
    yield from (config._replace(extra=e) for e in ((), *file.toggles) if e != config.extra)
