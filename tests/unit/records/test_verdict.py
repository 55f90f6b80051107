"""The gain over the server as it is, under each kind of traffic."""

import pytest

from moetune import Result
from moetune._output.html import render_report
from moetune._output.text import closing
from moetune._records import headline as words
from moetune._records.metrics_page import steps_in
from moetune._records.options import DEFAULT_TOKENS, Options
from moetune._records.traffic import Traffic
from moetune._records.verdict import Allowed, choose
from tests.samples import CUTLASS, against, metrics_page, result, verified, with_plugin

DECODE, PREFILL = Traffic(kind="decode"), Traffic(kind="prefill")


def headline(tuned):
    return words.headline(choose(tuned))


def gain_of(tuned):
    return choose(tuned).winner


def test_where_triton_serves_the_gain_is_the_speed_up():
    assert headline(against()) == (
        "Gain over the server's TRITON: 1.25x in the MoE layer, with the tuned files."
    )


def test_where_another_backend_serves_the_gain_is_over_that_and_names_its_flag():
    assert headline(verified(against(2, 0.8), "triton")) == (
        "Gain over the server's VLLM_CUTLASS: 1.26x in the MoE layer and 1.20x in a whole step, "
        "with --moe-backend=triton and the tuned files. "
        "It is slower at 4096 tokens, and takes up to 1.25x as long."
    )


@pytest.mark.parametrize("ratio", [0.5, 1.01])
def test_a_faster_default_leaves_no_gain_whatever_triton_gained(ratio):
    tuned = against(ratio, ratio, others={"cutlass": (ratio, ratio)})
    assert (tuned.speedup, gain_of(tuned).layer, gain_of(tuned).setup.backend) == (1.25, 1, None)
    assert headline(tuned) == "Nothing is faster than the server as it is, with VLLM_CUTLASS."
    assert tuned.advice.backend == "cutlass"


def test_a_prefill_pod_and_a_decode_pod_get_different_backends():
    tuned = against(others={"deep_gemm": (2, 1 / 1.5)})
    decode, prefill = (gain_of(tuned.under(each)) for each in (DECODE, PREFILL))
    assert (decode.setup.backend, decode.layer) == (None, 1.25)
    assert (prefill.setup.backend, prefill.layer) == ("deep_gemm", pytest.approx(1.875))
    assert (
        words.slower(tuned, prefill) == "It is slower at 8 tokens, and takes up to 1.60x as long."
    )
    assert tuned.under(PREFILL).advice.backend == "deep_gemm"


def test_a_tuning_says_where_other_traffic_has_another_winner():
    tuned = against(1.25, 0.5)
    assert closing(tuned) == [
        "Nothing is faster than the server as it is, with VLLM_CUTLASS.",
        "Gain over the server's VLLM_CUTLASS under decode traffic: 1.25x in the MoE layer, "
        "with --moe-backend=triton and the tuned files. "
        "It is slower at 4096 tokens, and takes up to 2.00x as long.",
    ]
    assert closing(tuned.under(DECODE))[1] == (
        "Nothing is faster under prefill traffic than the server as it is, with VLLM_CUTLASS."
    )
    assert closing(against()) == [headline(against())]


def test_nothing_is_said_of_traffic_whose_token_counts_were_not_tuned():
    # Under data parallelism of 16, both counts are decode steps.
    tuned = against(0.5, 1.25).under(Traffic(ranks=16))
    assert closing(tuned) == [headline(tuned)]


def test_observed_traffic_counts_time_and_not_steps():
    traffic = Traffic.observed(steps_in(metrics_page({5: 90, 3000: 10})))
    before, after = 90 * 160 + 10 * 400, 90 * 80 + 10 * 800
    assert choose(against(2, 0.5), traffic).gains[0].layer == pytest.approx(before / after)


@pytest.mark.parametrize(
    ("steps", "ranks", "weights"),
    [
        ({1: 0, 8: 6}, 1, {2: 2, 4: 2, 8: 2}),
        ({8: 0, 16: 4}, 4, {48: 2, 64: 2}),  # A layer gets the tokens of all four ranks.
        ({16384: 0, 65536: 1}, 1, {16384: 1}),
    ],
)
def test_steps_go_to_the_token_counts_that_serve_them(steps, ranks, weights):
    assert Traffic.observed(steps, ranks).weights(DEFAULT_TOKENS) == weights


def test_a_result_keeps_its_traffic_and_its_name():
    tuned = against(2, 0.5)
    again = Result.from_json(tuned.under(DECODE).model_dump_json())
    assert (gain_of(again).layer, again.run) == (pytest.approx(2), tuned.run)


def test_a_result_from_before_defaults_were_timed_claims_no_gain():
    old = result(backend=CUTLASS)
    assert not choose(old).is_known
    assert "VLLM_CUTLASS, is not known: it was not timed." in render_report(old)


def test_the_plugin_wins_on_the_servers_own_backend_and_the_gain_without_it_is_stated():
    tuned = with_plugin(with_plugin(against(1.5, 0.5)), "triton")
    assert closing(tuned)[0] == (
        "Gain over the server's VLLM_CUTLASS: 1.41x in the MoE layer, with the plugin. "
        "Without the plugin, nothing is faster."
    )
    verdict = choose(tuned)
    assert [(g.setup.backend, g.setup.kernels, verdict.reason(g)) for g in verdict.gains] == [
        (None, ("decode",), None),
        ("triton", ("decode",), "another set-up is better"),
        (None, (), "another set-up is better"),
        ("triton", (), "it is not clearly faster than the server as it is"),
    ]


def test_a_plugin_that_is_not_allowed_is_stated_beside_what_the_server_gets():
    verdict = choose(with_plugin(against()), allowed=Allowed(why_no_plugin="nobody allows it"))
    assert words.headline(verdict) == (
        "Gain over the server's TRITON: 1.25x in the MoE layer, with the tuned files. Its MoE "
        "layer would be 1.77x as fast with the tuned files and the plugin, but nobody allows it."
    )


def test_what_is_withdrawn_or_refuted_in_the_files_alone_loses_in_every_set_up_that_has_them():
    tuned = with_plugin(against(others={"deep_gemm": (1.1, 1.1)}))
    files, _, plugin = tuned.setups
    assert choose(tuned, allowed=Allowed(withdrawn=[plugin.name])).winner.setup == files
    without_files = choose(tuned, allowed=Allowed(withdrawn=[files.name]))
    wrong = choose(verified(tuned, None, output_error=1))
    assert [each.winner.setup.backend for each in (without_files, wrong)] == ["deep_gemm"] * 2
    assert all(without_files.why_no_files + wrong.why_no_files)


@pytest.mark.parametrize(("limit", "largest"), [(8192, 8192), (7000, 8192), (300, 256), (1, 1)])
def test_token_counts_beyond_the_servers_limit_are_left_out(limit, largest):
    assert max(Options().up_to(limit).tokens) == largest
    assert Options(tokens=[16384]).up_to(limit).tokens == (16384,)
