"""The decode kernel and its plugin, in the real vLLM on a CPU. Nothing is timed here."""

import json

import pytest

from moetune._formats.vllm_decode import ACTIVE

TARGETS = [
    (80, "bf16", "gelu", True),
    (89, "channel", "gelu_tanh", False),
    (90, "block", "silu", True),
    (90, "bf16", "silu", False),
]


@pytest.fixture(scope="module", params=[("0.36", 6), ("0.35", 1)], ids=lambda each: each[0])
def ran(in_vllm, plugin, request):
    version, seeds = request.param
    settings = {"TRITON_INTERPRET": "1", "SEEDS": str(seeds)}
    return in_vllm("drive_decode.py", version=version, beside=[plugin], **settings)


def test_random_layers_match_float32_to_the_rounding_of_their_activations(ran):
    cases = ran[0]["random"]
    assert len(cases) >= 6
    # The interpreter truncates to bfloat16, where a GPU rounds.
    limits = {True: 0.015, False: 0.001}
    assert [name for name, c in cases.items() if not c["error"] < limits[c["has bf16"]]] == []


def test_a_padded_token_gives_zeros_and_changes_no_bit_of_the_others(ran):
    assert {(case["is repeated"], case["padding"]) for case in ran[0]["random"].values()} == {
        (True, 0)
    }


def test_the_timer_checks_it_like_any_config(ran):
    assert ran[0]["timer"] == {
        "reasons": ["right", "right", "failed to launch with ValueError", "wrong output"],
        "clamped": "it does not take the layer as vLLM holds it",
    }


def test_a_server_uses_it_for_what_was_tuned_and_nothing_else(ran):
    answers, log = ran
    others = {name: who for name, who in answers["runs"].items() if who != "vLLM"}
    assert (others, answers["is untouched"]) == (
        {"tuned": "plugin", "tuned, top-1": "plugin"},
        True,
    )
    assert log.count(f"{ACTIVE}E=4,N=32 at 2 tokens.") == 2  # once for each of the two layers
    assert "moetune ignores" in log
    assert "12 is no power of two" in log


def test_it_compiles_and_uses_hoppers_features_only_there(in_vllm):
    builds, _ = in_vllm("compile_decode.py", json.dumps(TARGETS))
    for (arch, *_), (up, down) in zip(TARGETS, builds, strict=True):
        both = {"arch": f"sm{arch}", "binary": True, "waits": arch == 90, "atomics": False}
        assert (up, down) == (both | {"early": False}, both | {"early": arch == 90})
