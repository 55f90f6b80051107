"""A short walk from the leaders to smaller blocks than the space's: lower tiles, and one warp.

Where experts get few rows, a block is mostly padding and waiting. More small ones run at once,
so that the best width and depth change too.
"""

from collections.abc import Mapping, Sequence

from moetune._kernel.config import KEYS, MMA_ROWS, Config
from moetune._kernel.shape import Shape
from moetune._search.refine.neighbours import (
    DEEPER_FOR_STAGES,
    WIDER_WITH_WARPS,
    neighbours,
    singles,
)
from moetune._search.space import rows_per_expert
from moetune._search.timings import Findings, Trial

STEPS = 3
_LOWERED = 3
_ONE_WARP_WIDTH = 32
_CLEAR_LEAD = 1.01  # Less is within the noise of a rough timing, and not worth more compiling.
_MOVES = (
    *singles(("BLOCK_SIZE_N", "num_warps", "num_stages")),
    WIDER_WITH_WARPS,
    DEEPER_FOR_STAGES,
)


class SmallBlocks:
    def __init__(
        self, shape: Shape, space: Sequence[Config], lowest: int, floors: Mapping[int, float]
    ) -> None:
        self._shape, self._space = shape, frozenset(space)
        self._lowest, self._floors = lowest, floors
        columns = zip(*(config[:6] for config in space), strict=True)
        self._axes = {key: sorted(set(each)) for key, each in zip(KEYS, columns, strict=True)}
        self._axes["num_warps"] = sorted({1, *self._axes["num_warps"]})

    def trials(self, findings: Findings, step: int) -> list[Trial]:
        """The first step only shrinks. Some of a step may be timed already."""
        rankings = {
            tokens: ranking
            for tokens in findings.times
            if not findings.at_floor(tokens, self._floors)
            if (ranking := list(filter(self._allowed, findings.ranking(tokens))))
        }
        trials, few_rows = [], {}
        for tokens, ranking in rankings.items():
            if tokens <= self._lowest:
                trials += [(config, tokens) for config in self._at_fewest(ranking, step)]
            elif ranking[0].block_m <= MMA_ROWS:
                few_rows[tokens] = ranking
        if step:
            trials += self._onwards(few_rows, findings)
        else:
            trials += [(c, n) for n, each in few_rows.items() for c in self._shrunk(each[0], n)]
        return [(config, tokens) for config, tokens in trials if self._allowed(config)]

    def _at_fewest(self, ranking: Sequence[Config], step: int) -> list[Config]:
        """No expert gets more rows than there are tokens, so the lowest tile always holds them."""
        lowered = [config._replace(block_m=self._lowest) for config in ranking[:_LOWERED]]
        if step:
            return [*lowered, *neighbours(ranking[0], self._axes, _MOVES)]
        return [*lowered, _with_one_warp(lowered[0]), _with_one_warp(ranking[0])]

    def _shrunk(self, leader: Config, tokens: int) -> list[Config]:
        # With a tile or two for each expert, groups hardly matter. One size shares the builds.
        lowered = leader._replace(block_m=self._height(tokens), group_m=1)
        narrow = [_with_one_warp(lowered), _with_one_warp(leader._replace(group_m=1))]
        return [lowered, *narrow] if lowered.block_m < leader.block_m else narrow

    def _onwards(self, rankings: Mapping[int, Sequence[Config]], findings: Findings) -> list[Trial]:
        """From each small block that leads clearly. It is also tried at the other token counts."""
        trials = []
        for tokens, (leader, *others) in rankings.items():
            times = findings.times[tokens]
            usual = [times[config] for config in others if not _is_small(config)]
            if _is_small(leader) and usual and usual[0] >= times[leader] * _CLEAR_LEAD:
                trials += [(config, tokens) for config in neighbours(leader, self._axes, _MOVES)]
                trials += [(leader, n) for n in rankings if leader.block_m >= self._height(n)]
        return trials

    def _height(self, tokens: int) -> int:
        """Half a tile will do if it holds twice the average, which popular experts exceed."""
        half = MMA_ROWS // 2
        return half if 2 * rows_per_expert(self._shape, tokens) <= half else MMA_ROWS

    def _allowed(self, config: Config) -> bool:
        grown = config._replace(block_m=max(config.block_m, MMA_ROWS), warps=max(config.warps, 2))
        return grown in self._space


def _with_one_warp(config: Config) -> Config:
    return config._replace(block_n=min(config.block_n, _ONE_WARP_WIDTH), warps=1)


def _is_small(config: Config) -> bool:
    return config.block_m < MMA_ROWS or config.warps == 1
