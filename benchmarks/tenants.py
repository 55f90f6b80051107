"""Measures what one tenant or a slow bucket costs the others, on a real control plane.

    python -m benchmarks.tenants

It needs no GPU, and prints one line of JSON.
"""

import json
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from socketserver import BaseRequestHandler, ThreadingTCPServer
from urllib.parse import urlsplit

from hack.kubectl import Manifest
from hack.kubelet import MANUAL
from hack.local_cluster import LocalCluster, bare_cluster
from hack.processes import wait_for
from moetune._base.cluster_names import OWNER_LABEL
from moetune._records.task import OUTPUT
from moetune_operator._resource.names import API_VERSION, JOB_LABEL, KIND

_IMAGE = "vllm/vllm-openai:v0.36.0"
_BUCKET_SECONDS, _LARGE_OBJECTS, _LARGE_BYTES = 8, 100, 900_000


def _apply_job(cluster: LocalCluster, name: str, width: int) -> None:
    shape = {"experts": 128, "topK": 8, "hidden": 2048, "intermediate": width}
    devices = [{"name": "gpu", "nodeSelector": {MANUAL: "true"}}]
    spec = {"model": {"shape": shape}, "engine": {"image": _IMAGE}, "devices": devices}
    metadata = {"name": name, "namespace": "default"}
    body = {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": spec}
    cluster.plane.api.create(body)


def _tuning_pod(cluster: LocalCluster, name: str) -> Manifest:
    where = "Pod", "default", f"{OWNER_LABEL}={name}"
    return wait_for("the tuning pod", lambda: cluster.plane.api.select(*where))[0]


def _message(cluster: LocalCluster, name: str) -> str:
    job = cluster.plane.api.get(KIND, "default", name) or {}
    return str(job.get("status", {}).get("message"))


def _pod(name: str, containers: int = 1, **more: object) -> Manifest:
    metadata = {"name": name, "namespace": "default", "labels": {JOB_LABEL: "bad-result"}}
    each = [{"name": f"c{n}", "image": _IMAGE, **more} for n in range(containers)]
    spec = {"containers": each, "nodeName": "manual"}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def _peak_with_restart(cluster: LocalCluster) -> int:
    """Return the controller's peak memory, before or after a restart."""
    before = cluster.running["controller"].peak_mib()
    cluster.start("controller")
    reconciles = "controller", "moetune_reconcile_seconds_count"
    wait_for("a reconcile", lambda: cluster.metric(*reconciles, kind="job") > 1)
    time.sleep(3)
    return max(before, cluster.running["controller"].peak_mib())


def _bad_result(cluster: LocalCluster) -> int:
    _apply_job(cluster, "bad-result", 768)
    pod = _tuning_pod(cluster, "bad-result")
    data = {OUTPUT: json.dumps({"shapes": [{}] * 170_000}, separators=(",", ":"))}
    cluster.plane.api.patch(
        "ConfigMap", "default", pod["metadata"]["labels"]["job-name"], {"data": data}
    )
    cluster.kubelet.end(pod, 0)
    wait_for("the refusal", lambda: "was refused" in _message(cluster, "bad-result"))
    return _peak_with_restart(cluster)


def _large_pods(cluster: LocalCluster) -> int:
    for number in range(_LARGE_OBJECTS):
        cluster.plane.api.create(_pod(f"large-{number}", args=["x" * _LARGE_BYTES]))
    peak = _peak_with_restart(cluster)
    job = cluster.plane.api.get(KIND, "default", "bad-result") or {}
    assert job["status"]["pods"]["labelled"] == _LARGE_OBJECTS
    return peak


def _slowest_admission_ms(cluster: LocalCluster) -> int:
    """Time the admission of plain pods, while pods of 400 LoRA containers keep coming."""
    mount: Manifest = {"images": [_IMAGE], "files": [{"name": "a.json", "key": "a.json"}]}
    mount["lora"] = {"servers": [{"maxLoras": 1, "rank": 16, "gpus": 1, "expert": False}]}
    cluster.stop("controller")  # It would take these made-up files away again.
    status = {"status": {"configMap": "files", "mounts": [mount]}}
    cluster.plane.api.patch(KIND, "default", "bad-result", status, "status")
    api, done = cluster.plane.api, threading.Event()

    def crowd() -> None:
        while not done.is_set():
            api.create(_pod("crowded", 400, args=["--enable-lora"]), dry_run="All")

    def milliseconds() -> int:
        started = time.monotonic()
        api.create(_pod("plain"), dry_run="All")
        return round(1000 * (time.monotonic() - started))

    with ThreadPoolExecutor(1) as pool:
        crowding = pool.submit(crowd)
        slowest = max(milliseconds() for _ in range(200))
        done.set()
        crowding.result()
    cluster.start("controller")
    return slowest


def _start_seconds(cluster: LocalCluster, prefix: str) -> float:
    """Time a job's start, just after three others have begun to use the bucket."""
    names = [f"{prefix}-{number}" for number in range(4)]
    for number, name in enumerate(names):
        _apply_job(cluster, name, 128 * (1 + number))
    started = time.monotonic()
    _tuning_pod(cluster, names[-1])
    seconds = round(time.monotonic() - started, 1)
    cluster.kubectl("delete", "mtj", *names)
    return seconds


@contextmanager
def _delayed(endpoint: str) -> Iterator[str]:
    """Yield the address of a relay that holds back each answer of a server."""

    def forward(source: socket.socket, target: socket.socket, delay: float) -> None:
        with suppress(OSError):
            while data := source.recv(2**16):
                time.sleep(delay if data.startswith(b"HTTP/") else 0)
                target.sendall(data)

    class Relay(BaseRequestHandler):
        def handle(self) -> None:
            with socket.create_connection(("127.0.0.1", urlsplit(endpoint).port or 0)) as server:
                back = server, self.request, _BUCKET_SECONDS
                threading.Thread(target=forward, args=back, daemon=True).start()
                forward(self.request, server, 0)

    with ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
        relay.daemon_threads = True
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{relay.server_address[1]}"
        relay.shutdown()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, bare_cluster(Path(folder), timers={}) as cluster:
        cluster.kubelet.stop()
        cluster.kubelet.add_node("manual", {MANUAL: "true"}, gpus=64)
        values = {"tuner": {"maxGpus": 64}}
        with _delayed(cluster.minio.endpoint) as endpoint:
            cluster.install(values | {"s3": {"endpoint": endpoint}})
            figures = {"start_seconds_slow_bucket": _start_seconds(cluster, "slow")}
        cluster.install(values)
        figures["start_seconds"] = _start_seconds(cluster, "healthy")
        figures["controller_mib"] = cluster.running["controller"].peak_mib()
        figures["controller_mib_bad_result"] = _bad_result(cluster)
        figures["slowest_admission_ms"] = _slowest_admission_ms(cluster)
        figures["controller_mib_large_pods"] = _large_pods(cluster)
        figures["webhook_mib"] = cluster.running["webhook"].peak_mib()
        print(json.dumps(figures))


if __name__ == "__main__":
    main()
