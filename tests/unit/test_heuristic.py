"""Beside a bundled file, the engine's unused heuristic gets the token counts that it wins."""

import random

import pytest

from moetune._kernel import benchmark as _bench
from moetune._kernel.benchmark import Failure, Timing
from moetune._kernel.config import Config, Schedule
from moetune._kernel.setup import Setup
from moetune._output.text import sections
from moetune._records.options import Options, SearchSpace
from moetune._tuning.shape import Watch, tune_shape
from tests.samples import FAST, H100_FILE, IMAGE, SHAPE, SLOW, environment, result
from tests.unit.world import World

GUESS = Config(16, 64, 64, 3, 4, 3)  # outside the search's space


class Bench(_bench.Bench):
    environment = environment()

    def __init__(self, guess_us, fast_us=lambda tokens: 200):
        self.guess_us, self.fast_us = guess_us, fast_us

    def load(self, load):
        bundled, heuristic = Schedule.of([(1, SLOW)]), Schedule.of([(1, SLOW), (200, GUESS)])
        return Setup(baseline=bundled, baseline_source="bundled file", heuristic=heuristic)

    def run(self, heats):
        return [{config: self.timing(config, heat) for config in heat.configs} for heat in heats]

    def timing(self, config, heat):
        if config == GUESS:
            laps = [[self.guess_us(heat, way) for _ in range(heat.rounds)] for way in (0, 1)]
            return Failure("crashed") if None in laps[0] else Timing(laps)
        us = {SLOW: 100, FAST: self.fast_us(heat.tokens)}.get(config, 200)
        return Timing([[us] * heat.rounds] * 2)


def tuned(bench, **options):
    part = tune_shape(bench, SHAPE, Options(tokens=[256], effort="quick", **options), Watch())
    return part.schedule.steps, part.rows[0]


def test_it_serves_between_the_tuned_counts_and_no_further_than_their_cells():
    steps, row = tuned(Bench(lambda heat, skewed: 88 if skewed and heat.tokens > 256 else 100))
    assert steps == ((1, SLOW), (257, GUESS), (385, SLOW))
    assert (row.won, row.after_us) == (False, 100)


@pytest.mark.parametrize(
    ("guess_us", "words", "mounted"),
    [
        (88, "Between them vLLM's heuristic did", [H100_FILE]),
        (100, "so the file holds its choices", []),
    ],
)
def test_a_win_between_the_tuned_counts_alone_is_told_and_mounted(guess_us, words, mounted):
    bench = Bench(lambda heat, skewed: guess_us if heat.tokens > 256 else 100)
    part = tune_shape(bench, SHAPE, Options(tokens=[256], effort="quick"), Watch())
    done, world = result().model_copy(update={"shapes": (part,)}), World()
    assert words in next(sections(done, part)).lines[0]
    world.end(output=done.model_dump_json())
    assert (world.status.speedup, list(world.served()[IMAGE])) == ("1.00x", mounted)


@pytest.mark.parametrize(
    ("ahead", "first", "last"),
    [
        (range(257, 350), 257, 340),
        (range(290, 385), 290, 384),
        (range(258, 384), 273, 383),
        ({*range(257, 385)} - {*range(345, 370)}, 257, 340),
    ],
)
def test_it_stops_at_the_last_probe_before_a_loss(ahead, first, last):
    steps, _ = tuned(Bench(lambda heat, skewed: 80 if heat.tokens in ahead else 110))
    assert steps == ((1, SLOW), (first, GUESS), (last + 1, SLOW))


@pytest.mark.parametrize(
    ("ahead", "first", "last"), [(range(257, 300), 257, 288), (range(345, 385), 347, 384)]
)
def test_a_lead_that_misses_the_middle_of_a_long_stretch_is_found(ahead, first, last):
    steps, _ = tuned(Bench(lambda heat, skewed: 80 if heat.tokens in ahead else 110))
    assert steps == ((1, SLOW), (first, GUESS), (last + 1, SLOW))


def test_at_a_tuned_count_the_row_has_its_time():
    # Only the last races see the gain, as when the search has ranked it too low.
    steps, row = tuned(Bench(lambda heat, skewed: 90 if heat.rounds in (3, 10) else 100))
    assert steps == ((1, SLOW), (200, GUESS), (385, SLOW))
    assert (row.after, row.before_us, row.after_us) == (GUESS.settings(), 100, 90)


@pytest.mark.parametrize(
    "guess_us",
    [
        lambda heat, skewed: 70 if skewed else 103,
        lambda heat, skewed: 99.4,
        lambda heat, skewed: 101 if heat.fresh else 80,
        lambda heat, skewed: None,
    ],
    ids=["slower-under-one-routing", "slight", "not-again", "fails"],
)
def test_the_bundled_choice_stays(guess_us):
    assert tuned(Bench(guess_us))[0] == ((1, SLOW),)


def test_noise_alone_almost_never_moves_it():
    draw = random.Random(0)
    bench = Bench(lambda heat, skewed: draw.gauss(100, 2))
    assert sum(len(tuned(bench)[0]) > 1 for _ in range(20)) <= 2


def test_a_search_space_of_ones_own_keeps_it_out():
    space = SearchSpace(configs=[FAST.settings()])
    steps, _ = tuned(Bench(lambda *_: 50, lambda tokens: 90), search_space=space)
    assert {config for _, config in steps} == {SLOW, FAST}
