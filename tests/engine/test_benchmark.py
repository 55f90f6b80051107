"""One batch that overflows a tile can decide a benchmark, so validation needs many batches."""

from itertools import chain

import pytest

from moetune._kernel.benchmark import ROUTING_SAMPLES


@pytest.fixture(scope="module")
def requests(in_vllm):
    return in_vllm("drive_benchmark.py", TRITON_INTERPRET="1")[0]


def test_both_configs_get_the_same_routing_in_each_repetition(requests):
    for old_uniform, new_uniform, old_skewed, new_skewed in chain(*requests):
        assert old_uniform == new_uniform != old_skewed == new_skewed


def test_a_search_benchmark_repeats_its_batches(requests):
    assert all(replays == replays[:1] * 10 for plain, *_ in requests for replays in plain)


def test_no_held_out_batch_has_been_seen_before(requests):
    for (plain, held_out, _), calls in zip(requests, (4, 2, 1), strict=True):
        seen = {*chain(*plain[0], *plain[2])}
        assert len({*chain(*held_out[0], *held_out[2])} - seen) == 2 * ROUTING_SAMPLES * calls


def test_a_sample_can_be_timed_again(requests):
    for _, held_out, named in requests:
        assert named == [[replays[-1], replays[1], replays[1]] for replays in held_out]
