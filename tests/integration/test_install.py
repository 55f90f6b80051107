"""Installs as a user does, far from the checkout, from wheels that were downloaded before."""

import shutil
import subprocess
import sys

import pytest

from hack.paths import ROOT, WHEELS, prepared
from tests.samples import H100_FILE, H100_RECORDING


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_tuner_replays(source, tmp_path):
    # A repository of the files as they are now, committed or not.
    repo = tmp_path / "repo"
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (repo / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, repo / name, follow_symlinks=False)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for step in (["init"], ["add", "."], ["commit", "-m", "all"]):
        run("git", *identity, *step, cwd=repo)

    pip = (sys.executable, "-m", "pip")
    offline = ("--no-index", "--find-links", prepared(WHEELS))
    requirement = f"moetune[tuner] @ git+file://localhost{repo}"
    if source == "wheel":
        run(*pip, "wheel", *offline, "--no-deps", repo, cwd=tmp_path)
        requirement = f"{next(tmp_path.glob('moetune-*.whl'))}[tuner]"
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    run("env/bin/pip", "install", "--no-compile", *offline, requirement, cwd=tmp_path)
    shutil.rmtree(repo)

    shown = run("env/bin/moetune", "tune", "--replay", H100_RECORDING, "--out", "out", cwd=tmp_path)
    # It has the plugin's code, but nothing that vLLM would load or that the plugin's wheel owns.
    site = next(tmp_path.glob("env/lib/*/site-packages"))
    assert (site / "moetune/_plugin/kernels/decode.py").is_file()
    assert "vllm" not in next(site.glob("moetune-*/entry_points.txt")).read_text()
    assert not list(site.glob("moetune_vllm_plugin*"))
    assert "REPLAY" in shown
    assert (tmp_path / "out" / H100_FILE).exists()
    assert "kopf" not in run("env/bin/pip", "list", cwd=tmp_path)
