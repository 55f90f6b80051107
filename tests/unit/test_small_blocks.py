"""On benches where smaller blocks than the space's win, and with other settings than its best."""

from math import log2

import pytest

from moetune._kernel import benchmark as _bench
from moetune._kernel.benchmark import Failure, Timing
from moetune._kernel.config import Config, Schedule
from moetune._kernel.setup import Setup
from moetune._records.options import Options, SearchSpace
from moetune._tuning.shape import Watch, tune_shape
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
        us += distance(config, goal)
        return Timing([[us * (2 if is_low and heat.tokens > 4 else 1)] * heat.rounds])

    @property
    def lowered_at(self):
        return {tokens for config, tokens in self.asked if config.block_m == 4}

    @property
    def small(self):
        return {(c, tokens) for c, tokens in self.asked if c.block_m < 16 or c.warps == 1}


class OneWarpBench(Bench):
    """A block of one warp takes `us` at its best. That has 8 rows up to 64 tokens."""

    def __init__(self, us, usual=FAST, **setup):
        super().__init__(**setup)
        self.us, self.usual = us, usual

    def timing(self, config, heat):
        best = Config(8 if heat.tokens <= 64 else 16, 32, 128, 1, 1, 5)
        goal, us = (best, self.us) if config.warps == 1 else (self.usual, 100)
        return Timing([[us + distance(config, goal)] * heat.rounds])


def distance(config, goal):
    return 2 * sum(abs(log2(a / b)) for a, b in zip(config[:6], goal[:6], strict=True))


def tuned(bench, tokens=(1, 4, 8), **options):
    return tune_shape(bench, SHAPE, Options(tokens=tokens, **options), Watch())


def test_a_low_tile_is_walked_to_its_best_and_serves_only_where_it_holds():
    bench = Bench()
    part = tuned(bench)
    assert [part.schedule.at(n).block_m for n in range(1, 9)] == [4, 16, 16, 4, 16, 16, 16, 16]
    assert part.schedule.at(1) == part.schedule.at(4) == BEST_LOW
    assert bench.lowered_at == {1, 4, 5}
    assert part.configs_tried <= 144 + 30


def test_one_warp_is_walked_to_its_best_with_a_height_that_suits_the_experts_rows():
    bench = OneWarpBench(90)
    part = tuned(bench, tokens=[16, 64, 256])
    assert part.schedule.at(16) == part.schedule.at(64) == Config(8, 32, 128, 1, 1, 5)
    assert part.schedule.at(256) == Config(16, 32, 128, 1, 1, 5)
    assert min(config.block_m for config, tokens in bench.asked if tokens == 256) == 16


@pytest.mark.parametrize("us", [110, 98], ids=["behind", "barely-ahead"])
def test_small_blocks_that_gain_too_little_cost_three_builds(us):
    bench = OneWarpBench(us)
    tuned(bench, tokens=[16, 32, 64])
    assert len({config for config, _ in bench.small}) == 3


def test_no_small_block_is_tried_where_a_tall_tile_leads():
    bench = OneWarpBench(90, usual=FAST._replace(block_m=64))
    assert tuned(bench, tokens=[1024]).schedule.at(1024).block_m == 64
    assert not bench.small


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
    bench = Bench(floors={4: 99, 8: 99})
    tuned(bench)
    assert {tokens for _, tokens in bench.small} == {1}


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
    assert not bench.small
