"""Lets the up and down projections' configs part, where the engine takes any pair of one height.

The two times add up. So each step moves either config by itself, and pairs the best of each.
"""

from collections.abc import Iterator, Mapping
from itertools import product

from moetune._kernel.config import Config
from moetune._kernel.setup import DownFile
from moetune._kernel.shape import Shape
from moetune._search.refine.down_projection import AXES
from moetune._search.refine.neighbours import neighbours
from moetune._search.space import depths
from moetune._search.timings import Findings, Trial


def apart_trials(
    findings: Findings, file: DownFile, shape: Shape, floors: Mapping[int, float]
) -> list[Trial]:
    """The next step. Some of it may be timed already."""
    trials = []
    for tokens in file.tokens:
        ranking = findings.ranking(tokens)
        if not ranking or findings.at_floor(tokens, floors):
            continue
        alike = [config for config in ranking if config.block_m == ranking[0].block_m]
        ups = list(dict.fromkeys(config.with_down(None) for config in alike))[:2]
        downs = list(dict.fromkeys(file.served(config, tokens) for config in alike))[:2]
        pairs = [*product(ups, downs), (ups[0], ups[0])]
        pairs += [(up, downs[0]) for up in _moves(ups[0], file, shape.block_shape)]
        down_block = shape.down_block_shape or shape.block_shape
        pairs += [(ups[0], down) for down in _moves(downs[0], file, down_block)]
        trials += [(_joined(up, down, file, tokens), tokens) for up, down in pairs]
    return trials


def _moves(config: Config, file: DownFile, block: tuple[int, int] | None) -> Iterator[Config]:
    yield from neighbours(config, AXES | {"BLOCK_SIZE_K": depths(block[1] if block else None)})
    yield from (config._replace(extra=e) for e in ((), *file.toggles) if e != config.extra)


def _joined(up: Config, down: Config, file: DownFile, tokens: int) -> Config:
    """In one spelling, so that no pair is timed twice."""
    return up if file.served(up, tokens) == down else up.with_down(down)
