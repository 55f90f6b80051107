"""A candidate that is faster on the first few routing samples, and may be slower on others."""

import random
from collections import Counter

import pytest

from moetune._kernel.benchmark import HELD_OUT_REPETITIONS, ROUTING_SAMPLES
from moetune._search.accept.token_range import RangeCandidate, validate_ranges
from tests.benchmarkers import Simulated, always
from tests.samples import FAST, SLOW

WHOLE = [(8, 16)]


def served(speedup, last=16):
    """`speedup` takes the token count, the sample, and how often that has been timed before."""
    timed = Counter()

    def time(config, call):
        if config == SLOW or not call.skewed:
            return 100 if config == SLOW else 95
        timed[call.tokens, call.sample] += 1
        gain = speedup(call.tokens, call.sample, timed[call.tokens, call.sample] - 1)
        return gain and 100 / gain

    accepted = validate_ranges(Simulated(time), always(SLOW), [RangeCandidate(FAST, 8, 8, last)])
    return [(each.candidate.first, each.candidate.last) for each in accepted]


def uneven(sample):
    return 1.01 + sample % 3 * 0.02


@pytest.mark.parametrize("bad", [4, HELD_OUT_REPETITIONS + 1, ROUTING_SAMPLES])
@pytest.mark.parametrize(("tokens", "left"), [(8, []), (12, [(8, 11)])])
def test_one_sample_that_is_slow_again_ends_a_winner(bad, tokens, left):
    assert served(lambda n, s, _: 0.985 if (n, s) == (tokens, bad) else uneven(s)) == left


def test_repetitions_that_are_slow_only_once_are_noise():
    assert served(lambda n, s, before: 0.9 if s % 9 == 4 and not before else uneven(s)) == WHOLE


def test_noise_does_not_hide_a_slow_sample():
    def speedup(tokens, s, before):
        return 0.98 if s == 30 else 0.9 if s in (20, 40, 50) and not before else uneven(s)

    assert served(speedup) == []


@pytest.mark.parametrize(("low", "high"), [(1.016, 1.13), (1.02, 1.026)])
def test_a_gain_that_never_turns_into_a_loss_is_kept_however_it_varies(low, high):
    assert served(lambda n, sample, _: low if sample % 2 else high) == WHOLE


@pytest.mark.parametrize(("step", "left"), [(0.005, WHOLE), (0.015, [])])
def test_a_sample_may_come_nearer_to_a_clear_loss_where_samples_lie_close(step, left):
    assert served(lambda n, sample, _: 0.988 if sample == 30 else 0.995 + sample % 3 * step) == left


def test_a_failure_on_a_later_sample_is_a_loss():
    assert served(lambda n, sample, _: None if sample == 40 else uneven(sample)) == []


@pytest.mark.parametrize(("deviation", "least", "most"), [(0.018, 0, 4), (0.003, 200, 200)])
def test_a_slight_gain_is_kept_only_if_its_samples_lie_close(deviation, least, most):
    """At the wider spread, one sample in twelve is over 2% slower."""

    def kept(seed):
        rng = random.Random(seed)
        speedups = [rng.gauss(1.005, deviation) for _ in range(1 + ROUTING_SAMPLES)]
        return bool(served(lambda n, sample, _: speedups[sample], last=8))

    assert least <= sum(map(kept, range(200))) <= most
