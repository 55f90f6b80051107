"""Searches from the best configs for smaller blocks than the space has: fewer rows, and one warp.

Where experts get few rows, a block is mostly padding and waiting. More small blocks run at once, so
the best BLOCK_SIZE_N and BLOCK_SIZE_K change too.
"""

from collections.abc import Iterator, Mapping, Sequence

from moetune._kernel.config import Config
from moetune._kernel.parameters import KEYS, MIN_BLOCK_M, MMA_ROWS
from moetune._kernel.shape import Shape
from moetune._search.refine.neighbours import Step, neighbours
from moetune._search.space import rows_per_expert
from moetune._search.timings import SearchTimings, Trial

_SHRUNK = 3  # how many of the best configs get the smallest tile
_ONE_WARP_BLOCK_N = 32
_MIN_SPEEDUP = 1.01  # Less is within the noise of a rough timing, and not worth more compiling.
_STEPS: Sequence[Step] = (
    *({key: 1} for key in ("BLOCK_SIZE_N", "num_warps", "num_stages")),
    # Each keeps a thread's registers or a block's shared memory about as they were.
    {"BLOCK_SIZE_N": 1, "num_warps": 1},
    {"BLOCK_SIZE_K": 1, "num_stages": -1},
)


class SmallTiles:
    def __init__(
        self, shape: Shape, space: Sequence[Config], rooflines: Mapping[int, float]
    ) -> None:
        self._shape, self._space, self._rooflines = shape, frozenset(space), rooflines
        columns = zip(*(config[:6] for config in space), strict=True)
        self._axes = {key: sorted(set(each)) for key, each in zip(KEYS, columns, strict=True)}
        self._axes["num_warps"] = sorted({1, *self._axes["num_warps"]})

    def batches(self, timings: SearchTimings) -> Iterator[list[Trial]]:
        """Shrink the best configs in the first step, and search around them in two more."""
        return (self._trials(timings, step) for step in range(3))

    def _trials(self, timings: SearchTimings, step: int) -> list[Trial]:
        rankings = {
            tokens: ranking
            for tokens in timings.times
            if not timings.at_roofline(tokens, self._rooflines)
            if (ranking := list(filter(self._allowed, timings.ranking(tokens))))
        }
        trials, few_rows = [], {}
        for tokens, ranking in rankings.items():
            if tokens <= MIN_BLOCK_M:
                trials += [(config, tokens) for config in self._at_fewest_tokens(ranking, step)]
            elif ranking[0].block_m <= MMA_ROWS:
                few_rows[tokens] = ranking
        if step:
            trials += self._from_small_winners(few_rows, timings)
        else:
            trials += [(c, n) for n, each in few_rows.items() for c in self._shrunk(each[0], n)]
        return [(config, tokens) for config, tokens in trials if self._allowed(config)]

    def _at_fewest_tokens(self, ranking: Sequence[Config], step: int) -> list[Config]:
        """Return configs with the smallest tile, which holds all of an expert's rows here."""
        shrunk = [config._replace(block_m=MIN_BLOCK_M) for config in ranking[:_SHRUNK]]
        if step:
            return [*shrunk, *neighbours(ranking[0], self._axes, _STEPS)]
        return [*shrunk, _with_one_warp(shrunk[0]), _with_one_warp(ranking[0])]

    def _shrunk(self, best: Config, tokens: int) -> list[Config]:
        # With a tile or two for each expert, groups hardly matter. One size shares the builds.
        shrunk = best._replace(block_m=self._block_m(tokens), group_m=1)
        narrow = [_with_one_warp(shrunk), _with_one_warp(best._replace(group_m=1))]
        return [shrunk, *narrow] if shrunk.block_m < best.block_m else narrow

    def _from_small_winners(
        self, rankings: Mapping[int, Sequence[Config]], timings: SearchTimings
    ) -> list[Trial]:
        """Try the neighbours of each clear small winner, and try it at the other token counts."""
        trials = []
        for tokens, (best, *others) in rankings.items():
            times = timings.times[tokens]
            usual = [times[config] for config in others if not _is_small(config)]
            if _is_small(best) and usual and usual[0] >= times[best] * _MIN_SPEEDUP:
                trials += [(config, tokens) for config in neighbours(best, self._axes, _STEPS)]
                trials += [(best, n) for n in rankings if best.block_m >= self._block_m(n)]
        return trials

    def _block_m(self, tokens: int) -> int:
        """Return half a tile if it holds twice the mean rows, which popular experts get."""
        half = MMA_ROWS // 2
        return half if 2 * rows_per_expert(self._shape, tokens) <= half else MMA_ROWS

    def _allowed(self, config: Config) -> bool:
        grown = config._replace(block_m=max(config.block_m, MMA_ROWS), warps=max(config.warps, 2))
        return grown in self._space


def _with_one_warp(config: Config) -> Config:
    return config._replace(block_n=min(config.block_n, _ONE_WARP_BLOCK_N), warps=1)


def _is_small(config: Config) -> bool:
    return config.block_m < MMA_ROWS or config.warps == 1
