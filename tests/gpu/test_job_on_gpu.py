"""The Job's own command and task on a real GPU, and then real vLLM on the folder.

MOETUNE_TEST_PAYLOAD may name a copy of the tuner image's /opt/moetune. Run with -s for the tables.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from moetune._kernel.serving import Overrides
from moetune._planning.layers import load_layers
from moetune._records.task import Task
from moetune_operator._tasks.attempt import validate
from tests.samples import QWEN, QWEN_FP8, write_json
from tests.world import World

REST_OF_MODEL = {
    "num_hidden_layers": 2,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 1024,
    "max_position_embeddings": 4096,
    "norm_topk_prob": True,
}
OFFLINE_ENGINE = {
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def run_job(folder, payload, config, tp):
    (layer,) = load_layers(str(write_json(folder / "config.json", config)), None, Overrides())
    pod = World(model={"shape": layer.manifest()}, parallelism=[{"tensor": tp}]).pod
    (container,) = pod["containers"]
    copied_to = pod["initContainers"][0]["command"][-1]
    command = [word.replace(copied_to, payload) for word in container["command"]]
    env = {variable["name"]: variable["value"] for variable in container["env"]}
    outside = {k: v for k, v in os.environ.items() if not k.startswith("KUBE")}
    subprocess.run(command, env=outside | env | {"TMPDIR": str(folder)}, cwd=folder, check=True)
    task = Task.from_variables(env)
    return validate((folder / "moetune-result" / "result.json").read_text(), task.work)


def vllm_log(folder, config, shape):
    # One rank's share as a model of its own, so that one GPU looks up the same file.
    rank = config | REST_OF_MODEL | {"moe_intermediate_size": shape.intermediate}
    model = write_json(folder / "rank" / "config.json", rank).parent
    return subprocess.run(
        [sys.executable, Path(__file__).with_name("serve.py"), model],
        env=os.environ
        | OFFLINE_ENGINE
        | {"VLLM_TUNED_CONFIG_FOLDER": str(folder / "moetune-result")},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ).stdout


@pytest.mark.parametrize(("config", "tp"), [(QWEN_FP8, 4), (QWEN, 1)], ids=["fp8-tp4", "bf16"])
def test_vllm_uses_what_the_job_tunes(tmp_path, config, tp):
    if not (payload := os.environ.get("MOETUNE_TEST_PAYLOAD")):
        from hack.kubelet import link_payload

        payload = str(link_payload(tmp_path / "payload"))
    (part,) = run_job(tmp_path, payload, config, tp).shapes
    assert (part.rows[0].tokens, part.rows[-1].tokens) == (1, 16384)
    assert "wrong output" not in part.dropped

    log = vllm_log(tmp_path, config, part.shape)
    print(*(line for line in log.splitlines() if "Using configuration" in line), sep="\n")
    file = tmp_path / "moetune-result" / part.file
    assert f"Using configuration from {file} for MoE layer" in log
    assert "generated 4 tokens" in log
