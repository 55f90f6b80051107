"""The workflow, and what it publishes. Nothing is built or pushed."""

import os
import shutil
import subprocess

import pytest
import yaml

from hack.paths import CLUSTER, ROOT
from moetune import __version__

REGISTRY = "registry.example.com/acme/moetune"
HELM = CLUSTER / "bin" / "helm"


def test_the_workflow_is_valid():
    workflows = list((ROOT / ".github" / "workflows").iterdir())
    done = subprocess.run([CLUSTER / "bin" / "actionlint", *workflows], capture_output=True)
    assert (done.returncode, done.stdout) == (0, b"")


@pytest.fixture
def publish(tmp_path):
    for part in ("charts", "tuner_image/moetune/_base"):
        shutil.copytree(ROOT / part, tmp_path / part)
    for name, script in (
        ("docker", 'echo "$@" >> calls'),
        ("helm", f'if [ "$1" = push ]; then echo "$@" >> calls; else {HELM} "$@"; fi'),
    ):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    shutil.copy(ROOT / "Makefile", tmp_path)
    return lambda tag: subprocess.run(
        ["make", "publish", f"TAG={tag}", f"REGISTRY={REGISTRY}"],
        cwd=tmp_path,
        env={"PATH": f"{tmp_path}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )


def test_the_published_chart_names_the_images_that_were_pushed(publish, tmp_path):
    assert publish(f"v{__version__}").returncode == 0
    calls = [line.split() for line in (tmp_path / "calls").read_text().splitlines()]
    *images, (chart, where) = [words[1:] for words in calls if words[0] == "push"]
    values = yaml.safe_load(subprocess.check_output([HELM, "show", "values", tmp_path / chart]))
    named = [f"{values[p]['image']['repository']}:{__version__}" for p in ("operator", "tuner")]
    rendered = subprocess.check_output([HELM, "template", tmp_path / chart], text=True)
    assert (images[:2], images[2][0] in rendered) == ([[each] for each in named], True)
    assert where == f"oci://{REGISTRY}/charts"


def test_a_tag_of_another_version_publishes_nothing(publish, tmp_path):
    assert f'TAG is "v9.9.9", but this is v{__version__}.' in publish("v9.9.9").stderr
    assert not (tmp_path / "calls").exists()
