"""Tries each token count's best config at the other token counts.

The surrogate models each token count by itself, so it cannot suggest this.
"""

from collections.abc import Mapping, Sequence

from moetune._kernel.config import Config
from moetune._search.timings import SearchTimings, Trial


class CrossSeeding:
    steps = 1

    def __init__(self, space: Sequence[Config], rooflines: Mapping[int, float]) -> None:
        self._space, self._rooflines = frozenset(space), rooflines

    def trials(self, timings: SearchTimings, step: int) -> list[Trial]:
        """Pair each best config with the token counts whose best has the same BLOCK_SIZE_M."""
        best = timings.best()
        return [
            (config, tokens)
            for config in dict.fromkeys(best.values())
            if config in self._space
            for tokens, own in best.items()
            if config.block_m == own.block_m and not timings.at_roofline(tokens, self._rooflines)
        ]
