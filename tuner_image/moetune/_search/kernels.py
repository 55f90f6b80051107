"""Searches the parameters of the plugin's kernels.

A kernel's launches hardly interact, so each part of its parameters is varied alone, and the best
of each are then combined.
"""

from collections.abc import Iterator, Sequence
from itertools import product

from moetune._kernel.candidate import Candidate, OnBackend
from moetune._plugin.kernels import KERNELS, Family, Parameters
from moetune._plugin.layer import Layer
from moetune._search.timings import Timings

_COMBINED, _TIMED_AGAIN = 2, 6
_Batch = list[tuple[Candidate, int]]


def kernel_batches(
    kernel: OnBackend, layer: Layer, timings: Timings[Candidate]
) -> Iterator[_Batch]:
    """Yield the batches that search one kernel's parameters, on one backend's weights."""

    def varied(family: Family, *choices: Parameters) -> OnBackend:
        """Return the family's likeliest candidate, with these choices in their parts' places."""
        parts = (*(part[0] for part in family), *choices)
        merged = {key: value for each in parts for key, value in each.items()}
        return kernel._replace(parameters=tuple(sorted(merged.items())))

    def best(family: Family, part: Sequence[Parameters], tokens: int) -> list[Parameters]:
        choices = {varied(family, choice): choice for choice in part}
        return [choices[each] for each in timings.ranking(tokens) if each in choices][:_COMBINED]

    families = [(f, n) for n in timings.times for f in KERNELS[kernel.kernel].space(layer, n)]
    yield [(varied(family), n) for family, n in families]
    # If a kernel has a fault, each further candidate would cost a restart of the timer.
    sound = [(family, n) for family, n in families if varied(family) not in timings.dropped]
    yield [(varied(family, each), n) for family, n in sound for part in family for each in part]
    yield [
        (varied(family, *choices), n)
        for family, n in families
        for choices in product(*(best(family, part, n) for part in family))
    ]


def best_on(backend: str, earlier: Timings[Candidate]) -> _Batch:
    """Return the best of an earlier search, moved to another backend's weights."""
    batch: _Batch = []
    for count in earlier.times:
        best = [c for c in earlier.ranking(count) if isinstance(c, OnBackend) and c.kernel]
        batch += [(each._replace(backend=backend), count) for each in best[:_TIMED_AGAIN]]
    return batch
