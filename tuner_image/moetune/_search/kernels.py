"""Searches the parameters of the plugin's kernels, by coordinate descent over their parts."""

from collections.abc import Iterator

from moetune._kernel.candidate import Candidate, OnBackend
from moetune._plugin.kernels import KERNELS, Parameters
from moetune._plugin.layer import Layer
from moetune._search.timings import Timings

_ROUNDS, _TIMED_AGAIN = 2, 6
_Batch = list[tuple[Candidate, int]]


def kernel_batches(
    kernel: OnBackend, layer: Layer, timings: Timings[Candidate]
) -> Iterator[_Batch]:
    """Yield the batches that search one kernel's parameters, on one backend's weights."""

    def varied(base: OnBackend, *choices: Parameters) -> OnBackend:
        merged = dict(base.parameters) | {key: n for each in choices for key, n in each.items()}
        return base._replace(parameters=tuple(sorted(merged.items())))

    spaces = {n: parts for n in timings.times if (parts := KERNELS[kernel.kernel].space(layer, n))}
    yield [(varied(kernel, *(part[0] for part in parts)), n) for n, parts in spaces.items()]
    for turn in range(_ROUNDS * max(map(len, spaces.values()), default=0)):
        # A count has no best if the kernel has a fault. Each further try would restart the timer.
        yield [
            (varied(best, choice), n)
            for n, parts in spaces.items()
            for best in [each for each in _ranked(timings, n) if each.kernel == kernel.kernel][:1]
            for choice in parts[turn % len(parts)]
        ]


def best_on(backend: str, earlier: Timings[Candidate]) -> _Batch:
    """Return the best of an earlier search, moved to another backend's weights."""
    best = ((each, n) for n in earlier.times for each in _ranked(earlier, n)[:_TIMED_AGAIN])
    return [(each._replace(backend=backend), n) for each, n in best]


def _ranked(timings: Timings[Candidate], tokens: int) -> list[OnBackend]:
    return [c for c in timings.ranking(tokens) if isinstance(c, OnBackend) and c.kernel]
