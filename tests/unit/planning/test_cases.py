"""Configs whose layers differ from what their sizes suggest, with model-labelled answers."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from moetune import MoetuneError, plan
from moetune._cli.app import app
from moetune._tuning import verify_server
from tests.samples import BLOCK_FP8, H100, QWEN, QWEN_FP8, write_json

CASES = json.loads((Path(__file__).parents[2] / "cases" / "plans.json").read_text())


@pytest.fixture
def run(tmp_path):
    def plan(config, *flags):
        path = write_json(tmp_path / "config.json", config)
        return CliRunner().invoke(app, ["plan", str(path), *flags], catch_exceptions=False).stdout

    return plan


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_case(run, case):
    flags, expect = [*case["flags"], "--device-name", case["device"], "--json"], case["expect"]
    if "refuse" in expect:
        with pytest.raises(MoetuneError, match=expect["refuse"]) as refusal:
            run(case["config"], *flags)
        assert expect.get("not", "\0") not in str(refusal.value)
        return
    shapes = json.loads(run(case["config"], *flags))["shapes"]
    if "files" not in expect:
        assert [{key: shape[key] for key in expect} for shape in shapes] == [expect]
        return
    assert [shape["file"] for shape in shapes] == expect["files"]
    assert {shape["gated"] for shape in shapes} == {expect.get("gated", True)}


@pytest.mark.parametrize(
    ("pattern", "why"),
    [
        ("re:(.|.|..?)*(?<!s)(?<!j)(?<!2)\\1$x", "take over 2 s"),
        ("re:((a{999}){999}){999}", "is too large"),
        ("re:(", "is no regular expression"),
    ],
)
def test_a_hostile_pattern_is_refused(tmp_path, pattern, why):
    config = QWEN | {"quantization_config": BLOCK_FP8 | {"ignore": [pattern]}}
    with pytest.raises(MoetuneError, match=why):
        plan(write_json(tmp_path / "config.json", config))


def test_it_says_whether_the_gpu_is_likely_to_read_the_file(run):
    assert "is Triton, which reads this file" in run(QWEN_FP8, "--device-name", H100)
    assert "ignores this file. To use it, start" in run(QWEN, "--device-name", H100)
    assert "likely to read this file on: A100, L4, L40S, MI300X." in run(QWEN)
    (shape,) = json.loads(run(QWEN_FP8, "--device-name", "NVIDIA A100", "--json"))["shapes"]
    assert (shape["backend"], shape["reads_file"]) == ("Marlin", False)


def test_verify_gives_the_servers_flags_to_the_engine(monkeypatch, tmp_path):
    empty = {"steps": (), "comparisons": (), "scope": {}, "site_packages": ""}
    calls, nothing = [], [verify_server.Outcome(**empty, output_error=0.16)]
    monkeypatch.setattr(verify_server, "verify", lambda *args: calls.append(args[:3]) or nothing)
    model = write_json(tmp_path / "config.json", QWEN)
    line = f"vllm serve {model} -tp 2 -ep --eplb-config.num_redundant_experts 8 --api-key secret"
    done = CliRunner().invoke(
        app, ["verify", "--configs", "tuned", "--context=99", "--server-args", line]
    )
    flags = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
    flags["eplb_config"] = {"num_redundant_experts": 8}
    ((server, (setup,), sizes),) = calls
    assert (server.args.keywords(), server.files["config.json"]) == (flags, QWEN)
    assert (setup, sizes.context) == (verify_server.Change(Path("tuned")), 99)
    assert "gives other outputs with the tuned files" in str(done.exception)


def test_it_says_when_it_is_unsure(run):
    assert "Unsure" not in run(QWEN)
    assert "Unsure: The model type novel is none" in run(QWEN | {"model_type": "novel"})


def test_a_servers_arguments_take_the_place_of_the_options(run):
    line = "vllm serve acme/moe --tensor_parallel_size=2 -dp 2 \\\n -q fp8 --api-key secret"
    options = "--tp", "2", "--dp", "2", "--quantization", "fp8"
    assert run(QWEN, "--server-args", line) == run(QWEN, *options)
    sglang = "python -m sglang.launch_server --tp 8 --ep 4"
    assert "E=32 N=384" in run(QWEN, "--server-args", sglang)
    assert "on: A100, L4, L40S, H100" in run(QWEN, "--server-args=--moe-backend triton")


@pytest.mark.parametrize(
    ("flags", "why"),
    [
        (["--server-args", "-tp 2", "--tp", "4"], "takes the place of --tp"),
        (["--server-args", "-tp two"], "gives --tensor-parallel-size no value"),
        (["--server-args", "-tp 0"], "parallelism is wrong"),
        (["--server-args", "--config more.yaml"], "cannot read a --config file"),
        (["--server-args", "'open"], "is no command line"),
        (["--server-args", "\u2013tp 2"], "in place of a hyphen"),
        (["--server-args", "-q nvfp4_per_token"], "nvfp4_per_token, whose kernels read no config"),
        (["--server-args", "-q novel"], "not known, by its --quantization novel"),
        (["--server-args", "-q awq"], "not known, by its --quantization awq"),
        (["--tp", "8", "--ep-size", "4"], "among all ranks or none"),
        (["--engine", "sglang", "--tp", "8", "--ep-size", "3"], "size of 3 does not divide TP 8"),
    ],
)
def test_bad_options_are_named(run, flags, why):
    with pytest.raises(MoetuneError, match=why):
        run(QWEN, *flags)


@pytest.mark.parametrize(
    "line",
    [
        "# -tp 8\r\nexport VLLM_BATCH_INVARIANT=1\r\nvllm serve \\\r\n  -tp 2 >log 2>&1 &\r\n",
        "VLLM_BATCH_INVARIANT=1 vllm serve --api-key a#b\n  -tp 2\nvllm bench serve -tp 4",
        "\ufeffVLLM_BATCH_INVARIANT=1 -tp\xa02 --max-num-batched-tokens 16K",
        "docker run -q -e VLLM_BATCH_INVARIANT=1 vllm/vllm-openai:v0.36.0 --model a/b -tp 2",
    ],
)
def test_a_pasted_command(run, line):
    flags = "--server-args", line, "--device-name", H100, "--json"
    (shape,) = json.loads(run(QWEN_FP8, *flags))["shapes"]
    assert (shape["intermediate"], shape["reads_file"]) == (384, False)


@pytest.mark.parametrize(
    "line",
    [
        """vllm serve --hf-overrides '{"text_config": {"num_experts": 64}}'""",
        "vllm serve --hf_overrides.text_config.num_experts=64",
        """sglang serve --json-model-override-args '{"text_config": {"num_experts": 64}}'""",
    ],
)
def test_a_nested_override_counts(run, line):
    assert "E=64 " in run(
        {"model_type": "qwen3_vl_moe", "text_config": QWEN}, "--server-args", line
    )


def test_a_method_that_quantises_an_fp8_checkpoint_again_counts(run):
    with pytest.raises(MoetuneError, match="mxfp8, whose kernels read no config"):
        run(QWEN_FP8, "--server-args", "--quantization-config.moe mxfp8")


@pytest.mark.parametrize(
    "scheme",
    [
        BLOCK_FP8 | {"weight_block_size": ["128", "128"]},
        {"quant_method": "gptq", "bits": "4", "group_size": 128},
        {"quant_method": "awq", "bits": 4, "group_size": "128"},
        {
            "quant_method": "compressed-tensors",
            "config_groups": {"a": {"targets": ["Linear"], "weights": {"num_bits": "8"}}},
        },
    ],
)
def test_a_number_that_is_written_as_text_is_named(run, scheme):
    with pytest.raises(MoetuneError, match=r"its \w+ is .*'\d+'.*, which is text"):
        run(QWEN | {"quantization_config": scheme})


@pytest.mark.parametrize(
    "flag", ["--enable-deterministic-inference", "--moe-a2a-backend=deepep --tp 2"]
)
def test_an_sglang_server_that_reads_no_file_is_not_tuned(tmp_path, flag):
    line = f"sglang serve --model-path {write_json(tmp_path / 'config.json', QWEN)} {flag}"
    done = CliRunner().invoke(app, ["tune", "--server-args", line, "--out", str(tmp_path / "out")])
    assert "under which SGLang reads no file" in str(done.exception)
