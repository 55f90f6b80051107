"""A short walk from the leaders at the fewest tokens, where lower tiles than the space's can win.

No expert gets more rows than there are tokens. Rows beyond those only take up shared memory, and
without them more blocks run at once, so that the best width and depth change too.
"""

from collections.abc import Mapping, Sequence

from moetune._config import KEYS, MMA_ROWS, Config
from moetune._search.findings import Findings, Trial
from moetune._search.moves import DEEPER_FOR_STAGES, WIDER_WITH_WARPS, neighbours, singles

STEPS = 3
_LOWERED = 3
_MOVES = (
    *singles(("BLOCK_SIZE_N", "num_warps", "num_stages")),
    WIDER_WITH_WARPS,
    DEEPER_FOR_STAGES,
)


class FewTokens:
    def __init__(self, space: Sequence[Config], height: int, floors: Mapping[int, float]) -> None:
        self._space, self._height, self._floors = frozenset(space), height, floors
        columns = zip(*(config[:6] for config in space), strict=True)
        self._axes = {key: sorted(set(each)) for key, each in zip(KEYS, columns, strict=True)}

    def trials(self, findings: Findings, step: int) -> list[Trial]:
        """The first step only lowers. Some of a step may be timed already."""
        trials = []
        for tokens in findings.times:
            if tokens > self._height or findings.at_floor(tokens, self._floors):
                continue
            leaders = list(filter(self._allowed, findings.ranking(tokens)))[:_LOWERED]
            configs = [config._replace(block_m=self._height) for config in leaders]
            if step and leaders:
                configs += neighbours(leaders[0], self._axes, _MOVES)
            trials += [(config, tokens) for config in configs if self._allowed(config)]
        return trials

    def _allowed(self, config: Config) -> bool:
        return config._replace(block_m=max(config.block_m, MMA_ROWS)) in self._space
