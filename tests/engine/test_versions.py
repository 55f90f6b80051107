"""What each tested version of vLLM takes, asked of its own code."""

import pytest

MAIN, DOWN = "32x128x128 g1 w4 s3", "32x256x128 g64 w8 s2"


@pytest.fixture(scope="module", params=["0.35", "0.36"])
def newer(in_vllm, request):
    return in_vllm("drive_experts.py", version=request.param)[0]


@pytest.fixture(scope="module")
def oldest(in_vllm):
    return in_vllm("drive_experts.py", version="0.26")[0]


def test_the_down_file_is_written_only_where_vllm_reads_it(newer, oldest):
    assert newer["wide"] == [4, 64]  # With fewer tokens vLLM does not sort them.
    for case in ("narrow", "expert parallel", "finer blocks", "clamped", "no DeepGEMM"):
        assert newer[case] is None
    assert oldest["wide"] is None


def test_a_bundled_down_file_is_the_one_to_beat(newer):
    assert newer["bundled"] == [[1, False], [769, True], [3585, False]]


def test_a_candidate_is_timed_as_its_files_would_be_served(newer, oldest):
    assert newer["launches"] == [[MAIN, DOWN]] * 2
    assert oldest["launches"] == [[MAIN, MAIN]] * 2


def test_a_key_is_kept_only_on_a_version_that_takes_it(newer, oldest):
    assert (newer["optional keys"], oldest["optional keys"]) == ([["USE_TMA", False]], [])


def test_what_a_version_cannot_serve_with_the_timed_kernel_is_refused(newer, oldest):
    assert newer["refusals"] == [None] * 3
    plain, finer, grouped = oldest["refusals"]
    assert plain is None
    assert "cannot cut fp8 blocks finer" in finer
    assert "to a CUDA kernel" in grouped


def test_both_name_their_backend(newer, oldest):
    assert newer["backend"] == oldest["backend"] == "TRITON"
