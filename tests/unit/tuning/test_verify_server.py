"""The comparison around the engine, with a stand-in for the engine's process."""

import json
import random
import shlex
from collections import Counter
from types import SimpleNamespace

import pytest

from hack.paths import ROOT
from moetune import MoetuneError
from moetune._cli.results import _change
from moetune._output.html import render_report
from moetune._planning.drafts import draft_files
from moetune._planning.server_args import ServerArgs
from moetune._records.options import Options
from moetune._records.server import ServerWork, pack
from moetune._records.verdict import choose
from moetune._tuning import run as tuning
from moetune._tuning.engine_plan import Server, Sizes
from moetune._tuning.fewer_layers import with_layers
from moetune._tuning.latency import Comparison, step_of
from moetune._tuning.prove import prove
from moetune._tuning.verify_server import Change, verify
from tests.samples import EAGLE, QWEN, SHAPE, against, result, with_plugin
from tests.whole_engine import SITE, STARTS, WORKERS


@pytest.fixture(autouse=True)
def starts(monkeypatch, tmp_path):
    """Returns the arguments of each engine that has started."""
    (path := tmp_path / "starts").touch()
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("VLLM_TUNED_CONFIG_FOLDER", "/the/users/own")
    monkeypatch.setenv(STARTS, str(path))
    return lambda: list(map(json.loads, path.read_text().splitlines()))


@pytest.fixture
def run(tmp_path):
    result().write(tmp_path / "tuned")

    def run(line="", backend="triton", folder="tuned", runs=1, sizes=None, files=(), **config):
        args = ServerArgs.parse("vllm", ["-tp", "4", *shlex.split(line)])
        setup = Change(folder and tmp_path / folder, backend)
        server = Server({"config.json": QWEN | config} | dict(files), args)
        sizes = sizes or Sizes([16], [512])
        return verify(server, [setup], sizes, (runs, runs), lambda step: None, WORKERS)[0]

    return run


def proven(tuned, line="", **config):
    flags = [ServerArgs.parse("vllm", shlex.split(line)).for_tuner()]
    files = pack({"config.json": QWEN | config})
    work = ServerWork(flags=flags, packed_files=files)
    return prove(tuned, work, WORKERS, lambda step: None)


def test_only_a_gain_beyond_the_spread_is_called_one(run, starts):
    outcome = run(runs=2)
    _, decode, prefill, on_gpu = outcome.comparisons
    assert (decode.speedup, decode.verdict) == (1.25, "faster")
    assert decode.without.run_medians_ms == (10, 10)
    assert (prefill.clock, prefill.verdict) == ("wall", "within noise")
    assert (on_gpu.clock, on_gpu.verdict) == ("GPU", "faster")
    assert [step.title for step in outcome.steps] == ["decode 16 after 2048 tokens", "prefill 512"]
    assert [each.get("moe_backend") for each in starts()] == [None, "triton", "triton", None]


@pytest.mark.parametrize("own_starts", [1, 2])
def test_engine_starts_that_differ_by_chance_are_seldom_called_a_gain_or_a_loss(own_starts):
    rng = random.Random(0)

    def side(ms, count):
        starts = [rng.gauss(ms, 0.02) for _ in range(count)]
        return [[rng.gauss(start, 0.05) for _ in range(24)] for start in starts]

    def verdicts(ms):
        sides = ((side(10, 2), side(ms, own_starts)) for _ in range(300))
        return Counter(Comparison.of("decode", 1, "GPU", *each).verdict for each in sides)

    assert verdicts(10)["within noise"] >= 297
    assert verdicts(9.7)["faster"] >= 285
    assert verdicts(10.3)["slower"] >= 285


@pytest.mark.parametrize(
    ("gpu", "wall", "expected", "note"),
    [
        # As on an H100: the host took 3% longer by chance, while the GPU had less to do.
        ((1, 0.8), (2.09, 2.15), ("GPU", 1, 0.8, "faster"), "the host bounds this step, at 2.1 ms"),
        ((1, 0.8), (2, 2.4), ("wall", 2, 2.4, "slower"), "and these are its times"),
        ((1, 0.8), (2, 1.5), ("GPU", 1, 0.8, "faster"), "at 1.5 ms"),
        ((1, 1.2), (2, 1.5), ("GPU", 1, 1.2, "slower"), "at 1.5 ms"),
        ((1, 0.8), (1.02, 0.83), ("GPU", 1, 0.8, "faster"), None),
    ],
)
def test_a_steps_times_and_verdict_come_from_one_clock(gpu, wall, expected, note):
    def on(clock, before, after):
        return Comparison.of("decode", 1, clock, [[before] * 3] * 2, [[after] * 3])

    step = step_of(on("GPU", *gpu), on("wall", *wall), 2048)
    assert (step.clock, step.before_ms, step.after_ms, step.outcome) == expected
    assert step.note.endswith(note) if note else not step.note


