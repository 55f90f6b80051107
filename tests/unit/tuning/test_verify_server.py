"""The comparison around the engine, with a stand-in for the engine's process."""

import random
from collections import Counter

import pytest

from hack.paths import ROOT
from moetune import MoetuneError
from moetune._cli.results import _setup
from moetune._output.html import render_report
from moetune._planning.server_args import ServerArgs
from moetune._records.gain import gain_of
from moetune._records.options import Options
from moetune._records.server import ServerWork, pack
from moetune._tuning.fewer_layers import with_layers
from moetune._tuning.latency import Comparison, Latency
from moetune._tuning.prove import prove
from moetune._tuning.verify_server import Server, Setup, _error, verify
from tests.samples import QWEN, against, decoding, result
from tests.whole_engine import WORKERS


@pytest.fixture(autouse=True)
def _variables(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("VLLM_TUNED_CONFIG_FOLDER", "/the/users/own")


@pytest.fixture
def run(tmp_path):
    result().write(tmp_path / "tuned")

    def run(own="auto", backend=None, folder="tuned", config=QWEN, runs=1):
        args = ServerArgs.parse("vllm", ["--moe-backend", own, "-tp", "4"])
        setup = Setup(folder and tmp_path / folder, backend)
        server = Server({"config.json": config}, args)
        return verify(server, setup, [16], [512], runs, lambda step: None, WORKERS)

    return run


def test_only_a_gain_beyond_the_spread_is_called_one(run):
    decode, prefill, on_gpu = run("triton", runs=2).comparisons
    assert (decode.speedup, decode.verdict) == (1.25, "faster")
    assert decode.without.run_medians_ms == (10, 10)
    assert (prefill.clock, prefill.verdict) == ("wall", "within noise")
    assert (on_gpu.clock, on_gpu.verdict) == ("GPU", "faster")


def test_engine_starts_that_differ_by_chance_are_seldom_called_a_gain_or_a_loss():
    rng = random.Random(0)

    def side(ms):
        starts = [rng.gauss(ms, 0.02) for _ in range(2)]
        return Latency.of([[rng.gauss(start, 0.05) for _ in range(140)] for start in starts])

    def verdicts(ms):
        return Counter(Comparison.of("", 1, "GPU", side(10), side(ms)).verdict for _ in range(300))

    assert verdicts(10)["within noise"] >= 285
    assert verdicts(9.8)["faster"] >= 285


def test_files_that_were_not_loaded_give_no_figures(run):
    with pytest.raises(MoetuneError, match="vLLM loaded no file"):
        run("auto")
    with pytest.raises(MoetuneError, match="holds no config files"):
        run("triton", folder=".")


def test_our_flag_is_on_one_side_only_and_what_is_left_out_is_said(run):
    outcome = run(backend="triton", config=QWEN | {"num_hidden_layers": 94})
    assert (outcome.comparisons[0].speedup, outcome.output_error) == (1.25, 0.05)
    assert str(outcome.scope) == (
        "One rank of 4 ran, without communication, so a real server gains less. "
        "55 of the model's 94 layers ran."
    )


@pytest.mark.parametrize(("backend", "error"), [("wrong", 1), ("nan", 1000)])
def test_wrong_outputs_in_any_step_are_found(run, backend, error):
    assert run(backend=backend, folder=None).output_error == error


@pytest.mark.parametrize("logits", [[], [3, 4]])
def test_logits_that_do_not_depend_on_the_experts_prove_nothing(logits):
    assert _error({1: logits}, {1: logits}, {1: logits}) is None


def test_fewer_layers_keep_the_lists_that_describe_them_in_step():
    text = {"num_hidden_layers": 3, "layer_types": ["a", "b", "a"], "mrope_section": [1, 2, 3]}
    config = {"text_config": text, "vision_config": {"num_hidden_layers": 3}}
    assert with_layers({"config.json": config}, 2)["config.json"] == config | {
        "text_config": text | {"num_hidden_layers": 2, "layer_types": ["a", "b"]}
    }


@pytest.mark.parametrize(
    ("tuned", "traffic", "pinned", "expected"),
    [
        (result(), None, False, "the tuned files"),
        (against(2, 0.25), "decode", False, "--moe-backend=triton and the tuned files"),
        (against(2, 0.25), "prefill", False, "--moe-backend=triton and the tuned files"),
        (against(2, 0.25), "decode", True, "the tuned files"),
        (against(others={"cutlass": (2, 0.5)}), "prefill", False, "--moe-backend=cutlass"),
        (against(others={"cutlass": (2, 0.5)}), "decode", False, "the tuned files"),
    ],
)
def test_the_command_tries_the_winner_or_else_the_files(tmp_path, tuned, traffic, pinned, expected):
    tuned.write(tmp_path)
    assert str(_setup(tmp_path, traffic, is_pinned=pinned)) == expected


def test_a_tuning_proves_the_winner_of_each_kind_of_traffic():
    tuned = against(2, 1, others={"absent": (3, 0.5)}, options=Options(verify=True))
    server = ServerWork(
        flags=[["--tensor-parallel-size=2"]], packed_files=pack({"config.json": QWEN})
    )
    proven = prove(tuned, server, WORKERS, lambda step: None)
    triton, absent = proven.verifications
    assert (triton.backend, triton.doubt(proven.traffic)) == ("triton", None)
    assert [step.verdict for step in triton.steps] == ["faster"] * 5
    assert absent.doubt(proven.traffic).endswith("timed: vLLM did not start: no such kernel")
    assert gain_of(proven).step == pytest.approx((1.25**3 / 0.99**2) ** 0.2)
    page = render_report(proven)
    assert "<td>decode 16</td><td>10.000</td><td>8.000</td><td>1.250x</td>" in page
    assert "One rank of 2 ran, without communication" in page


@pytest.mark.parametrize(("ranks", "backends"), [(1, []), (4, ["triton"])])
def test_a_decode_step_has_the_tokens_of_all_data_parallel_ranks(ranks, backends):
    tuned = against(0.9, 0.5)
    (part,) = tuned.shapes
    rows = (part.rows[0], part.rows[0].model_copy(update={"tokens": 1024}), part.rows[1])
    default = part.default.model_copy(update={"time_ratios": {8: 0.9, 1024: 1.5, 4096: 0.5}})
    part = part.model_copy(update={"rows": rows, "default": default})
    flags = [f"--data-parallel-size={ranks}"]
    server = ServerWork(flags=[flags], packed_files=pack({"config.json": QWEN}))
    proven = prove(tuned.model_copy(update={"shapes": (part,)}), server, WORKERS, lambda step: None)
    assert [each.backend for each in proven.verifications] == backends


def test_the_engine_is_proven_with_and_without_the_decode_kernel(tmp_path):
    work = ServerWork(flags=[[]], packed_files=pack({"config.json": QWEN}))
    proven = prove(decoding(against(2, 2)), work, WORKERS, lambda step: None)
    found = [(v.decode_kernel, v.site_packages, v.problem) for v in proven.verifications]
    assert found == [(True, "/opt/venv/lib/python3.12/site-packages", ""), (False, "", "")]

    proven.write(tmp_path)
    setup = _setup(tmp_path, None, is_pinned=False)
    next(tmp_path.glob("moetune-decode,*")).write_text("{}")
    server = Server({"config.json": QWEN}, ServerArgs("vllm"))
    with pytest.raises(MoetuneError, match="The decode kernel did not become active"):
        verify(server, setup, [1], [], 1, lambda step: None, WORKERS)


def test_without_the_models_config_nothing_is_proven():
    (only,) = prove(result(), None, WORKERS, lambda step: None).verifications
    assert "needs the model's config" in only.doubt(result().traffic)


def test_a_loss_is_called_one():
    slow, fast = Latency.of([[12, 12.1, 12.2]]), Latency.of([[10, 10.1, 10.2]])
    assert Comparison.of("decode", 1, "wall", without=fast, tuned=slow).verdict == "slower"
