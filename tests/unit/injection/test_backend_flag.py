"""Adding --moe-backend to the commands that moetune fully understands, and to no others."""

import copy
import json
import os
import subprocess

import pytest

from moetune_operator._injection.backend_flag import remove_flag, why_no_flag, with_flag
from moetune_operator._injection.pod_facts import PodFacts
from moetune_operator._servers.container import read_server
from moetune_operator._servers.shell_state import Budget
from tests.samples import IMAGE

FLAG = "--moe-backend=deep_gemm"


def script(text, *more, **container):
    return {"command": ["bash", "-c"], "args": [text, *more]} | container


def edit(container):
    container = {"name": "vllm", "image": IMAGE} | container
    server = read_server(container, Budget())
    why = why_no_flag(container, server, Budget())
    return container, why or with_flag(container, server, "deep_gemm", Budget())


@pytest.mark.parametrize(
    "container",
    [
        {"args": ["acme/moe", "--port", "9"]},
        {"command": ["vllm", "serve", "acme/moe"]},
        {"command": ["env", "A=1", "vllm", "serve"], "args": ["acme/moe", "-tp", "2"]},
        script("vllm serve acme/moe \\\n  -tp 2 # the server\n"),
        script("echo vllm serve é >/dev/null; exec vllm serve acme/moe --api-key 'a b' 2>&1"),
        script("vllm serve acme/moe | cat && true"),
        script(
            'if [ -n "$HOME" ]; then vllm serve acme/moe --port 1; else vllm serve acme/moe; fi'
        ),
        script('eval "vllm serve acme/moe -tp $TP"', env=[{"name": "TP", "value": "2"}]),
        script('exec vllm serve "$@"', "--", "acme/moe"),
    ],
)
def test_the_server_gets_its_own_arguments_and_the_flag(container, tmp_path):
    (stand_in := tmp_path / "vllm").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    stand_in.chmod(0o755)

    def arguments(container):
        env = {each["name"]: each["value"] for each in container.get("env", ())}
        env["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
        line = [*container.get("command", ["vllm", "serve"]), *container.get("args", ())]
        return subprocess.run(line, env=env, capture_output=True, text=True).stdout.splitlines()

    before, after = edit(container)
    assert arguments(after) == [*arguments(before), FLAG]
    restored = copy.deepcopy(after)
    remove_flag(restored)
    assert json.dumps(restored, sort_keys=True) == json.dumps(before, sort_keys=True)


@pytest.mark.parametrize(
    ("container", "why"),
    [
        ({"args": ["acme/moe", "--moe-backend", "auto"]}, "it sets --moe-backend itself"),
        ({"args": ["acme/moe", "--moe_back=cutlass"]}, "itself"),
        ({"args": ["acme/moe", '--kernel-config={"moe_backend":"marlin"}']}, "itself"),
        (
            script("vllm serve acme/moe $B", env=[{"name": "B", "value": "--moe-backend x"}]),
            "itself",
        ),
        ({"args": ["acme/moe", "--config=/vllm.yaml"]}, "further flags"),
        (script("vllm serve acme/moe $SET_BY_THE_IMAGE"), "further flags"),
        (script("vllm serve acme/moe $(cat /flags)"), "further flags"),
        (script('RUN="vllm serve acme/moe"; $RUN'), "does not fully understand"),
        (script('eval "vllm serve acme/moe | tee log"'), "does not fully understand"),
        ({"command": ["/start.sh"]}, "cannot be read"),
        ({"args": ["acme/moe", "--nnodes", "2", "--node-rank=0"]}, "spans several pods"),
        ({"args": ["acme/moe", "-n", "2", "-r", "1", "--headless"]}, "spans several pods"),
        ({"args": ["acme/moe", "-dp", "4", "-dpl", "2"]}, "spans several pods"),
        ({"args": ["acme/moe", "-dp", "2", "--data-parallel-rank", "0"]}, "spans several pods"),
        ({"args": ["acme/moe"], "envFrom": [{"secretRef": {"name": "a"}}]}, "further flags"),
        ({"args": ["-tp", "2", "--", "acme/moe"]}, "does not fully understand"),
        (script("vllm serve -tp 2 -- acme/moe"), "does not fully understand"),
    ],
)
def test_other_commands_are_left_alone(container, why):
    assert why in edit(container)[1]


def test_an_annotation_does_not_show_where_a_flag_would_go():
    spec = {"containers": [{"name": "vllm", "command": ["/start.sh"]}]}
    pod = PodFacts.of(spec, {"moetune.dev/args": "vllm serve acme/moe"})
    assert pod.serving.why_no_flag == "its arguments come from an annotation"
