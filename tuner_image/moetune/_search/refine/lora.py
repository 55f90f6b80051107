"""Looks for the four LoRA kernels' configs.

Their times add up. So each step tries every kernel's neighbours by themselves, and the next
starts from all the improvements together.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence

from moetune._kernel.benchmark import Bench
from moetune._kernel.config import Config, neighbours_on
from moetune._kernel.lora_config import LoraConfig, Tile
from moetune._search.pending import Backlog
from moetune._search.timings import Findings, Trial

_HEIGHTS = (16, 32, 64, 128)
_SIZES = (16, 32, 64, 128, 256, 512)
_COMMON = {"num_warps": (2, 4, 8), "num_stages": (2, 3, 4, 5)}
_WORTH_IT = 0.995  # Less of a gain than this is noise, on which the walk would never end.


class LoraSearch:
    def __init__(
        self, bench: Bench, baseline: Mapping[int, Config], tiled: Sequence[int], rank: int
    ) -> None:
        """Only at the token counts in `tiled` does more than the height matter."""
        self.findings = Findings.empty(list(baseline))
        self._baseline, self._tiled = baseline, tiled
        self._backlog = Backlog(bench, self.findings, baseline)
        self._rank = 1 << (rank - 1).bit_length()
        narrow = tuple(size for size in _SIZES if size <= max(self._rank, _SIZES[0]))
        shrink = {"block_n": narrow, "block_k": _SIZES[1:], "split_k": (1, 2, 4, 8, 16)}
        expand = {"block_n": _SIZES[1:], "block_k": narrow}
        self._axes = [shrink | _COMMON, expand | _COMMON] * 2

    def run(self, steps: int, go_on: Callable[[], bool]) -> bool:
        """False if `go_on` ended it."""
        self._time([(config, count) for count, config in self._baseline.items()])
        self._time([(each.pack(), n) for n in self._baseline for each in self._seeds(n)])
        centres: dict[int, Config] = {}
        for _ in range(steps):
            moved = {n: best for n in self._tiled if (best := self._leader(n, centres.get(n)))}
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
        self._backlog.start(trials)
        self._backlog.settle()

    def _seeds(self, tokens: int) -> Iterator[LoraConfig]:
        theirs = LoraConfig.unpack(self._baseline[tokens])
        yield from (theirs._replace(block_m=height) for height in _HEIGHTS)
        if tokens in self._tiled:
            # Few programs have work, so the shrink is split along its long sum.
            expand = Tile(128, min(max(self._rank, 16), 64), 1, 4, 3)
            for depth, split in ((256, 1), (256, 4), (128, 8)):
                shrink = Tile(min(self._rank, 64), depth, 1, 4, 3, split)
                yield from (LoraConfig(m, (shrink, expand, shrink, expand)) for m in _HEIGHTS[:2])

    def _leader(self, tokens: int, centre: Config | None) -> Config | None:
        """None unless it is clearly ahead of `centre`."""
        best = next(iter(self.findings.ranking(tokens)), self._baseline[tokens])
        times = self.findings.times[tokens]
        return best if centre is None or times[best] < times[centre] * _WORTH_IT else None

    def _neighbours(self, centre: LoraConfig) -> Iterator[LoraConfig]:
        yield from (centre._replace(block_m=m) for m in neighbours_on(_HEIGHTS, centre.block_m))
        for index, (tile, axes) in enumerate(zip(centre.tiles, self._axes, strict=True)):
            for key, axis in axes.items():
                for value in neighbours_on(axis, getattr(tile, key)):
                    yield centre.with_tile(index, tile._replace(**{key: value}))

    def _combined(self, tokens: int, centre: Config, around: Sequence[LoraConfig]) -> Config:
        times, old = self.findings.times[tokens], LoraConfig.unpack(centre)
        better = [c for c in around if times.get(c.pack(), times[centre]) < times[centre]]
        new = old
        for config in sorted(better, key=lambda c: -times[c.pack()]):  # The best has the last word.
            for index, (tile, was) in enumerate(zip(config.tiles, old.tiles, strict=True)):
                changes = {k: v for k, v in tile._asdict().items() if v != getattr(was, k)}
                new = new.with_tile(index, new.tiles[index]._replace(**changes))
        return new.pack()
