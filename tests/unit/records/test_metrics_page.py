"""The steps of a real vLLM on a GPU. 16 clients sent prompts of 512 tokens, for 64 more each."""

from pathlib import Path

import pytest

from moetune._records.metrics_page import steps_in
from moetune._records.options import DEFAULT_TOKENS
from moetune._records.traffic import Traffic

PAGE = (Path(__file__).parents[2] / "cases" / "vllm-0.36-metrics.txt").read_text()
REQUESTS = 1145


def test_decode_steps_have_a_token_of_each_client_and_the_others_have_the_prompts():
    weights = Traffic.observed(steps_in(PAGE)).weights(DEFAULT_TOKENS)
    decode = sum(n * steps for n, steps in weights.items() if n < 512)
    prefill = sum(n * steps for n, steps in weights.items() if n >= 512)
    assert weights[16] > 0.8 * sum(weights.values())
    assert (decode, prefill) == pytest.approx((REQUESTS * 63, REQUESTS * 512), rel=0.15)
