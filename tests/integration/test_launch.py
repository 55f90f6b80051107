"""The launcher keeps the image's packages and ours apart, in both directions."""

import os
import shutil
import subprocess
import sys

import pytest

from hack.kubelet import link_payload
from hack.paths import ROOT, VLLM, prepared
from moetune import MoetuneError
from moetune._cli.task import check_engine
from tests.samples import H100_FILE, H100_RECORDING

# Python imports this at start-up wherever the image's packages are in reach.
WITNESS = """
import pathlib, sys
import pydantic
with pathlib.Path(__file__).with_name("seen").open("a") as log:
    print(pathlib.Path(sys.orig_argv[2]).name, pydantic.OLD, file=log)
"""


def test_only_the_engines_process_sees_the_images_packages(tmp_path):
    image = tmp_path / "image"
    image.mkdir()
    (image / "ray.py").write_text("raise ImportError('too old')")
    (image / "pydantic.py").write_text("OLD = 'old'")
    (image / "sitecustomize.py").write_text(WITNESS)
    launcher = link_payload(tmp_path / "payload") / "launch.py"
    command = [sys.executable, launcher, "tune", "--replay", H100_RECORDING, "--out", tmp_path]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(image)}, check=True)
    assert (tmp_path / H100_FILE).exists()
    # The launcher itself, and then the engine's process. Neither the tuner nor Ray.
    assert (image / "seen").read_text().splitlines() == ["tune old", "main.py old"]


def test_an_image_without_vllm_is_told_from_one_with_it(monkeypatch):
    with pytest.raises(MoetuneError, match="The image has no vLLM"):
        check_engine("vllm")
    monkeypatch.setenv("MOETUNE_ENGINE_PYTHON", str(prepared(VLLM / "bin" / "python")))
    check_engine("vllm")


def test_an_unsupported_python_is_named(tmp_path):
    shutil.copy(ROOT / "tuner_image" / "launch.py", tmp_path)
    (tmp_path / "python3.99").mkdir()
    done = subprocess.run([sys.executable, tmp_path / "launch.py"], capture_output=True, text=True)
    assert done.returncode == 2
    assert "needs glibc and one of python3.99" in done.stderr
