"""Reading servers from whole manifests. The cases have model-labelled answers."""

import json
from pathlib import Path

import pytest

from moetune_operator._kubectl.survey import in_manifests
from tests.samples import IMAGE

CASES = json.loads((Path(__file__).parents[2] / "cases" / "manifests.json").read_text())


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_case(case):
    rows, may_be_unknown = in_manifests(case["objects"]), case.get("may_be_unknown")
    assert rows if may_be_unknown else len(rows) == 1
    for row in rows:
        known = {k: v for k, v in case["expect"].items() if k not in row["unknown"]}
        assert {key: row[key] for key in known} == (known if may_be_unknown else case["expect"])


def pod(annotations=None, config=None, **container):
    """A pod, and a ConfigMap with the files `config` at /etc/c."""
    own = {"name": "c", "image": IMAGE, "resources": {"limits": {"nvidia.com/gpu": 1}}} | container
    own["volumeMounts"] = [{"name": "v", "mountPath": "/etc/c/"}]
    spec = {"containers": [own], "volumes": [{"name": "v", "configMap": {"name": "c"}}]}
    return [
        {"kind": "Pod", "metadata": {"annotations": annotations}, "spec": spec},
        {"kind": "ConfigMap", "metadata": {"name": "c"}, "data": config},
    ]


def read(objects, *fields):
    (row,) = in_manifests(objects)
    return tuple("?" if field in row["unknown"] else row.get(field) for field in fields)


@pytest.mark.parametrize(
    ("args", "text", "expected"),
    [
        ("--config /etc/c/a.yaml", "\ufeffmodel: a/b\r\ntensor-parallel-size: 4\r\n", ("a/b", 4)),
        ("c/d -tp 2 --config /etc/c/a.yaml", "model: a/b\ntensor-parallel-size: 4", ("c/d", 2)),
        ("c/d --config /etc/c/a.yaml", '{"tensor_parallel_size": "4", "api-key": "x"}', ("c/d", 4)),
        ("c/d --config /etc/c/a.yaml", "# nothing", ("c/d", 1)),
        ("c/d --config /etc/c/b.yaml", "tensor-parallel-size: 4", ("c/d", "?")),
        ("c/d --config a.yaml", "tensor-parallel-size: 4", ("c/d", "?")),
        ("c/d --config /etc/c/a.yaml", "a: [", ("?", "?")),
        ("c/d --config /etc/c/a.yaml", "a: &a [1]\nb: [*a, *a]", ("?", "?")),
    ],
)
def test_a_config_file(args, text, expected):
    assert read(pod(config={"a.yaml": text}, args=args.split()), "model", "tp") == expected


@pytest.mark.parametrize(
    "command", [["/etc/c/run", "4"], ["sh", "-c", "cd /etc/c && exec bash -eu ./run 4"]]
)
def test_a_launcher_and_the_file_that_it_sources(command):
    files = {"run": '#!/bin/bash\n. /etc/c/env\nexec vllm serve "$M" -tp $1 --api-key hunter2'}
    files["env"] = "M=a/b\nexport VLLM_USE_DEEP_GEMM=0 HF_TOKEN=hunter2"
    (row,) = in_manifests(pod(config=files, command=command))
    assert (row["model"], row["tp"], row["variables"]) == ("a/b", 4, {"VLLM_USE_DEEP_GEMM": "0"})
    assert "hunter2" not in str(row)


def test_a_config_map_of_another_namespace_does_not_count():
    sources = [{"configMapRef": {"name": "c"}}]
    objects = pod(config={"TP": 4}, args=["m", "-tp=$(TP)"], envFrom=sources)
    assert read(objects, "tp") == (4,)
    objects[0]["metadata"]["namespace"], objects[1]["metadata"]["namespace"] = "a", "b"
    assert read(objects, "tp") == ("?",)


def test_kserves_own_server_and_its_hub_address():
    source = {"internal.serving.kserve.io/storage-initializer-sourceuri": "hf://acme/moe:v2"}
    own = {"image": "kserve/huggingfaceserver:v0.15-gpu"}
    own["args"] = ["--model_name=chat", "--tensor_parallel_size=2"]
    assert read(pod(source, **own), "engine", "model", "tp") == ("vllm", "acme/moe", 2)
    assert read(pod(**own), "model") == ("/mnt/models",)
    own["args"].append("--backend=huggingface")
    assert read(pod(**own), "tp") == ("?",)


def test_a_resource_that_its_controller_completes_is_unknown_with_advice():
    model = {"modelFormat": {"name": "vLLM"}, "storageUri": "hf://acme/moe"}
    service = {"kind": "InferenceService", "spec": {"predictor": {"model": model}}}
    runtime = pod(args=["--model=/mnt/models", "-tp=2"])[0] | {"kind": "ClusterServingRuntime"}
    advice = "Its controller completes it, so survey the cluster."
    assert read([service], "model", "tp", "advice") == ("acme/moe", "?", advice)
    assert read([runtime], "tp", "advice") == ("?", advice)


def test_the_annotations_count_on_the_workload():
    notes = {"moetune.dev/args": "/mnt/models -tp 8", "moetune.dev/model": "acme/moe"}
    body = {"metadata": {"annotations": notes}, "spec": {"template": pod(command=["/start"])[0]}}
    assert read([body], "model", "tp") == ("acme/moe", 8)


@pytest.mark.parametrize(
    "container",
    [
        {"command": ["vllm", "bench", "serve", "--model", "acme/moe"]},
        {"args": ["bench", "serve", "--model", "acme/moe"]},
        {"command": ["sh", "-c", "python3 -m sglang.bench_serving --model acme/moe"]},
        {"image": "lmcache/vllm-router:1", "args": ["--port", "80"]},
        {"command": ["python3", "proxy.py", "--backend", "vllm"], "resources": {}},
    ],
)
def test_routers_and_load_tests_are_no_servers(container):
    assert in_manifests(pod(**container)) == []


def test_a_resource_that_is_not_valid_hides_no_other():
    broken = {"kind": "Other", "spec": {"containers": [{"image": "vllm", "env": 3}]}}
    first, second = in_manifests([broken, *pod(args=["acme/moe"])])
    assert ("is not valid" in first["advice"], second["model"]) == (True, "acme/moe")
