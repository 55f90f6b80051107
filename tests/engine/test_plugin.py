"""The plugin in the real vLLM on a CPU. Nothing is timed here."""

import pytest

from moetune._plugin.log_lines import SERVES, STANDS_ASIDE


@pytest.fixture(scope="module")
def by_version(in_vllm, plugin):
    settings = {"beside": [plugin], "TRITON_INTERPRET": "1"}
    return {
        "0.36": in_vllm("drive_plugin.py", "all layouts", **settings)[0],
        "0.35": in_vllm("drive_plugin.py", version="0.35", **settings)[0],
    }


@pytest.fixture(params=["0.36", "0.35"])
def answers(by_version, request):
    return by_version[request.param]


def test_every_kernel_reads_the_weights_as_vllm_converts_them_for_each_backend(by_version):
    assert by_version["0.36"]["layouts"] == {
        "triton": ["TritonExperts", 64, "right"],
        "cutlass": ["TritonOrCutlassExperts", 64, "right"],
        "cutedsl, padded": ["FlashInferCuteDSLSm90Experts", 96, "right"],
        "flashinfer": ["FlashInferExperts", 64, "right"],
        "flashinfer, static": ["FlashInferExperts", 64, "right"],
        "flashinfer, blocks": ["FlashInferExperts", 256, "right"],
        "flashinfer, padded blocks": ["FlashInferExperts", 128, "right"],
    }


def test_the_timer_checks_a_kernel_like_any_config(answers):
    config, kernel, unfit = answers["timer"]["mixed"]
    assert (config, kernel) == ("right", "right")
    assert "up.rows is 12" in unfit
    assert answers["timer"]["first launch missing"][0].startswith("wrong output")


def test_a_kernel_without_its_code_costs_only_its_own_candidates(answers):
    config, kernel = answers["timer"]["no module"]
    assert (config, kernel.startswith("failed to launch")) == ("right", True)


def test_a_kernel_borrows_the_backends_workspace_and_never_grows_it(answers):
    assert answers["timer"]["borrowed"] == [True, False, "right"]


def test_finer_blocks_count_as_repeated_only_if_every_scale_is(answers):
    assert answers["timer"]["equal scales"] == [2, 1]


@pytest.mark.parametrize("what", ["bias", "LoRA"])
def test_the_timer_refuses_what_a_server_would(answers, what):
    why, failure = answers["timer"][what]
    assert what in why
    assert failure.endswith(why)


@pytest.mark.parametrize(
    ("case", "counts"), [("tuned", "1-3, 8-16"), ("expert parallel", "1-3, 8-16"), ("version 1", 2)]
)
def test_it_serves_a_layer_of_its_tables_and_says_so(answers, case, counts):
    assert answers["reasons"][case] == ["plugin", f"{SERVES}E=4,N=64: decode at {counts}"]


@pytest.mark.parametrize(
    ("case", "why"),
    [
        ("other 1", "device_name NVIDIA B200, and this server NVIDIA H200"),
        ("other 2", "experts_class Other, and this server TritonExperts"),
        ("other 3", "vllm 0.1, and this server 0.3"),
        ("other 4", "triton 2, and this server 3"),
        ("clamp", "no table for Layer(experts=4"),
        ("bias", "bias"),
        ("activation", "relu2"),
        ("offloaded", "offloaded"),
        ("LoRA", "LoRA"),
        ("weighted inputs", "router weights"),
        ("batch-invariant", "batch-invariant"),
        ("wrong layout", "differs from that of TritonExperts"),
        ("cannot compile", "RuntimeError"),
    ],
)
def test_otherwise_it_says_why_and_the_backend_serves(answers, case, why):
    who, line = answers["reasons"][case]
    assert (who, line.startswith(STANDS_ASIDE)) == ("backend", True)
    assert why in line


def test_a_traced_layer_stays_with_the_backend(answers):
    assert answers["reasons"]["traced"] == ["backend"]


def test_a_damaged_table_is_logged_once(answers):
    assert sum("moetune-table,cut.json" in line for line in answers["registered"]) == 1


def test_the_backend_is_kept_ready_and_takes_all_that_is_unusual(answers):
    assert answers["life"] == {
        "profile": "backend",
        "counts": [1, 2, 3, 8],
        "warm-up": "backend",
        "larger than all before": ["backend", "plugin"],
        "other type": "backend",
        "other weights": "plugin",
        "failed launch": ["backend", f"{STANDS_ASIDE}it failed with MemoryError()"],
    }
