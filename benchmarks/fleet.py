"""Runs a fleet of jobs through the operator, on a real control plane with MinIO. Needs no GPU.

    python -m benchmarks.fleet [--jobs 500]

It runs at a tenth of the size first. Each run prints a line of JSON, and the last line is the
full one's. Its key `policy` is of a further run, in which one policy finds as many servers among
40 times as many other pods. The chart has its defaults, but for a bucket and one trusted image.
"""

import argparse
import json
import math
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from statistics import median, quantiles
from typing import Any

from hack.kubectl import Manifest
from hack.local_cluster import LocalCluster, local_cluster
from hack.paths import ROOT
from hack.processes import Process, wait_for
from moetune import Result, __version__
from moetune._formats.vllm import file_name
from moetune._kernel.serving import Overrides
from moetune._planning.layers import read_model
from moetune._planning.source import Description
from moetune._records.server import pack
from moetune._records.task import LAYERS, MODEL_FILES, OUTPUT, Task, TuneWork
from moetune_operator._kube.nodes import GPU_LABELS
from moetune_operator._resource.names import (
    API_VERSION,
    DEVICE_LABEL,
    FILES_ANNOTATION,
    GPU_RESOURCES,
    JOB_LABEL,
    KIND,
    POLICY_KIND,
    TASK_LABEL,
)

_IMAGE = "vllm/vllm-openai:v0.35.0"
_GPUS = ("NVIDIA-A100", "NVIDIA-B200", "NVIDIA-H100", "NVIDIA-H200")
_NAMESPACES = [f"team-{number}" for number in range(10)]
_VALUES = {"sharing": {"trustedImages": [_IMAGE]}, "trials": {"replayConfigMap": ""}}
_JOBS_PER_SHAPE, _OTHERS_PER_JOB, _OTHERS_PER_SERVER = 20, 10, 40
_IDLE_SECONDS, _ADMISSIONS = 30, 500
_MEASURED = ROOT / "tests" / "stored" / "result-1.json"  # so that each result has a real size


def run(jobs: int) -> dict[str, Any]:
    with (
        tempfile.TemporaryDirectory() as folder,
        local_cluster(Path(folder), _VALUES, timers={}) as cluster,
    ):
        cluster.kubelet.stop()
        _populate(cluster, jobs * _OTHERS_PER_JOB)
        processes = {
            "operator": cluster.running["controller"],
            "api_server": cluster.plane.api_server,
        }
        calls, cpu = (
            len(cluster.plane.operator_calls()),
            list(map(_cpu_seconds, processes.values())),
        )
        started, shapes = time.monotonic(), math.ceil(jobs / _JOBS_PER_SHAPE)
        with ThreadPoolExecutor(1) as pool:
            applying = pool.submit(_apply, cluster, jobs, shapes)
            _play_until_ready(cluster, jobs, shapes * len(_GPUS))
            applying.result()
        figures = {"jobs": jobs, "seconds": round(time.monotonic() - started, 1), "shapes": shapes}
        _settle(cluster)
        figures |= {
            "gpu_jobs": int(cluster.metric("controller", "moetune_pod_jobs_started_total")),
            "api_calls": len(cluster.plane.operator_calls()) - calls,
        }
        for (name, process), before in zip(processes.items(), cpu, strict=True):
            figures[f"{name}_cpu_seconds"] = round(_cpu_seconds(process) - before, 1)
        figures |= _admit(cluster) | _idle(cluster, jobs)
        statuses = [job["status"] for job in cluster.plane.api.scan(KIND)]
        files = [len(status["mounts"][0]["files"]) for status in statuses]
        if files != [len(_GPUS)] * jobs:
            sys.exit("Not every job has a file for each GPU type.")
        return figures | {"webhook_rss_mib": cluster.running["webhook"].peak_mib()}


