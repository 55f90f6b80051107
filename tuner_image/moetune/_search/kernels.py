"""Searches the parameters of the plugin's kernels.

A kernel's launches hardly interact, so each part of its parameters is varied alone, and the best
of each are then combined.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import product

from moetune._kernel.benchmark import Benchmarker
from moetune._kernel.candidate import Candidate, OnBackend
from moetune._plugin.kernels import KERNELS, Family, Parameters
from moetune._plugin.layer import Layer
from moetune._search.pending import PendingBatches
from moetune._search.timings import Timings

_COMBINED, _TIMED_AGAIN = 2, 6


def search_kernels(
    benchmarker: Benchmarker,
    backend: str,
    layer: Layer,
    names: Iterable[str],
    baseline: Mapping[int, Candidate],
    timings: Timings[Candidate],
    go_on: Callable[[], bool],
) -> bool:
    """Add the kernels' rough timings, on this backend's weights. Return whether it has ended."""
    pending = PendingBatches(benchmarker, timings, baseline)
    pending.start((candidate, count) for count, candidate in baseline.items())
    for name in names:
        families = [(n, family) for n in baseline for family in KERNELS[name].space(layer, n)]
        for step in (_likeliest, _each_alone, _best_together):
            if not go_on():
                pending.drain()
                return False
            kernel = OnBackend(backend, name)
            pending.start((each, n) for n, f in families for each in step(kernel, f, timings, n))
            pending.drain()
    go_on()
    return True


def time_again(
    benchmarker: Benchmarker,
    backend: str,
    baseline: Mapping[int, Candidate],
    earlier: Timings[Candidate],
    timings: Timings[Candidate],
) -> None:
    """Add rough timings of an earlier search's best, on another backend's weights."""
    pending = PendingBatches(benchmarker, timings, baseline)
    for count, own in baseline.items():
        best = [
            each for each in earlier.ranking(count) if isinstance(each, OnBackend) and each.kernel
        ]
        moved = (each._replace(backend=backend) for each in best[:_TIMED_AGAIN])
        pending.start((each, count) for each in (own, *moved))
    pending.drain()


def _likeliest(
    kernel: OnBackend, family: Family, timings: Timings[Candidate], tokens: int
) -> Iterator[OnBackend]:
    yield _varied(kernel, family)


def _each_alone(
    kernel: OnBackend, family: Family, timings: Timings[Candidate], tokens: int
) -> Iterator[OnBackend]:
    # If a kernel has a fault, each further candidate would cost a restart of the timer.
    if _varied(kernel, family) not in timings.dropped:
        yield from (_varied(kernel, family, choice) for part in family for choice in part)


def _best_together(
    kernel: OnBackend, family: Family, timings: Timings[Candidate], tokens: int
) -> Iterator[OnBackend]:
    def best(part: Sequence[Parameters]) -> list[Parameters]:
        choices = {_varied(kernel, family, choice): choice for choice in part}
        ranked = [choices[each] for each in timings.ranking(tokens) if each in choices]
        return ranked[:_COMBINED]

    return (_varied(kernel, family, *choices) for choices in product(*map(best, family)))


def _varied(kernel: OnBackend, family: Family, *choices: Parameters) -> OnBackend:
    """Return the family's likeliest candidate, with these choices in their parts' places."""
    merged = {k: v for each in (*(part[0] for part in family), *choices) for k, v in each.items()}
    return kernel._replace(parameters=tuple(sorted(merged.items())))
