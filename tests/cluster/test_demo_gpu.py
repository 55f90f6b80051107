"""`make demo-gpu`, with a stand-in for vLLM and its GPU. All else is as it is there."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from hack.paths import ROOT

STAND_IN = Path(__file__).with_name("stand_in")


def demo(*args, **env):
    command = [sys.executable, "-m", "hack.demo_gpu", "--python", sys.executable, *args]
    return subprocess.run(command, cwd=ROOT, env=os.environ | env, capture_output=True, text=True)


def test_from_one_policy_to_a_confirmed_server_and_its_benchmark():
    done = demo(
        PATH=f"{STAND_IN}:{os.environ['PATH']}",
        PYTHONPATH=f"{STAND_IN}:{ROOT}",
        CUDA_VISIBLE_DEVICES="0",
        RAY_OVERRIDE_RESOURCES=json.dumps({"GPU": 1}),
    )
    assert done.returncode == 0, done.stdout + done.stderr
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    row = "Deployment/qwen3-moe 1 Confirmed [0-9a-f]{12} The plugin serves .*: decode at 1-16"
    assert any(re.fullmatch(row, line) for line in lines)
    assert any(line.endswith("--max-num-seqs=128") for line in lines)  # It got no flag.
    assert "decode 128 after 2048 tokens GPU 10.000 8.000 1.250x faster" in lines
    assert "128 time between tokens (ms) 10.00 8.00 1.25x 1.25x" in lines
    assert "1 throughput (tokens/s) 100.00 125.00 1.25x" in lines


def test_it_says_what_the_machine_lacks():
    assert "This needs an NVIDIA GPU." in demo(PATH="/none").stderr
    assert "has no vLLM" in demo(PATH=str(STAND_IN)).stderr
