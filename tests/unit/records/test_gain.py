"""The gain over the server as it is, under each kind of traffic."""

import pytest

from moetune import Result
from moetune._kernel.benchmark import Failure
from moetune._output.html import render_report
from moetune._output.text import closing
from moetune._records.gain import gain_of, headline
from moetune._records.options import DEFAULT_TOKENS, Options
from moetune._records.traffic import Traffic, steps_in
from moetune._tuning.compare_backends import lacks_default, with_backends
from tests.benchmarkers import Simulated
from tests.samples import CUTLASS, against, metrics_page, result, verified

DECODE, PREFILL = Traffic(kind="decode"), Traffic(kind="prefill")
AUTOTUNER = "its autotuner failed on every tactic of fused_moe"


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
    assert (tuned.speedup, gain_of(tuned).layer, gain_of(tuned).needs) == (1.25, 1, ())
    assert headline(tuned) == "Nothing is faster than the server as it is, with VLLM_CUTLASS."
    assert tuned.advice.backend == "cutlass"


def test_a_prefill_pod_and_a_decode_pod_get_different_backends():
    tuned = against(others={"deep_gemm": (2, 1 / 1.5)})
    decode, prefill = (gain_of(tuned.under(each)) for each in (DECODE, PREFILL))
    assert (decode.needs, decode.layer) == ((), 1.25)
    assert (prefill.needs, prefill.layer) == (("--moe-backend=deep_gemm",), pytest.approx(1.875))
    assert prefill.slower == "It is slower at 8 tokens, and takes up to 1.60x as long."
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
    traffic = Traffic.observed(steps_in(metrics_page({5: 90, 3000: 10}, engines=2)))
    assert {n: steps for n, steps in traffic.steps.items() if steps} == {8: 180, 4096: 20}
    before, after = 90 * 160 + 10 * 400, 90 * 80 + 10 * 800
    assert gain_of(against(2, 0.5).under(traffic)).layer == pytest.approx(before / after)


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
    assert gain_of(old) is None
    assert "VLLM_CUTLASS, is not known: it was not timed." in render_report(old)


class Backends(Simulated):
    def __init__(self, **answers):
        super().__init__(lambda config, call: 80)
        self._answers = answers

    def ask(self, method, *args):
        if method == "time_backend":
            return self._answers[args[0]]
        return {"flag_of": "cutlass", "other_backends": list(self._answers), "permutes": {}}[method]


@pytest.mark.parametrize("compare", [False, True])
def test_no_recommendation_comes_from_a_backend_whose_autotuner_failed(compare):
    options, tuned = Options(compare_backends=compare), result(backend=CUTLASS)
    part = with_backends(Backends(cutlass=Failure(AUTOTUNER)), tuned.shapes[0], options, print)
    tuned = tuned.model_copy(update={"shapes": (part,)})
    assert (gain_of(tuned), tuned.advice, lacks_default(part, options)) == (None, None, True)
    said = " ".join(closing(tuned))
    assert f"is not known: {AUTOTUNER}." in said
    assert ("No backend is recommended: cutlass might win" in said) == compare
    assert "Recommended" not in said


@pytest.mark.parametrize(("limit", "largest"), [(8192, 8192), (7000, 8192), (300, 256), (1, 1)])
def test_token_counts_beyond_the_servers_limit_are_left_out(limit, largest):
    assert max(Options().up_to(limit).tokens) == largest
    assert Options(tokens=[16384]).up_to(limit).tokens == (16384,)
