"""Real Ray nodes on loopback. Their GPUs are simulated: only a number that Ray hands out."""

import json
import os
import subprocess
import sys

import pytest

from hack.paths import ROOT
from moetune._runner.ray_runtime import private_ray_home
from tests.samples import H100_RECORDING

# In a process of its own, since Ray reads its settings once.
SCRIPT = """
import json, os, subprocess, sys
from ray.cluster_utils import Cluster
from moetune._kernel.benchmark import BenchmarkRequest
from moetune._kernel.setup import BenchmarkSpec
from moetune._runner.ray_benchmarker import open_benchmarker
from moetune._kernel.protocol import WorkerFactory, Workers
from tests import faulty_engine as engine
from tests.samples import SHAPE

cluster = Cluster()
try:
    for node, gpus in enumerate([2, 1]):
        # A folder for each, as machines do not share a cache.
        folder = f"{os.environ['HOME']}/node{node}"
        os.makedirs(f"{folder}/ray")
        os.environ.update(TEST_NODE=str(node), TMPDIR=folder)
        first = {} if node else {"include_dashboard": False, "temp_dir": os.environ["HOME"]}
        cluster.add_node(num_cpus=2, num_gpus=gpus, object_store_memory=80 * 2**20, **first)
    factories = [WorkerFactory(engine.__name__, name) for name in ("Witness", "Compiler")]
    with open_benchmarker(Workers(*factories, needs_gpu=True), cluster.address) as benchmarker:
        benchmarker.load(BenchmarkSpec(SHAPE, (8,)))
        requests = [BenchmarkRequest((engine.GOOD,), tokens, 2) for tokens in [1, 2, 4, 8, 1]]
        outcomes = benchmarker.run(requests)
    replay = ["tune", "--replay", sys.argv[1], "--effort=quick", "--out", sys.argv[2]]
    replay += ["--ray-address", cluster.address]
    subprocess.run([sys.executable, "-m", "moetune", *replay], check=True)
    print(json.dumps([outcome[engine.GOOD].repetitions for outcome in outcomes]))
finally:
    cluster.shutdown()
"""
LOCAL_SCRIPT = """
import json, os
from moetune._kernel.benchmark import BenchmarkRequest
from moetune._kernel.setup import BenchmarkSpec
from moetune._runner.ray_benchmarker import open_benchmarker
from moetune._kernel.protocol import WorkerFactory, Workers
from tests import faulty_engine as engine
from tests.samples import SHAPE

def places():
    outcomes = benchmarker.run([BenchmarkRequest((engine.GOOD,), tokens, 2) for tokens in (1, 2)])
    found = (outcome[engine.GOOD].repetitions for outcome in outcomes)
    return sorted((gpu, parent == os.getpid()) for parent, gpu in found)

factories = [WorkerFactory(engine.__name__, name) for name in ("Child", "Compiler")]
with open_benchmarker(Workers(*factories, needs_gpu=True)) as benchmarker:
    benchmarker.load(BenchmarkSpec(SHAPE, (8,)))
    before = places()
    (killed,) = benchmarker.run([BenchmarkRequest((engine.KILLED,), 1, 2)])
    print(json.dumps([before, killed[engine.KILLED].reason, places()]))
"""


@pytest.mark.parametrize("ray_sets_variable", [True, False])  # In vLLM's ROCm image it does not.
def test_each_gpu_of_a_pod_gets_a_process_that_was_started_ahead_of_ray(ray_sets_variable):
    # A third is visible, but Ray hands out only two.
    gpus = {"CUDA_VISIBLE_DEVICES": "3,5,6", "RAY_OVERRIDE_RESOURCES": '{"GPU": 2}'}
    env = os.environ | gpus | {"PYTHONPATH": str(ROOT)}
    env["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"] = str(int(not ray_sets_variable))
    env.pop("OMP_NUM_THREADS", None)
    command = [sys.executable, "-c", LOCAL_SCRIPT]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    before, reason, after = json.loads(done.stdout.splitlines()[-1])
    assert before == [[3, True], [5, True]]
    assert "for lack of memory" in reason
    assert [gpu for gpu, _ in after] == [3, 5]
    assert sorted(early for _, early in after) == [False, True]


def test_work_spreads_over_every_gpu_of_every_node(tmp_path):
    with private_ray_home() as (_, private):
        env = os.environ | private | {"PYTHONPATH": str(ROOT)}
        command = [sys.executable, "-c", SCRIPT, H100_RECORDING, tmp_path]
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    places = json.loads(done.stdout.splitlines()[-1])
    assert sorted(places[:3]) == [[0, 0], [0, 1], [1, 0]]
    assert places[4] == places[0]
    assert (tmp_path / "result.json").exists()


def test_a_cluster_that_is_not_there_is_said_at_once(moetune):
    done = moetune(
        "tune", "--replay", H100_RECORDING, "--out", "out", "--ray-address", "127.0.0.1:1"
    )
    assert done.returncode == 2
    assert "Cannot reach Ray at 127.0.0.1:1" in done.stderr
