"""What the newest and the oldest supported vLLM take, asked of their own code."""

import pytest

MAIN, DOWN = "32x128x128 g1 w4 s3", "32x256x128 g64 w8 s2"


@pytest.fixture(scope="module")
def newest(in_vllm):
    return in_vllm("drive_experts.py")[0]


@pytest.fixture(scope="module")
def oldest(in_vllm):
    return in_vllm("drive_experts.py", old=True)[0]


def test_the_down_file_is_tuned_only_where_vllm_reads_it(newest, oldest):
    assert newest["wide"] == [4, 64]  # With fewer tokens vLLM does not sort them.
    for case in ("narrow", "expert parallel", "finer blocks", "clamped", "no DeepGEMM"):
        assert newest[case] is None
    assert oldest["wide"] is None


def test_a_bundled_down_file_is_the_one_to_beat(newest):
    assert newest["bundled"] == [[1, False], [769, True], [3585, False]]


def test_a_candidate_is_timed_as_its_files_would_be_served(newest, oldest):
    assert newest["launches"] == [[MAIN, DOWN]] * 2
    assert oldest["launches"] == [[MAIN, MAIN]] * 2


def test_a_key_is_tried_only_on_a_version_that_takes_it(newest, oldest):
    assert (newest["optional keys"], oldest["optional keys"]) == ([[["USE_TMA", False]]], [])


def test_what_a_version_cannot_serve_with_the_timed_kernel_is_refused(newest, oldest):
    assert newest["refusals"] == [None] * 3
    plain, finer, grouped = oldest["refusals"]
    assert plain is None
    assert "cannot cut fp8 blocks finer" in finer
    assert "to a CUDA kernel" in grouped


def test_both_name_their_backend(newest, oldest):
    assert newest["backend"] == oldest["backend"] == "TRITON"
