"""Searches the decode kernel's tiles. Its two launches hardly interact, so each is varied alone."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import product

from moetune._kernel.benchmark import Benchmarker, BenchmarkRequest, Failure
from moetune._kernel.config import Config, ConfigByTokens
from moetune._kernel.decode_config import DecodeConfig, DecodeTile
from moetune._kernel.shape import Shape
from moetune._search.accept.paired import typical
from moetune._search.timings import SearchTimings

# Rows, columns and warps. The first of each suits the most shapes.
_UP = (
    *((2, 2048, 4), (2, 1024, 2), (4, 1024, 4), (4, 2048, 8)),
    *((1, 4096, 4), (8, 512, 2), (4, 512, 2)),
)
_DOWN = (
    *((2, 1024, 4), (4, 1024, 8), (4, 256, 4), (2, 256, 2)),
    *((8, 128, 4), (4, 128, 4), (1, 128, 2), (16, 64, 4)),
)
_REPETITIONS, _COMBINED = 4, 2


def search_decode(
    benchmarker: Benchmarker, shape: Shape, tuned: ConfigByTokens, tokens: Sequence[int]
) -> SearchTimings:
    """Return rough timings of the decode kernel's configs, and of the `tuned` ones beside them."""
    ups, downs = _clipped(_UP, shape.hidden), _clipped(_DOWN, shape.intermediate)
    by_up = {DecodeConfig(up, downs[0]).pack(): up for up in ups}
    by_down = {DecodeConfig(ups[0], down).pack(): down for down in downs}
    timings = SearchTimings.empty(tokens)
    _time(benchmarker, timings, {n: [tuned.at(n), *by_up | by_down] for n in tokens})

    def best(tiles: Mapping[Config, DecodeTile], count: int) -> list[DecodeTile]:
        return [tiles[config] for config in timings.ranking(count) if config in tiles][:_COMBINED]

    pairs = {n: product(best(by_up, n), best(by_down, n)) for n in tokens}
    _time(benchmarker, timings, {n: [DecodeConfig(*p).pack() for p in pairs[n]] for n in tokens})
    return timings


def _clipped(tiles: Iterable[tuple[int, int, int]], width: int) -> list[DecodeTile]:
    widest = 1 << (width - 1).bit_length()
    return list(dict.fromkeys(DecodeTile(r, min(c, widest), warps) for r, c, warps in tiles))


def _time(
    benchmarker: Benchmarker, timings: SearchTimings, configs: Mapping[int, Sequence[Config]]
) -> None:
    requests = [BenchmarkRequest(tuple(own), n, _REPETITIONS) for n, own in configs.items() if own]
    for request, outcome in zip(requests, benchmarker.run(requests), strict=True):
        for config in request.triton_configs:
            if isinstance(timing := outcome[config], Failure):
                timings.dropped[config] = timing.reason
            else:
                timings.times[request.tokens][config] = typical(timing)