def test_files_that_were_not_loaded_give_no_figures(run):
    assert "vLLM loaded no file" in str(run(backend=None))
    with pytest.raises(MoetuneError, match="holds no config files"):
        run(folder=".")


def test_our_flag_is_on_one_side_only_and_what_is_left_out_is_said(run):
    outcome = run(num_hidden_layers=94)
    assert (outcome.comparisons[0].speedup, outcome.output_error) == (1.25, 0.05)
    assert str(outcome.scope) == (
        "One rank of 4 ran, without communication, so a real server gains less. "
        "55 of the model's 94 layers ran."
    )


@pytest.mark.parametrize(("backend", "error"), [("wrong", 1), ("nan", 1000)])
def test_wrong_outputs_are_found(run, backend, error):
    assert run(backend=backend, folder=None).output_error == error


def test_a_layer_that_cannot_run_alone_proves_nothing():
    (only,) = checks(done := proven(against(2, 2), has_own_layer=True))
    assert only.doubt(done.traffic) == "the whole engine's outputs could not be compared"


def test_both_sides_run_with_the_flags_that_change_a_step(run, starts):
    line = "--kv-cache-dtype fp8 -ac.backend=FLASHINFER --enforce-eager --cpu-offload-gb 2.5 -O1"
    run(f"{line} --cpu-offload-params experts mlp --spec-method ngram --spec-tokens 2 --seed 1")
    expected = {
        "kv_cache_dtype": "fp8",
        "attention_config": {"backend": "FLASHINFER"},
        "enforce_eager": True,
        "cpu_offload_gb": 2.5,
        "cpu_offload_params": ["experts", "mlp"],
        "optimization_level": 1,
        "spec_tokens": 2,
    }
    stock, ours = starts()
    assert (expected.items() <= stock.items(), ours) == (True, stock | {"moe_backend": "triton"})
    assert stock.keys().isdisjoint(("seed", "cudagraph_capture_sizes"))


def test_a_draft_model_runs_from_its_config_or_is_said_to_be_left_out(run, starts):
    line = "--spec-method eagle3 --spec-model acme/draft --spec-tokens 2"
    assert not run(line, files=draft_files("acme/draft", {"config.json": EAGLE})).scope.left_out
    stock = starts()[0]
    assert stock["speculative_config"] == {"model": f"{stock['model']}/draft-acme_draft"}
    assert stock["cudagraph_capture_sizes"] == [4, 8, 16, 24, 48, 512]
    assert "could not be read: the draft model" in str(run(line).scope)
    assert "spec" not in " ".join(starts()[-1])
    assert "proposed next to nothing" in str(run("--spec-method ngram --spec-tokens 2").scope)


def test_steps_are_cut_to_what_the_model_and_its_cache_hold(run, starts):
    outcome = run(sizes=Sizes(), max_position_embeddings=2048, kv_tokens=100_000)
    assert [(step.size, step.context) for step in outcome.steps] == [
        *((batch, 1936) for batch in (1, 16, 32)),
        *((512, None), (2047, None)),
    ]
    assert (outcome.scope.batch_limit, starts()[0]["max_model_len"]) == (32, 2048)
    with pytest.raises(MoetuneError, match="cannot hold 1 x 2048 tokens"):
        run(kv_tokens=1000)


def checks(done):
    return [each for setup in done.setups for each in setup.verifications]


def with_kernels(**options):
    options = {"verify_kernels": True, "compare_backends": True} | options
    return with_plugin(with_plugin(against(2, 2, options=Options(**options)), "triton"))


def test_a_flag_that_would_change_the_all_to_all_backend_is_never_proven(starts):
    (only,) = checks(proven(against(2, 2), "-tp 2 -ep", all_to_all="one_sided"))
    assert "from one_sided to allgather_reducescatter" in only.doubt(result().traffic)
    assert starts() == []
    assert checks(proven(against(2, 2), "-tp 2 -ep"))[0].doubt(result().traffic) is None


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
    assert str(_change(tmp_path, traffic, is_pinned=pinned, plugin=True)) == expected


