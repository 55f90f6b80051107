"""Beside a bundled file, the engine's unused heuristic gets the token counts that it wins."""

import random

import pytest

from moetune._kernel.config import Config, ConfigByTokens
from moetune._output.text import sections
from tests.benchmarkers import Simulated, tune, tune_and_store
from tests.samples import FAST, H100_FILE, IMAGE, SLOW
from tests.world import World

GUESS = Config(16, 64, 64, 3, 4, 3)  # the heuristic's config, which is outside the search's space
HOW = {"tokens": [256], "effort": "quick"}


def kernel(guess_us, fast_us=200):
    def time(config, call):
        return guess_us(call) if config == GUESS else {SLOW: 100, FAST: fast_us}.get(config, 200)

    heuristic = ConfigByTokens.of([(1, SLOW), (200, GUESS)])
    return Simulated(time, baseline_source="bundled file", heuristic=heuristic)


def steps(guess_us):
    return tune(kernel(guess_us), **HOW).schedule.steps


def test_it_serves_between_the_tuned_counts_and_no_further_than_their_ranges():
    tuned = tune(kernel(lambda call: 88 if call.skewed and call.tokens > 256 else 100), **HOW)
    assert tuned.schedule.steps == ((1, SLOW), (257, GUESS), (385, SLOW))
    assert (tuned.rows[0].won, tuned.rows[0].after_us) == (False, 100)


@pytest.mark.parametrize(
    ("guess_us", "words", "mounted"),
    [
        (88, "Between them vLLM's heuristic did", [H100_FILE]),
        (100, "so the file holds its choices", []),
    ],
)
def test_a_win_between_the_tuned_counts_alone_is_told_and_mounted(guess_us, words, mounted):
    done = tune_and_store(kernel(lambda call: guess_us if call.tokens > 256 else 100), **HOW)
    assert words in next(sections(done, done.shapes[0])).lines[0]
    world = World(tuning=HOW, apply={"minGain": "0%"})
    world.end(output=done.model_dump_json())
    assert (world.status.speedup, list(world.served()[IMAGE])) == ("1.00x", mounted)


@pytest.mark.parametrize(
    ("faster", "first", "last"),
    [
        (range(257, 350), 257, 340),
        (range(290, 385), 290, 384),
        (range(258, 384), 273, 383),
        ({*range(257, 385)} - {*range(345, 370)}, 257, 340),
        (range(257, 300), 257, 288),  # These two miss the middle of the range.
        (range(345, 385), 347, 384),
    ],
)
def test_it_serves_up_to_the_last_probe_before_a_loss(faster, first, last):
    found = steps(lambda call: 80 if call.tokens in faster else 110)
    assert found == ((1, SLOW), (first, GUESS), (last + 1, SLOW))


def test_at_a_tuned_count_the_row_has_its_time():
    benchmarker = kernel(lambda call: 100 if is_searching() else 90)

    def is_searching():  # The search ranks it too low, and only the later benchmarks see its gain.
        return all(each.tokens == 256 for each in benchmarker.requests)

    tuned = tune(benchmarker, **HOW)
    (row,) = tuned.rows
    assert tuned.schedule.steps == ((1, SLOW), (200, GUESS), (385, SLOW))
    assert (row.after, row.before_us, row.after_us) == (GUESS.settings(), 100, 90)


@pytest.mark.parametrize(
    "guess_us",
    [
        lambda call: 70 if call.skewed else 103,
        lambda call: 99.4,
        lambda call: 101 if call.held_out else 80,
        lambda call: None,
    ],
    ids=["slower-under-one-routing", "slight", "not-again", "fails"],
)
def test_the_bundled_config_stays(guess_us):
    assert steps(guess_us) == ((1, SLOW),)


def test_noise_alone_almost_never_moves_it():
    rng = random.Random(0)
    assert sum(len(steps(lambda call: rng.gauss(100, 2))) > 1 for _ in range(20)) <= 2


def test_a_search_space_of_ones_own_keeps_it_out():
    tuned = tune(kernel(lambda call: 50, 90), search_space={"configs": [FAST.settings()]}, **HOW)
    assert {config for _, config in tuned.schedule.steps} == {SLOW, FAST}
