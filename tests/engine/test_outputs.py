"""The measure by which two engines' MoE layers are compared."""

import pytest

from moetune._records.verification import MAX_OUTPUT_ERROR


@pytest.fixture(scope="module")
def errors(in_vllm):
    return in_vllm("drive_outputs.py")[0]


def test_each_single_fault_in_one_expert_of_128_is_over_the_limit(errors):
    assert min(errors["faults"].values()) > MAX_OUTPUT_ERROR, errors


def test_other_ways_of_rounding_to_fp8_stay_under_half_the_limit(errors):
    assert min(errors["honest"].values()) > 0.01
    assert max(errors["honest"].values()) < MAX_OUTPUT_ERROR / 2, errors


def test_experts_that_give_nothing_prove_nothing(errors):
    assert errors["silent"] is None