def test_a_tuning_proves_the_winner_of_each_kind_of_traffic():
    tuned = against(2, 1, others={"absent": (3, 0.5)}, options=Options(verify=True))
    done = proven(tuned, "-tp 2")
    triton, absent = checks(done)
    assert triton.doubt(done.traffic) is None
    assert [step.verdict for step in triton.steps] == ["faster"] * 5
    assert absent.doubt(done.traffic).endswith("timed: vLLM did not start: no such kernel")
    assert choose(done).winner.step == pytest.approx((1.25**3 / 0.98**2) ** 0.2)
    page = render_report(done)
    assert "decode 16 after 2048 tokens</td><td>GPU</td><td>10.000</td><td>8.000</td>" in page
    assert "faster; the host bounds this step, at 49.0 ms" in page
    assert "One rank of 2 ran, without communication" in page


@pytest.mark.parametrize(("ranks", "backends"), [(1, []), (4, ["triton"])])
def test_a_decode_step_has_the_tokens_of_all_data_parallel_ranks(ranks, backends):
    tuned = against(0.9, 0.5)
    (part,) = tuned.shapes
    rows = (part.rows[0], part.rows[0].model_copy(update={"tokens": 1024}), part.rows[1])
    default = part.default.model_copy(update={"time_ratios": {8: 0.9, 1024: 1.5, 4096: 0.5}})
    part = part.model_copy(update={"rows": rows, "default": default})
    table = part.tables[0].model_copy(update={"speedups": default.time_ratios})
    done = proven(tuned.with_shapes([part.model_copy(update={"tables": (table,)})]), f"-dp {ranks}")
    assert [each.backend for each in done.setups if each.verifications] == backends


def test_the_set_ups_share_the_stock_engines_starts_and_the_models_folder(starts, tmp_path):
    done = proven(with_kernels())
    found = [(v.site_packages, v.problem) for v in checks(done)]
    assert found == [("", ""), (SITE, ""), (SITE, "")]
    assert [each.get("moe_backend") for each in starts()] == [None, "triton", "triton", None, None]
    assert len({each["model"] for each in starts()}) == 1

    done.write(tmp_path)
    setup = _change(tmp_path, None, is_pinned=False, plugin=True)
    for table in tmp_path.glob("moetune-table,*"):
        table.write_text("{}")
    server = Server({"config.json": QWEN}, ServerArgs("vllm"))
    (failure,) = verify(server, [setup], Sizes([1], []), (1, 1), lambda step: None, WORKERS)
    assert "The plugin did not serve: it cannot use" in str(failure)


@pytest.mark.parametrize(
    ("how", "problems", "count"),
    [
        ({"options": {"compare_backends": False}}, [""], 3),
        ({"options": {"verify_kernels": False}}, [""], 3),
        ({"site_packages": "/src"}, ["", *["not installed in a site-packages"] * 2], 3),
        ({"line": "-dp 2"}, ["", *["neither data parallelism"] * 2], 3),
        (
            {"line": "-dp 2 -ep --all2all-backend deepep_v2"},
            ["all-to-all backend", "neither", "neither"],
            0,
        ),
        ({"line": "--kv-cache-dtype a=b"}, ["cannot be tried with --kv-cache-dtype"] * 3, 0),
    ],
)
def test_no_engine_starts_for_a_set_up_that_the_job_could_not_use(starts, how, problems, count):
    done = proven(with_kernels(**how.pop("options", {})), **how)
    for each, problem in zip(checks(done), problems, strict=True):
        assert (problem in each.problem, bool(each.steps)) == (True, not problem)
    assert len(starts()) == count


def test_a_results_seconds_include_its_verification(monkeypatch):
    clock = iter([100, 528])
    monkeypatch.setattr(tuning, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    monkeypatch.setattr(tuning, "_Run", lambda *args: SimpleNamespace(result=result))
    assert tuning.run([SHAPE], Options(verify=True), tuning.RunContext(WORKERS)).seconds == 428


def test_without_the_models_config_nothing_is_proven():
    (only,) = checks(prove(result(), None, WORKERS, lambda step: None))
    assert "needs the model's config" in only.doubt(result().traffic)
