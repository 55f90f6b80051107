"""Shows the whole path on a machine without a GPU: from `kubectl apply` to a pod's files."""

import signal
import sys
import tempfile
from pathlib import Path

from hack.kubelet import project
from hack.local_cluster import LocalCluster, local_cluster
from hack.minio import BUCKET
from hack.paths import RECORDINGS, ROOT
from hack.processes import wait_for
from moetune._formats.vllm import FOLDER_VARIABLE

_GPUS = {
    "NVIDIA-H100-80GB-HBM3": RECORDINGS / "qwen3-30b-a3b-bf16-h100.json.gz",
    "NVIDIA-H200": RECORDINGS / "qwen3-30b-a3b-bf16-h200.json.gz",
}


def main() -> None:
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    _say("Starting a real Kubernetes control plane and MinIO on loopback, and installing the chart")
    with (
        tempfile.TemporaryDirectory(prefix="moetune-demo-") as folder,
        local_cluster(Path(folder)) as cluster,
    ):
        _say("Adding two stand-in nodes. They have NO GPUs: the tuner REPLAYS recorded timings")
        for product in _GPUS:
            cluster.kubelet.add_node(product.lower(), {"nvidia.com/gpu.product": product})
        cluster.add_recordings("default", {name.lower(): path for name, path in _GPUS.items()})
        print(cluster.kubectl("get", "nodes", "-L", "nvidia.com/gpu.product"), end="")
        _tune(cluster)
        _say("The bucket")
        for key, body in cluster.minio.objects().items():
            print(f"{len(body):6} s3://{BUCKET}/{key}")
        _serve(cluster)
        _say("Cleaning up")


def _tune(cluster: LocalCluster) -> None:
    _say("kubectl apply -f hack/demo.yaml")
    print(cluster.kubectl("apply", "-f", ROOT / "hack" / "demo.yaml"), end="")
    shown = [""]

    def is_ready() -> bool:
        status = cluster.kubectl.get("mtj", "qwen3").get("status", {})
        if (message := status.get("message", "")) != shown[-1]:
            shown.append(message)
            print(f"  {message}", flush=True)
        true = {each["type"] for each in status.get("conditions", ()) if each["status"] == "True"}
        if any(device["phase"] == "Failed" for device in status.get("devices", ())):
            sys.exit(f"The job failed: {message}")
        return "Ready" in true

    wait_for("the job", is_ready, 600)
    _say("kubectl get mtj")
    print(cluster.kubectl("get", "mtj"), end="")


def _serve(cluster: LocalCluster) -> None:
    _say("Waiting for moetune to restart the server with its files")

    def is_mounted() -> bool:
        servers = cluster.kubectl.get("mtj", "qwen3")["status"].get("servers", ())
        return [server["state"] for server in servers] == ["Mounted"]

    wait_for("the restart", is_mounted)
    _say("kubectl moetune status qwen3")
    plugin = Path(sys.executable).with_name("kubectl-moetune")
    print(cluster.kubectl.run(plugin, "status", "qwen3").stdout, end="")
    _say("The files in the server's pod")
    pods = cluster.kubectl.items("pods", "-l", "app=qwen3")
    pod = next(each for each in pods if "deletionTimestamp" not in each["metadata"])
    container = pod["spec"]["containers"][0]
    path = next(v["value"] for v in container["env"] if v["name"] == FOLDER_VARIABLE)
    name = next(m["name"] for m in container["volumeMounts"] if m["mountPath"] == path)
    volume = next(volume for volume in pod["spec"]["volumes"] if volume["name"] == name)
    project(cluster.kubectl, "default", volume, cluster.folder / "served")
    print(f"{FOLDER_VARIABLE}={path}")
    for file in sorted((cluster.folder / "served").iterdir()):
        print(f"\n{path}/{file.name}\n{file.read_text()}", end="")


def _say(step: str) -> None:
    print(f"\n== {step}", flush=True)


if __name__ == "__main__":
    main()
