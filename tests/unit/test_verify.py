"""The comparison around the engine, with this module standing in for the engine's process."""

import os

import pytest

from hack.paths import ROOT
from moetune import MoetuneError
from moetune._measure.protocol import Recipe
from moetune._verify import Comparison, Latency, verify
from tests.samples import H100_FILE, QWEN, result, write_json


class Server:
    def start(self, model, arguments, batches, prompts):
        assert os.listdir(model) == ["config.json"]  # noqa: PTH208
        self.folder = arguments["moe_backend"] == "triton" and os.getenv("VLLM_TUNED_CONFIG_FOLDER")
        if self.folder:
            print(f"Using configuration from {self.folder}/{H100_FILE} for MoE layer.", flush=True)

    def decode(self, batch):
        return [ms * (0.8 if self.folder else 1) for ms in (9.9, 10, 10.1)]

    def prefill(self, tokens):
        return [ms * (0.99 if self.folder else 1) for ms in (40, 50, 60)]


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("VLLM_TUNED_CONFIG_FOLDER", "/the/users/own")
    model = str(write_json(tmp_path / "model.json", QWEN))
    result().write(tmp_path / "tuned")
    server = Recipe("tests.unit.test_verify", "Server")
    return lambda backend, folder="tuned": verify(
        model,
        tmp_path / folder,
        {"moe_backend": backend},
        [16],
        [512],
        2,
        lambda step: None,
        server,
    )


def test_only_a_gain_beyond_the_spread_is_called_one(run):
    decode, prefill = run("triton")
    assert (decode.speedup, decode.verdict) == (1.25, "faster")
    assert decode.without.run_medians_ms == (10, 10)
    assert prefill.verdict == "within noise"


def test_files_that_were_not_loaded_give_no_figures(run):
    with pytest.raises(MoetuneError, match="vLLM loaded no file"):
        run("auto")
    with pytest.raises(MoetuneError, match="holds no config files"):
        run("triton", folder=".")


def test_a_loss_is_called_one():
    slow, fast = Latency.of([[12, 12.1, 12.2]]), Latency.of([[10, 10.1, 10.2]])
    assert Comparison.of("decode", 1, without=fast, tuned=slow).verdict == "slower"
