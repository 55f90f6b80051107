"""Validates a config at one token count, and finds the range around it where it is no slower.

Time grows in jumps, as tiles overflow and the GPU needs another wave of blocks, and each config
jumps at other token counts. So a config that is ahead at both ends of a range can lose within it.
"""

from collections.abc import Collection, Iterable, Mapping

from moetune._kernel.benchmark import Benchmarker
from moetune._kernel.candidate import C
from moetune._kernel.config import ByTokens, nearest_key_range
from moetune._search.accept.paired import PairedTest, run_tests

_STRIDE = 16  # Probes lie at most a sixteenth of the token count apart.


def validate_ranges(
    benchmarker: Benchmarker,
    baseline: ByTokens[C],
    proposals: Mapping[int, ByTokens[C]],
    keys: Collection[int],
    steps: Collection[int] = (),
    *,
    probe_edges: bool = True,
) -> tuple[ByTokens[C], dict[int, float]]:
    """Return the baseline with the proposals that win, and the speed-up of each of those.

    A proposal must be faster at its own token count, which is one of the file's `keys`. It then
    serves the counts nearest to that key, as far as it is no slower.
    `steps` are token counts at which the engine changes something that `baseline` does not show.
    """

    def test(key: int, tokens: int) -> PairedTest:
        pair = baseline.at(tokens), proposals[key].at(tokens)
        return PairedTest(*pair, tokens, must_be_faster=tokens == key)

    own = {key: test(key, key) for key in proposals}
    run_tests(benchmarker, own.values())
    nearest = {key: nearest_key_range(key, sorted(keys)) for key in own if own[key].passed}
    served = {key: [key] for key in nearest}
    sides = [
        (key, _probes(key, end or key, {*baseline.starts, *proposals[key].starts, *steps}))
        for key, ends in nearest.items()
        for end in (ends if probe_edges else ())
    ]
    # One probe at a time on each side, since a loss may be a crash, and each of those is a restart.
    while sides := [(key, probes) for key, probes in sides if probes]:
        tests = [test(key, probes[0]) for key, probes in sides]
        run_tests(benchmarker, tests)
        sides = [side for side, each in zip(sides, tests, strict=True) if each.passed]
        for key, probes in sides:
            served[key].append(probes.pop(0))
    tuned = baseline
    for key, counts in served.items():
        first, last = (min(counts), max(counts)) if probe_edges else nearest[key]
        tuned = tuned.splice(first, last, proposals[key])
    return tuned, {key: own[key].speedup for key in served}


def _probes(tokens: int, end: int, starts: Iterable[int]) -> list[int]:
    """Return the token counts to probe, from `tokens` out to `end`, with both sides of a step."""
    low, high = sorted((tokens, end))
    points = {high, *(n for start in starts for n in (start - 1, start) if low < n < high)}
    while low < high:
        points.add(low)
        low += max(1, low // _STRIDE)
    return sorted(points - {tokens}, reverse=end < tokens)
