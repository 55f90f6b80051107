"""The whole engine on a real GPU, with and without our set-up. The tests may share one GPU."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from moetune._planning.drafts import draft_files
from moetune._planning.server_args import ServerArgs
from moetune._records.verification import MAX_OUTPUT_ERROR
from moetune._tuning.engine_plan import Server, Sizes
from moetune._tuning.verify_server import Change, verify
from tests.gpu.engine import OFFLINE_ENGINE
from tests.samples import EAGLE, WHOLE_MODEL, write_json

LITTLE_MEMORY = {"gpu_memory_utilization": 0.1, "kv_cache_memory_bytes": 2**30}
SERVERS = {
    "graphs": "-cc.mode=0",
    "tp": "-tp 4 -cc.mode=0",
    "dp-ep": "-tp 2 -dp 2 -ep --enforce-eager",
    "eagle": "--spec-method eagle3 --spec-model draft --spec-tokens 2 -cc.mode=0",
    "offloaded": "--cpu-offload-gb 0.5 --kv-cache-dtype fp8 --enforce-eager",
}


@pytest.mark.parametrize("name", SERVERS)
def test_triton_gives_the_outputs_of_the_servers_own_backend(monkeypatch, name):
    for variable, value in OFFLINE_ENGINE.items():
        monkeypatch.setenv(variable, value)
    model = WHOLE_MODEL | {"num_hidden_layers": 8 if name == "eagle" else 2}  # EAGLE taps three.
    files = {"config.json": model} | draft_files("draft", {"config.json": EAGLE})
    server = Server(files, ServerArgs.parse("vllm", SERVERS[name].split()), LITTLE_MEMORY)
    sizes = Sizes(batches=(1, 16), prompts=(1024,))
    (found,) = verify(server, [Change(None, "triton")], sizes, (1, 1), print)
    print(found)
    assert [step.size for step in found.steps] == [1, 16, 1024]
    assert (found.scope.absent_ranks, found.scope.left_out) == (3 * ("-tp" in SERVERS[name]), ())
    assert found.output_error < MAX_OUTPUT_ERROR / 2


def test_each_single_fault_among_128_experts_is_found(tmp_path):
    model = write_json(tmp_path / "model" / "config.json", WHOLE_MODEL).parent
    command = [
        sys.executable,
        Path(__file__).with_name("spoil_experts.py"),
        model,
        json.dumps(LITTLE_MEMORY),
    ]
    done = subprocess.run(command, env=os.environ | OFFLINE_ENGINE, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]
    errors = json.loads((model / "errors.json").read_text())
    print(errors)
    assert errors.pop("nothing") < MAX_OUTPUT_ERROR / 2
    assert (len(errors), min(errors.values()) > MAX_OUTPUT_ERROR) == (6, True)


def test_humming_is_timed_as_the_default_for_int4(tmp_path, moetune):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    int4 = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    config = WHOLE_MODEL | {"quantization_config": int4 | {"config_groups": groups}}
    model = write_json(tmp_path / "model" / "config.json", config).parent
    more = ["--tokens=1,64,1024", "--effort=quick", "--out", tmp_path / "tuned"]
    done = moetune("tune", model, *more, **OFFLINE_ENGINE)
    print(done.stdout, done.stderr)
    (shape,) = json.loads((tmp_path / "tuned" / "result.json").read_text())["shapes"]
    default = shape["default"]
    assert (default["backend"], default["problem"], len(default["time_ratios"])) == (
        "HUMMING",
        "",
        3,
    )


def test_the_clock_counts_the_gpus_work_and_not_its_waits_for_the_host():
    import torch

    from moetune._worker.vllm.server.gpu_clock import GpuClock

    graph, counts = torch.cuda.CUDAGraph(), torch.zeros(2**20, device="cuda")
    with torch.cuda.graph(graph):
        counts += 1
    clock = GpuClock()

    def step():  # The host takes 200 ms, and gives the GPU under one.
        for _ in range(100):
            graph.replay()
            time.sleep(0.002)

    runner = SimpleNamespace(execute_model=step, sample_tokens=lambda: time.sleep(0.005))
    with clock.running(runner):
        for _ in range(3):
            runner.execute_model()
            runner.sample_tokens()
    times = clock.read()
    print(times)
    assert (len(times), 0 < min(times) < 20) == (3, True)
