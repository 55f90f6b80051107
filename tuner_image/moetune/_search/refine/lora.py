"""Searches for the configs of the four LoRA kernels.

Their times add up. So each step tries every kernel's neighbours separately, and the next step
starts from all the improvements together.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence

from moetune._kernel.config import Config, ConfigByTokens
from moetune._kernel.lora_config import KERNELS, LoraConfig, Tile
from moetune._search.refine.neighbours import Axes, neighbours
from moetune._search.timings import SearchTimings, Trial

_BLOCK_M = (16, 32, 64, 128)
_SIZES = (16, 32, 64, 128, 256, 512)
_COMMON = {"num_warps": (2, 4, 8), "num_stages": (2, 3, 4, 5)}
_MAX_TIME_RATIO = 0.995  # A smaller gain is noise, on which the search would never end.


def lora_batches(
    baseline: ConfigByTokens,
    uses_tiles: Collection[int],
    rank: int,
    steps: int,
    timings: SearchTimings,
) -> Iterator[list[Trial]]:
    """Yield the batches of the search. Outside `uses_tiles`, only block_m matters."""
    rank, times = 1 << (rank - 1).bit_length(), timings.times
    trials = [(baseline.at(n)._replace(block_m=m), n) for n in times for m in _BLOCK_M]
    yield trials + [(seed, n) for n in uses_tiles for seed in _seeds(rank)]
    centres: dict[int, Config] = {}
    for _ in range(steps):
        best = {n: next(iter(timings.ranking(n)), baseline.at(n)) for n in uses_tiles}
        moved = {
            n: config
            for n, config in best.items()
            if n not in centres or times[n][config] < times[n][centres[n]] * _MAX_TIME_RATIO
        }
        centres |= moved
        around = {n: list(neighbours(config, _axes(rank))) for n, config in moved.items()}
        yield [(each, n) for n in moved for each in around[n]]
        yield [(_combined(moved[n], around[n], times[n]), n) for n in moved]


def _seeds(rank: int) -> Iterator[Config]:
    """Few programs have work, so the shrink is split along its long sum."""
    expand = Tile(128, min(max(rank, 16), 64), 1, 4, 3)
    for block_k, split in ((256, 1), (256, 4), (128, 8)):
        shrink = Tile(min(rank, 64), block_k, 1, 4, 3, split)
        yield from (LoraConfig(m, (shrink, expand, shrink, expand)).pack() for m in _BLOCK_M[:2])


def _axes(rank: int) -> Axes:
    narrow = tuple(size for size in _SIZES if size <= max(rank, _SIZES[0]))
    shrink = {"block_n": narrow, "block_k": _SIZES[1:], "split_k": (1, 2, 4, 8, 16)}
    expand = {"block_n": _SIZES[1:], "block_k": narrow}
    return {"BLOCK_SIZE_M": _BLOCK_M} | {
        f"{kernel}.{key}": axis
        for kernel, own in zip(KERNELS, [shrink, expand] * 2, strict=True)
        for key, axis in (own | _COMMON).items()
    }


def _combined(centre: Config, around: Sequence[Config], times: Mapping[Config, float]) -> Config:
    better = [each for each in around if times.get(each, times[centre]) < times[centre]]
    better.sort(key=lambda each: -times[each])  # The best is applied last.
    changes = (pair for each in better for pair in each.extra if pair not in centre.extra)
    return centre.with_extra(tuple(changes))
