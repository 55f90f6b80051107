"""The comparison around the engine, with this module standing in for the engine's process."""

import os
import random
from collections import Counter

import pytest

from hack.paths import ROOT
from moetune import MoetuneError
from moetune._kernel.protocol import WorkerFactory
from moetune._tuning.verify_server import Comparison, Latency, verify
from tests.samples import H100_FILE, QWEN, result, write_json


class Server:
    def start(self, model, arguments, batches, prompts):
        assert os.listdir(model) == ["config.json"]  # noqa: PTH208
        self.folder = arguments["moe_backend"] == "triton" and os.getenv("VLLM_TUNED_CONFIG_FOLDER")
        if self.folder:
            print(f"Using configuration from {self.folder}/{H100_FILE} for MoE layer.", flush=True)

    def decode(self, batch):
        return {"wall": [ms * (0.8 if self.folder else 1) for ms in (9.9, 10, 10.1)], "GPU": []}

    def prefill(self, tokens):
        times = {"wall": (40, 50, 60), "GPU": (29.99, 30, 30.01)}
        return {c: [ms * (0.99 if self.folder else 1) for ms in each] for c, each in times.items()}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("VLLM_TUNED_CONFIG_FOLDER", "/the/users/own")
    model = str(write_json(tmp_path / "model.json", QWEN))
    result().write(tmp_path / "tuned")
    server = WorkerFactory("tests.unit.tuning.test_verify_server", "Server")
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
    decode, prefill, on_gpu = run("triton")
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


def test_a_loss_is_called_one():
    slow, fast = Latency.of([[12, 12.1, 12.2]]), Latency.of([[10, 10.1, 10.2]])
    assert Comparison.of("decode", 1, "wall", without=fast, tuned=slow).verdict == "slower"
