"""Kernels for which smaller blocks than the space's win, with other settings than its best."""

import pytest

from moetune._kernel.config import Config
from tests.benchmarkers import Simulated, always, distance, tune
from tests.samples import FAST, SLOW

BEST_SMALL = Config(4, 64, 64, 1, 4, 5)  # two steps from the best config with a smaller tile
TOKENS = (1, 4, 8)


def small_tile_wins_up_to_4_tokens(config, call):
    if config.block_m != 4:
        return 100 + 2 * distance(config, FAST)
    return (90 + 2 * distance(config, BEST_SMALL)) * (2 if call.tokens > 4 else 1)


def one_warp_takes(us, usual=FAST):
    """The best block of one warp has 8 rows up to 64 tokens."""

    def time(config, call):
        if config.warps > 1:
            return 100 + 2 * distance(config, usual)
        return us + 2 * distance(config, Config(8 if call.tokens <= 64 else 16, 32, 128, 1, 1, 5))

    return time


def kernel(time=small_tile_wins_up_to_4_tokens, **more):
    return Simulated(time, baseline=always(FAST), takes_small_tiles=True, **more)


def small_trials(benchmarker):
    return {(c, tokens) for c, tokens in benchmarker.trials if c.block_m < 16 or c.warps == 1}


def test_the_best_small_tile_is_found_and_serves_only_where_it_is_no_slower():
    tuned = tune(kernel(), tokens=TOKENS)
    assert [tuned.schedule.at(n).block_m for n in range(1, 9)] == [4, 16, 16, 4, 16, 16, 16, 16]
    assert tuned.schedule.at(1) == tuned.schedule.at(4) == BEST_SMALL


def test_the_best_block_of_one_warp_is_found_with_rows_that_suit_the_experts():
    at = tune(kernel(one_warp_takes(90)), tokens=[16, 64, 256]).schedule.at
    assert at(16) == at(64) == Config(8, 32, 128, 1, 1, 5)
    assert at(256) == Config(16, 32, 128, 1, 1, 5)


def test_small_blocks_that_are_slower_change_nothing():
    assert tune(kernel(one_warp_takes(110)), tokens=[16, 32, 64]).schedule == always(FAST)


def test_no_small_block_is_tried_where_a_large_tile_is_best():
    benchmarker = kernel(one_warp_takes(90, usual=FAST._replace(block_m=64)))
    assert tune(benchmarker, tokens=[1024]).schedule.at(1024).block_m == 64
    assert not small_trials(benchmarker)


@pytest.mark.parametrize(
    "space",
    [
        {"configs": [BEST_SMALL.settings()]},
        {"values": {key: [value] for key, value in BEST_SMALL.settings().items()}},
    ],
    ids=["configs", "values"],
)
def test_a_user_can_ask_for_a_small_tile_too(space):
    assert tune(kernel(), tokens=TOKENS, search_space=space).schedule.at(1) == BEST_SMALL


def test_a_triton_that_refuses_small_tiles_costs_only_those():
    tuned = tune(kernel(lambda c, _: None if c.block_m == 4 else 100 + distance(c, FAST)))
    assert (tuned.schedule, list(tuned.dropped)) == (always(FAST), ["crashed"])


def test_a_token_count_at_the_roofline_keeps_its_config():
    at = tune(kernel(rooflines={4: 99, 8: 99}), tokens=TOKENS).schedule.at
    assert (at(1), at(4)) == (BEST_SMALL, FAST)


def test_small_tiles_keep_to_what_the_kernel_needs():
    needed = (("SPLIT_K", 1),)
    benchmarker = kernel(max_block_k=64, needed_keys=needed)
    assert tune(benchmarker, tokens=TOKENS).schedule.at(1) == BEST_SMALL._replace(extra=needed)
    assert all(c.block_k <= 64 and c.extra == needed for c, _ in benchmarker.trials if c != FAST)


@pytest.mark.parametrize(
    "options",
    [{"portable": True}, {"effort": "quick"}, {"search_space": {"configs": [SLOW.settings()]}}],
    ids=["portable", "quick", "own-space"],
)
def test_they_are_left_out(options):
    assert tune(kernel(), tokens=TOKENS, **options).schedule == always(FAST)