def run_policy(servers: int) -> dict[str, Any]:
    """Measure from the policy's creation until its jobs are Ready."""
    with (
        tempfile.TemporaryDirectory() as folder,
        local_cluster(Path(folder), _VALUES, timers={}) as cluster,
    ):
        cluster.kubelet.stop()
        shapes, others = math.ceil(servers / _JOBS_PER_SHAPE), servers * _OTHERS_PER_SERVER
        namespaces = [f"team-{number}" for number in range(math.ceil(servers / shapes))]
        _populate(cluster, others, namespaces, config_maps=False, gpus=servers)
        api = cluster.plane.api
        for number in range(servers):
            api.create(_server(namespaces[number // shapes], number % shapes))
        placed = "Pod", "", "server", "spec.nodeName!="
        wait_for("the servers", lambda: len(api.select(*placed, cached="0")) == servers, 900)
        cluster.start("controller")  # So that it also lists all those pods.
        calls, started = len(cluster.plane.operator_calls()), time.monotonic()
        head = {"apiVersion": API_VERSION, "kind": POLICY_KIND, "metadata": {"name": "all"}}
        api.create(head | {"spec": {"mode": "Serve"}})
        _play_until_ready(cluster, servers, servers + shapes * len(_GPUS))
        figures = {"servers": servers, "shapes": shapes, "other_pods": others}
        seconds = {"seconds": round(time.monotonic() - started, 1)}
        cluster.kubectl("wait", "mtp/all", "--for=condition=Ready", "--timeout=120s")
        _settle(cluster)
        figures["gpu_jobs"] = len(api.select("Job", "", DEVICE_LABEL))
        figures["api_calls"] = len(cluster.plane.operator_calls()) - calls
        return figures | seconds | _idle(cluster, servers)


def _server(namespace: str, shape: int) -> Manifest:
    name, gpu = f"server-{shape}", {"limits": {GPU_RESOURCES[0]: 1}}
    container = {"name": "vllm", "image": _IMAGE, "args": [f"acme/moe-{shape}"], "resources": gpu}
    template = {"metadata": {"labels": {"server": name}}, "spec": {"containers": [container]}}
    spec = {"selector": {"matchLabels": {"server": name}}, "template": template}
    metadata = {"name": name, "namespace": namespace}
    return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec}


def _populate(
    cluster: LocalCluster,
    others: int,
    namespaces: Sequence[str] = _NAMESPACES,
    *,
    config_maps: bool = True,
    gpus: int = 8,
) -> None:
    """Create nodes and namespaces, and unrelated objects in the jobs' own namespaces."""
    for product in _GPUS:
        cluster.kubelet.add_node(product.lower(), {GPU_LABELS[0]: product}, gpus)
    cluster.kubelet.add_node("cpu", {}, gpus=0)
    for namespace in namespaces:
        cluster.kubectl("create", "namespace", namespace)
    api = cluster.plane.api
    for namespace in namespaces:
        wait_for("an account", lambda: api.get("ServiceAccount", namespace, "default"))  # noqa: B023

    def create(number: int) -> None:
        pod = _pod(f"other-{number}", namespaces[number % len(namespaces)], {"app": "other"})
        api.create(pod | {"spec": pod["spec"] | {"nodeName": "cpu"}})
        if config_maps:
            head = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": pod["metadata"]}
            api.create(head | {"data": {"text": "x" * 2000}})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(create, range(others)))


def _apply(cluster: LocalCluster, jobs: int, shapes: int) -> None:
    for number in range(jobs):
        width = 128 * (1 + number // len(_NAMESPACES) % shapes)
        shape = {"experts": 128, "topK": 8, "hidden": 2048, "intermediate": width}
        metadata = {"name": f"job-{number}", "namespace": _NAMESPACES[number % len(_NAMESPACES)]}
        spec = {"model": {"shape": shape}, "engine": {"image": _IMAGE}}
        job = {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": spec}
        cluster.plane.api.create(job)


def _play_until_ready(cluster: LocalCluster, jobs: int, runs: int) -> None:
    """Stand in for the pods, each of which returns its result as soon as it is on a node."""
    measured, api = Result.read(_MEASURED), cluster.plane.api

    waiting = "status.phase=Pending,spec.nodeName!="
    ended = set[str]()

    def step() -> bool:
        for pod in api.select("Pod", "", TASK_LABEL, waiting, cached="0"):
            env = {v["name"]: v["value"] for v in pod["spec"]["containers"][0]["env"]}
            task = Task.from_variables(env)
            if isinstance(task.work, TuneWork):
                product = pod["spec"]["nodeSelector"][GPU_LABELS[0]]
                report = {OUTPUT: _result(measured, task.work, product)}
            else:
                report = _plan(task.work.model)
            api.patch("ConfigMap", task.namespace, task.report, {"data": report})
            cluster.kubelet.end(pod, 0)
            ended.add(pod["metadata"]["uid"])
        time.sleep(0.2)
        # A scrape's cost grows with the jobs, so scraping all along would grow with their square.
        if len(ended) < runs:
            return False
        return cluster.metric("controller", "moetune_jobs", ready="True") == jobs

    wait_for("every job", step, 1200)


def _plan(model: str) -> dict[str, str]:
    width = 128 * (1 + int(model.rpartition("-")[2]))
    config = {"model_type": "qwen3_moe", "hidden_size": 2048, "moe_intermediate_size": width}
    description = Description(config | {"num_experts": 128, "num_experts_per_tok": 8})
    layers, _ = read_model(description, Overrides(), model)
    return {OUTPUT: LAYERS.dump_json(layers).decode(), MODEL_FILES: pack(description.files)}


def _result(measured: Result, work: TuneWork, product: str) -> str:
    (shape,), body = work.shapes, measured.model_dump()
    body["environment"]["device_name"] = product
    body["shapes"][0].update(shape=shape, file=file_name(shape, product))
    body |= {"tuner_version": __version__, "options": work.options, "created": datetime.now(UTC)}
    del body["setups"]  # They are named by their content.
    return Result.model_validate(body).model_dump_json()


def _settle(cluster: LocalCluster) -> None:
    """Wait until the queued reconciles have run."""
    counts = [-1.0]

    def is_quiet() -> bool:
        time.sleep(2)
        counts.append(cluster.metric("controller", "moetune_reconcile_seconds_count", kind="job"))
        return counts[-1] == counts[-2]

    wait_for("the operator to rest", is_quiet, 300)


def _idle(cluster: LocalCluster, jobs: int) -> dict[str, int]:
    """Measure an idle period, and then a restart, after which every job is reconciled again."""
    writes = len(cluster.plane.operator_writes())
    time.sleep(_IDLE_SECONDS)
    peak = cluster.running["controller"].peak_mib()
    cluster.start("controller")
    looked_at = ("controller", "moetune_reconcile_seconds_count")
    wait_for("a look at every job", lambda: cluster.metric(*looked_at, kind="job") >= jobs, 300)
    _settle(cluster)
    return {
        "operator_rss_mib": max(peak, cluster.running["controller"].peak_mib()),
        "idle_writes": len(cluster.plane.operator_writes()) - writes,
    }


def _admit(cluster: LocalCluster) -> dict[str, float]:
    """Measure a labelled pod's p99 admission time, less an unlabelled pod's median."""

    def milliseconds(labels: dict[str, str]) -> float:
        pod, started = _pod("server", _NAMESPACES[0], labels), time.perf_counter()
        admitted = cluster.plane.api.create(pod, dry_run="All") or {}
        spent = time.perf_counter() - started
        if (FILES_ANNOTATION in admitted["metadata"].get("annotations", ())) != bool(labels):
            sys.exit(f"A pod with the labels {labels} was admitted wrongly.")
        return spent * 1000

    before = cluster.plane.webhook_calls()
    times = [(milliseconds({JOB_LABEL: "job-0"}), milliseconds({})) for _ in range(_ADMISSIONS)]
    labelled, plain = zip(*times, strict=True)
    return {
        "admission_added_p99_ms": round(quantiles(labelled, n=100)[-1] - median(plain), 1),
        "webhook_calls_for_others": cluster.plane.webhook_calls() - before - _ADMISSIONS,
    }


def _pod(name: str, namespace: str, labels: dict[str, str]) -> Manifest:
    metadata = {"name": name, "namespace": namespace, "labels": labels}
    spec = {"containers": [{"name": "server", "image": _IMAGE}]}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def _cpu_seconds(process: Process) -> float:
    fields = Path(f"/proc/{process.popen.pid}/stat").read_text().split()
    return (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=500)
    jobs = parser.parse_args().jobs
    if jobs < 100:
        parser.error("--jobs must be 100 at least")
    tenth = run(jobs // 10)
    print(json.dumps(tenth), flush=True)
    full = run(jobs)
    costs = (
        "seconds",
        "operator_cpu_seconds",
        "api_server_cpu_seconds",
        "api_calls",
        "operator_rss_mib",
    )
    growth = {key: round(full[key] / tenth[key], 1) for key in costs}
    print(json.dumps(full | {"times_the_tenth": growth, "policy": run_policy(jobs)}))


if __name__ == "__main__":
    main()
