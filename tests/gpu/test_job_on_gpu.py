"""The Job's own command and task on a real GPU, and then real vLLM on the folder.

MOETUNE_TEST_PAYLOAD may name a copy of the tuner image's /opt/moetune. Run with -s for the tables.
"""

import os
import shlex
import subprocess

import pytest

from moetune import Result
from moetune._kernel.serving import Overrides
from moetune._planning.layers import read_model
from moetune._planning.source import Description
from moetune._records.task import Task
from moetune_operator._tasks.attempt import validate
from tests.gpu.engine import REST_OF_MODEL, serve_and_generate
from tests.samples import QWEN, QWEN_FP8, write_json
from tests.world import World


def run_job(folder, payload, config, tp):
    (layer,) = read_model(Description(config), Overrides(), "the model")[0]
    spec = {"model": {"shape": layer.manifest()}, "parallelism": [{"tensor": tp}]}
    pod = World(**spec, tuning={"effort": "quick"}).pod
    (container,) = pod["containers"]
    copied_to = pod["initContainers"][0]["command"][-1]
    command = [word.replace(copied_to, payload) for word in container["command"]]
    env = {variable["name"]: variable["value"] for variable in container["env"]}
    outside = {k: v for k, v in os.environ.items() if not k.startswith("KUBE")}
    subprocess.run(command, env=outside | env | {"TMPDIR": str(folder)}, cwd=folder, check=True)
    task = Task.from_variables(env)
    return validate((folder / "moetune-result" / "result.json").read_text(), task.work)


@pytest.mark.parametrize(("config", "tp"), [(QWEN_FP8, 4), (QWEN, 1)], ids=["fp8-tp4", "bf16"])
def test_vllm_uses_what_the_job_tunes(tmp_path, config, tp):
    if not (payload := os.environ.get("MOETUNE_TEST_PAYLOAD")):
        from hack.kubelet import link_payload

        payload = str(link_payload(tmp_path / "payload"))
    (part,) = run_job(tmp_path, payload, config, tp).shapes
    assert (part.rows[0].tokens, part.rows[-1].tokens) == (1, 16384)
    assert "wrong output" not in part.dropped

    # One rank's share as a model of its own, so that one GPU looks up the same file.
    rank = config | REST_OF_MODEL | {"moe_intermediate_size": part.shape.intermediate}
    model = write_json(tmp_path / "rank" / "config.json", rank).parent
    tuned, log = tmp_path / "moetune-result", tmp_path / "vllm.log"
    assert serve_and_generate([model, "--moe-backend=triton"], tuned, log) == 4
    assert f"Using configuration from {tuned / part.file} for MoE layer" in log.read_text()


def test_a_server_loads_the_file_of_a_tuning_that_was_given_only_its_arguments(tmp_path, moetune):
    config = QWEN | REST_OF_MODEL | {"moe_intermediate_size": 192}
    model = write_json(tmp_path / "model" / "config.json", config).parent
    arguments = [str(model), "--quantization", "fp8_per_block"]
    tuned, log = tmp_path / "tuned", tmp_path / "vllm.log"
    done = moetune("tune", "--server-args", shlex.join(arguments), "--effort=quick", "--out", tuned)
    assert done.returncode == 0, done.stderr
    print(done.stdout)
    result = Result.read(tuned / "result.json")
    (part,) = result.shapes
    assert (result.planning.source, part.shape.intermediate) == ("engine", 256)

    assert serve_and_generate(arguments, tuned, log) == 4
    assert f"Using configuration from {tuned / part.file} for MoE layer" in log.read_text()
