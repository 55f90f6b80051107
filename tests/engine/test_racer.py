"""One batch that overflows a tile can decide a race, so a verdict needs many."""

from itertools import chain

import pytest

from moetune._kernel.benchmark import DRAWS


@pytest.fixture(scope="module")
def heats(in_vllm):
    return in_vllm("drive_racer.py", TRITON_INTERPRET="1")[0]


def test_rivals_meet_the_same_routing_in_each_round(heats):
    for old_uniform, new_uniform, old_skewed, new_skewed in chain(*heats):
        assert old_uniform == new_uniform != old_skewed == new_skewed


def test_a_plain_heat_repeats_its_batches(heats):
    assert all(laps == laps[:1] * 10 for plain, *_ in heats for laps in plain)


def test_no_batch_of_a_fresh_heat_has_been_seen_before(heats):
    for (plain, fresh, _), calls in zip(heats, (4, 2, 1), strict=True):
        seen = {*chain(*plain[0], *plain[2])}
        assert len({*chain(*fresh[0], *fresh[2])} - seen) == 2 * DRAWS * calls


def test_a_draw_can_be_timed_again(heats):
    for _, fresh, named in heats:
        assert named == [[laps[-1], laps[1], laps[1]] for laps in fresh]
