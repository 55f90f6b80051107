import pytest

TIMED = [[25], [25]]  # The stand-in for the timer gives 100 µs to a graph of four batches.


@pytest.fixture(scope="module")
def answers(in_vllm):
    return in_vllm("drive_backends.py", TRITON_INTERPRET="1")[0]


def test_each_kind_of_weights_reaches_a_backend_whole(answers):
    assert len(answers["timed"]) == 7
    assert answers["timed"] == dict.fromkeys(answers["timed"], TIMED)


def test_a_backend_with_wrong_numbers_is_not_timed(answers):
    assert answers["unloaded"].startswith("wrong output")


def test_a_released_backend_is_gone(answers):
    assert answers["released"].endswith("the backend other was not prepared")


def test_a_backend_that_routes_by_itself_gets_each_routing_as_logits(answers):
    assert answers["logits"]


def test_each_backend_that_cannot_run_has_its_reason(answers):
    expected = {
        "flashinfer_cutedsl": "not installed, or not for this GPU",
        "marlin": "not for these weights",  # With that flag, a server would fall back to auto.
        "batched_triton": "needs all-to-all communication between GPUs",
    }
    assert answers["not run"].items() >= expected.items()
    assert not answers["not run"].keys() & {"auto", "triton"}


def test_a_backend_whose_autotuner_found_no_tactic_is_not_timed(answers):
    assert answers["autotuner"] == ["its autotuner failed on every tactic of fused_moe", TIMED]


def test_the_servers_own_backend_is_found_by_its_flag(answers):
    assert answers["flag"] == [
        "no value of --moe-backend selects it for one layer by itself",
        "cutlass",
    ]


def test_the_permute_kernels_are_checked_there_and_back(answers):
    assert answers["permutes"] == [2, 2, "the Triton kernels' output is off by inf%"]
