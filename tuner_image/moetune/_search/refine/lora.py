"""Searches for the configs of the four LoRA kernels.

Their times add up. So each step tries every kernel's neighbours separately, and the next step
starts from all the improvements together.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence

from moetune._kernel.benchmark import Benchmarker
from moetune._kernel.config import Config, neighbours_on
from moetune._kernel.lora_config import LoraConfig, Tile
from moetune._search.pending import PendingBatches
from moetune._search.timings import SearchTimings, Trial

_BLOCK_M = (16, 32, 64, 128)
_SIZES = (16, 32, 64, 128, 256, 512)
_COMMON = {"num_warps": (2, 4, 8), "num_stages": (2, 3, 4, 5)}
_MAX_TIME_RATIO = 0.995  # A smaller gain is noise, on which the search would never end.


class LoraSearch:
    def __init__(
        self,
        benchmarker: Benchmarker,
        baseline: Mapping[int, Config],
        uses_tiles: Sequence[int],
        rank: int,
    ) -> None:
        """At token counts outside `uses_tiles`, only block_m matters."""
        self.timings = SearchTimings.empty(list(baseline))
        self._baseline, self._uses_tiles = baseline, uses_tiles
        self._pending = PendingBatches(benchmarker, self.timings, baseline)
        self._rank = 1 << (rank - 1).bit_length()
        narrow = tuple(size for size in _SIZES if size <= max(self._rank, _SIZES[0]))
        shrink = {"block_n": narrow, "block_k": _SIZES[1:], "split_k": (1, 2, 4, 8, 16)}
        expand = {"block_n": _SIZES[1:], "block_k": narrow}
        self._axes = [shrink | _COMMON, expand | _COMMON] * 2

    def run(self, steps: int, go_on: Callable[[], bool]) -> bool:
        """Search for up to `steps` steps. Return False if `go_on` stopped that."""
        self._time([(config, count) for count, config in self._baseline.items()])
        self._time([(each.pack(), n) for n in self._baseline for each in self._seeds(n)])
        centres: dict[int, Config] = {}
        for _ in range(steps):
            moved = {n: best for n in self._uses_tiles if (best := self._best(n, centres.get(n)))}
            if not moved:
                break
            if not go_on():
                return False
            centres |= moved
            around = {n: list(self._neighbours(LoraConfig.unpack(c))) for n, c in moved.items()}
            self._time([(each.pack(), n) for n, configs in around.items() for each in configs])
            self._time([(self._combined(n, moved[n], around[n]), n) for n in moved])
        return True

    def _time(self, trials: Sequence[Trial]) -> None:
        self._pending.start(trials)
        self._pending.drain()

    def _seeds(self, tokens: int) -> Iterator[LoraConfig]:
        baseline = LoraConfig.unpack(self._baseline[tokens])
        yield from (baseline._replace(block_m=m) for m in _BLOCK_M)
        if tokens in self._uses_tiles:
            # Few programs have work, so the shrink is split along its long sum.
            expand = Tile(128, min(max(self._rank, 16), 64), 1, 4, 3)
            for block_k, split in ((256, 1), (256, 4), (128, 8)):
                shrink = Tile(min(self._rank, 64), block_k, 1, 4, 3, split)
                yield from (LoraConfig(m, (shrink, expand, shrink, expand)) for m in _BLOCK_M[:2])

    def _best(self, tokens: int, centre: Config | None) -> Config | None:
        """Return the best config, or None if it is not clearly faster than `centre`."""
        best = next(iter(self.timings.ranking(tokens)), self._baseline[tokens])
        times = self.timings.times[tokens]
        return best if centre is None or times[best] < times[centre] * _MAX_TIME_RATIO else None

    def _neighbours(self, centre: LoraConfig) -> Iterator[LoraConfig]:
        yield from (centre._replace(block_m=m) for m in neighbours_on(_BLOCK_M, centre.block_m))
        for index, (tile, axes) in enumerate(zip(centre.tiles, self._axes, strict=True)):
            for key, axis in axes.items():
                for value in neighbours_on(axis, getattr(tile, key)):
                    yield centre.with_tile(index, tile._replace(**{key: value}))

    def _combined(self, tokens: int, centre: Config, around: Sequence[LoraConfig]) -> Config:
        times, old = self.timings.times[tokens], LoraConfig.unpack(centre)
        better = [c for c in around if times.get(c.pack(), times[centre]) < times[centre]]
        new = old
        for config in sorted(better, key=lambda c: -times[c.pack()]):  # The best is applied last.
            for index, (tile, was) in enumerate(zip(config.tiles, old.tiles, strict=True)):
                changes = {k: v for k, v in tile._asdict().items() if v != getattr(was, k)}
                new = new.with_tile(index, new.tiles[index]._replace(**changes))
        return new.pack()
