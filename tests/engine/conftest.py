import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from hack.paths import OLD_VLLMS, ROOT, SGLANG, VLLM, WHEELS, prepared

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def plugin(tmp_path_factory):
    """Installed as a user does."""
    folder = tmp_path_factory.mktemp("plugin")
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--find-links", prepared(WHEELS)]
    subprocess.run([*pip, "--target", folder, ROOT / "vllm_plugin"], check=True)
    return folder


@pytest.fixture(scope="module")
def in_vllm(tmp_path_factory):
    """Runs a script of this folder beside the real engines, and returns what it prints last."""

    def run(script, *args, version=None, beside=(), **more):
        path = [HERE, ROOT, ROOT / "tuner_image", prepared(OLD_VLLMS.get(version, SGLANG)), *beside]
        scratch = tmp_path_factory.mktemp("vllm")
        env = {
            "PATH": os.environ["PATH"],
            "HOME": str(scratch),
            "PYTHONPATH": os.pathsep.join(map(str, path)),
            "CUDA_VISIBLE_DEVICES": "",  # Unset, vLLM would put a dummy in Triton's place.
            "VLLM_NO_USAGE_STATS": "1",
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
        } | more
        command = [prepared(VLLM / "bin" / "python"), HERE / script, *args]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        return json.loads(done.stdout.splitlines()[-1]), done.stdout + done.stderr

    return run
