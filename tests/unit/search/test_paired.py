"""The error rates of the sequential test, on seeded noise."""

import random

import pytest

from benchmarks.acceptance import CASES, simulate
from moetune._search.accept.paired import ERROR_RATE, NO_WORSE, PairedTest, run_tests
from tests.benchmarkers import Simulated
from tests.samples import FAST, SLOW


def test_a_true_gain_keeps_its_range():
    kept, _ = simulate(CASES["gains 4%"], noise=0.02, repeats=200)
    assert kept >= 0.9


@pytest.mark.parametrize("case", ["loses 2%", "loses 2% beside its count"])
def test_a_true_loss_seldom_ships(case):
    _, shipped = simulate(CASES[case], noise=0.02, repeats=500)
    assert shipped < 0.01


@pytest.mark.parametrize("noise", ["gauss", "heavy tails"])
def test_the_guarantee_holds_at_its_bound_whatever_the_noise(noise):
    rng = random.Random(0)

    def time(config, call):
        if config == SLOW or not call.skewed:
            return 100 if config == SLOW else 50
        error = rng.gauss(0, 0.02) if noise == "gauss" else rng.gauss(0, 0.01) / rng.uniform(0.1, 1)
        return 100 / NO_WORSE * (1 + error)

    tests = [PairedTest(SLOW, FAST, 64) for _ in range(3000)]
    run_tests(Simulated(time), tests)
    assert 0 < sum(test.passed for test in tests) <= ERROR_RATE * len(tests)


def test_a_clear_case_takes_few_samples_and_a_close_one_more():
    def samples(time):
        test = PairedTest(SLOW, FAST, 64, must_be_faster=True)
        run_tests(Simulated(lambda config, call: 100 if config == SLOW else time(call)), [test])
        return test.passed, len(test.speedups)

    assert samples(lambda call: 90) == (True, 8)
    assert samples(lambda call: 110) == (False, 8)
    assert samples(lambda call: 110 if call.sample in (2, 5, 11) else 90) == (True, 32)
