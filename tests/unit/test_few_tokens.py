"""On a bench where tiles below the space's win, and at another depth than the higher ones."""

from math import log2

import pytest

from moetune import _bench
from moetune._bench import Failure, Setup, Timing
from moetune._config import Config, Schedule
from moetune._options import Options, SearchSpace
from moetune._tune_shape import Watch, tune_shape
from tests.samples import FAST, SHAPE, SLOW, environment

BEST_LOW = Config(4, 64, 64, 1, 4, 5)  # two moves from one of the lowered leaders


class Bench(_bench.Bench):
    environment = environment()

    def __init__(self, *, takes_low=True, **setup):
        self.takes_low, self.setup, self.asked = takes_low, setup, set()

    def load(self, load):
        baseline = Schedule.of([(1, FAST)])
        return Setup(baseline=baseline, baseline_source="heuristic", low_tile=4, **self.setup)

    def run(self, heats):
        self.asked.update((config, heat.tokens) for heat in heats for config in heat.configs)
        return [{config: self.timing(config, heat) for config in heat.configs} for heat in heats]

    def timing(self, config, heat):
        is_low = config.block_m == 4
        if is_low and not self.takes_low:
            return Failure("failed to compile: too low")
        goal, us = (BEST_LOW, 90) if is_low else (FAST, 100)
        us += 2 * sum(abs(log2(a / b)) for a, b in zip(config[:6], goal[:6], strict=True))
        return Timing([[us * (2 if is_low and heat.tokens > 4 else 1)] * heat.rounds])

    @property
    def lowered_at(self):
        return {tokens for config, tokens in self.asked if config.block_m < 16}


def tuned(bench, **options):
    return tune_shape(bench, SHAPE, Options(tokens=[1, 4, 8], **options), Watch())


def test_a_low_tile_is_walked_to_its_best_and_serves_only_where_it_holds():
    bench = Bench()
    part = tuned(bench)
    assert [part.schedule.at(n).block_m for n in range(1, 9)] == [4, 16, 16, 4, 16, 16, 16, 16]
    assert part.schedule.at(1) == part.schedule.at(4) == BEST_LOW
    assert bench.lowered_at == {1, 4, 5}
    assert part.configs_tried <= 144 + 30


@pytest.mark.parametrize(
    "space",
    [
        {"configs": [BEST_LOW.settings()]},
        {"values": {key: [value] for key, value in BEST_LOW.settings().items()}},
    ],
    ids=["configs", "values"],
)
def test_a_user_can_ask_for_a_low_tile_too(space):
    assert tuned(Bench(), search_space=SearchSpace(**space)).schedule.at(1) == BEST_LOW


def test_a_triton_that_refuses_low_tiles_costs_only_those():
    part = tuned(Bench(takes_low=False))
    assert part.schedule.steps == ((1, FAST),)
    assert 0 < part.dropped["failed to compile"] <= 9


def test_a_token_count_at_the_floor_is_not_walked():
    bench = Bench(floors={4: 99})
    tuned(bench)
    assert bench.lowered_at == {1}


def test_the_walk_keeps_to_what_the_kernel_needs():
    needed = (("SPLIT_K", 1),)
    bench = Bench(max_block_k=64, needed_keys=needed)
    tuned(bench)
    walked = {config for config, _ in bench.asked} - {FAST}
    assert bench.lowered_at
    assert all(config.block_k <= 64 and config.extra == needed for config in walked)


@pytest.mark.parametrize(
    "options",
    [
        {"portable": True},
        {"effort": "quick"},
        {"search_space": SearchSpace(configs=[SLOW.settings()])},
    ],
    ids=["portable", "quick", "own-space"],
)
def test_it_is_left_out(options):
    bench = Bench()
    tuned(bench, **options)
    assert not bench.lowered_at
