"""The plugin's kernels without vLLM: under Triton's interpreter, and through its compiler."""

import json
import os

import pytest

from moetune._plugin.kernels import KERNELS

FP8, WIDE = "blocks of 64, cut from 128", "16 bits, interleaved"
BUILDS = [
    (80, "grouped", WIDE, 4096),
    (80, "decode", WIDE, 1),
    (89, "grouped", FP8, 4096),
    (89, "grouped", "16 bits", 4),
    (90, "grouped", FP8, 4),
    (90, "grouped", WIDE, 4096),
    (90, "decode", FP8, 1),
    (100, "grouped", FP8, 4096),
    (120, "grouped", "by channel", 4096),
]


@pytest.fixture(scope="module")
def answers(in_vllm):
    examples = {"MOETUNE_TEST_EXAMPLES": os.environ.get("MOETUNE_TEST_EXAMPLES", "1")}
    return in_vllm("drive_kernels.py", TRITON_INTERPRET="1", **examples)[0]


@pytest.mark.parametrize("kernel", KERNELS)
def test_any_shape_routing_and_tile_is_right_and_stays_in_bounds(answers, kernel):
    assert len(answers[kernel]) == 10
    assert {kind: used for kind, used in answers[kernel].items() if max(used) > 0.75} == {}


def test_the_order_of_the_tokens_changes_no_bit(answers):
    assert answers["in_another_order"]


def test_a_failed_call_leaves_nothing_behind(answers):
    assert answers["after_a_failure"] < 0.1


def test_the_largest_tiles_take_blocks_and_groups_of_zeros(answers):
    assert answers["in_the_largest_tiles"] < 0.1


def test_it_works_in_the_memory_that_it_borrows(answers):
    assert answers["in_borrowed_memory"] == [True, True]


def test_they_compile_for_each_gpu_and_use_hoppers_features_only_from_hopper_on(in_vllm):
    built = in_vllm("compile_kernels.py", json.dumps(BUILDS))[0]
    for (capability, kernel, *_), (shared, features) in zip(BUILDS, built, strict=True):
        hoppers = ["griddepcontrol", "cp.async.bulk"][: 1 + (kernel == "grouped")]
        assert features == (hoppers if capability >= 90 else [])
        assert shared <= 99 * 1024, capability  # what the smallest of these GPUs has
