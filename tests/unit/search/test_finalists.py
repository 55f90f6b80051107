"""A candidate that looked 20% faster in the search, where the truth may differ."""

import random
from itertools import pairwise

import pytest

from moetune._kernel.config import Config, ConfigByTokens
from moetune._records.options import DEFAULT_TOKENS
from moetune._search.accept import finalists
from moetune._search.timings import SearchTimings
from tests.benchmarkers import Simulated, always, tune
from tests.samples import FAST, SHAPE, SLOW

OTHER = Config(64, 64, 64, 1, 4, 3)


def select(time, searched=None, *, tokens=64, keys=(32, 64, 128), baseline=((1, SLOW),)):
    """Return the selection at one token count, and the steps of the file that it gives."""
    timings = SearchTimings({tokens: searched or {SLOW: 100, FAST: 80}}, {})
    tuned, (selection,) = finalists.select(Simulated(time), timings, ConfigByTokens(baseline), keys)
    return selection, tuned.steps


def candidate(time):
    return lambda config, call: time(call) if config == FAST else 100


def test_a_real_win_serves_the_counts_nearest_to_it_and_no_more():
    selection, steps = select(candidate(lambda call: 80))
    assert (selection.before_us, selection.after_us) == (100, 80)
    assert steps == ((1, SLOW), (49, FAST), (97, SLOW))


NO_WINS = {
    "luck": lambda call: 100,
    "slight": lambda call: 99.3,
    "not-again": lambda call: 103 if call.held_out else 80,
    "unsteady": lambda call: 102 if call.sample % 3 == 2 else 90,
    "slow-under-skew": lambda call: 103 if call.skewed else 70,
    "slow-on-half": lambda call: 70 if call.skewed else 103 if call.sample % 2 else 95,
    "fails": lambda call: None,
    "fails-later": lambda call: None if call.held_out else 80,
}


@pytest.mark.parametrize("case", NO_WINS)
def test_the_baseline_stays(case):
    selection, steps = select(candidate(NO_WINS[case]))
    assert (selection.before_us, selection.after_us) == (100, 100)
    assert steps == ((1, SLOW),)


def test_behind_configs_that_lose_under_one_routing_a_steady_gain_is_found():
    lopsided = {FAST._replace(stages=n): (105, 60) for n in range(5, 10)}
    times = {SLOW: (100, 100), OTHER: (95, 95), **lopsided}
    searched = {config: sum(us) / 2 for config, us in times.items()}
    selection, steps = select(lambda config, call: times[config][call.skewed], searched, keys=[64])
    assert (steps, selection.after_us) == (((1, OTHER), (65, SLOW)), 95)


@pytest.mark.parametrize("losers", [1, 3])
def test_if_the_fastest_lose_on_held_out_samples_the_next_one_wins(losers):
    lucky = {FAST._replace(stages=5 + n): 80 + n for n in range(losers)}
    times = {SLOW: 100, OTHER: 95, **lucky}

    def time(config, call):
        return 103 if call.held_out and config in lucky else times[config]

    selection, steps = select(time, times, keys=[64])
    assert (steps, selection.after_us) == (((1, OTHER), (65, SLOW)), 95)


@pytest.mark.parametrize(
    ("recorded", "uniform_us", "winner"), [(False, 98, FAST), (True, 98, OTHER), (True, 102, FAST)]
)
def test_a_users_counts_choose_among_those_that_lose_nowhere(recorded, uniform_us, winner):
    times = {SLOW: (100, 100), FAST: (90, 92), OTHER: (uniform_us, 88)}
    benchmarker = Simulated(lambda config, call: times[config][call.skewed])
    space = {"configs": [FAST.settings(), OTHER.settings()]}
    counts = list(range(SHAPE.routed_experts)) if recorded else None
    tuned = tune(benchmarker, tokens=[64], search_space=space, expert_counts=counts)
    assert tuned.schedule.at(64) == winner


def test_a_winner_ends_where_it_loses():
    _, steps = select(candidate(lambda call: 80 if call.tokens <= 64 else 110))
    assert steps == ((1, SLOW), (49, FAST), (65, SLOW))


@pytest.mark.parametrize(
    ("slower", "first", "last"),
    [(range(552, 640), 385, 544), (range(440, 470), 489, 768), (range(700, 800), 385, 692)],
)
def test_a_winner_stops_short_of_a_loss_within_its_range(slower, first, last):
    time = candidate(lambda call: 102 if call.tokens in slower else 96)
    _, steps = select(time, {SLOW: 100, FAST: 96}, tokens=512, keys=[256, 512, 1024])
    assert steps == ((1, SLOW), (first, FAST), (last + 1, SLOW))


def test_every_served_count_lies_within_a_sixteenth_of_a_validated_one():
    benchmarker = Simulated(candidate(lambda c: 103 if c.held_out and c.tokens == 16384 else 80))
    timings = SearchTimings({count: {SLOW: 100, FAST: 80} for count in DEFAULT_TOKENS}, {})
    tuned, _ = finalists.select(benchmarker, timings, always(SLOW), DEFAULT_TOKENS)
    assert tuned.steps == ((1, FAST), (12289, SLOW))
    validated = sorted({r.tokens for r in benchmarker.requests if r.held_out} - {16384})
    assert (validated[0], validated[-1]) == (1, 12288)
    assert all(high - low <= max(1, low / 16) for low, high in pairwise(validated))


def test_a_winner_that_crashes_beside_its_count_serves_only_that_count():
    _, steps = select(candidate(lambda call: 80 if call.tokens == 64 else None))
    assert steps == ((1, SLOW), (64, FAST), (65, SLOW))


@pytest.mark.parametrize(("one_in", "end"), [(8, 97), (3, 65)])
def test_at_an_edge_a_few_slow_samples_are_noise_and_a_third_are_not(one_in, end):
    _, steps = select(candidate(lambda c: 900 if c.tokens > 64 and c.sample % one_in == 0 else 80))
    assert steps == ((1, SLOW), (49, FAST), (end, SLOW))


def test_a_failure_on_a_later_sample_is_a_loss():
    _, steps = select(candidate(lambda call: {3: 110, 12: None}.get(call.sample, 80)))
    assert steps == ((1, SLOW),)


def test_samples_that_differ_in_their_work_are_neither_noise_nor_gain():
    selection, _ = select(lambda c, call: (80 if c == FAST else 100) * (1 + call.sample / 5))
    assert (selection.before_us, selection.after_us, selection.noise) == (100, pytest.approx(80), 0)


def test_a_winner_must_also_beat_the_engines_next_config():
    times = {SLOW: 100, FAST: 80, OTHER: 70}
    _, steps = select(lambda config, call: times[config], baseline=((1, SLOW), (81, OTHER)))
    assert steps == ((1, SLOW), (49, FAST), (81, OTHER))


def test_noise_alone_almost_never_wins():
    rng = random.Random(0)
    files = [select(lambda *_: rng.gauss(100, 3))[1] for _ in range(500)]
    assert sum(steps != ((1, SLOW),) for steps in files) <= 5
