"""Shows the whole path on a machine without a GPU: from one policy to a pod's files."""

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

_PLUGIN = Path(sys.executable).with_name("kubectl-moetune")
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
        _survey(cluster)
        job = _tune(cluster)
        _say("The bucket")
        for key, body in cluster.minio.objects().items():
            print(f"{len(body):6} s3://{BUCKET}/{key}")
        _serve(cluster, job)
        _say("Cleaning up")


def _survey(cluster: LocalCluster) -> None:
    _say("Starting three servers that know nothing of moetune: kubectl apply -f hack/demo.yaml")
    print(cluster.kubectl("apply", "-f", ROOT / "hack" / "demo.yaml"), end="")
    cluster.kubectl("wait", "--for=condition=Available", "deployments", "--all", "--timeout=120s")
    _say("kubectl moetune survey")
    print(cluster.kubectl.run(_PLUGIN, "survey", "-n", "default").stdout, end="")


def _tune(cluster: LocalCluster) -> str:
    """Apply the policy, and return the name of its one job once that is Ready."""
    _say("kubectl apply -f examples/moetuningpolicy.yaml")
    print(cluster.kubectl("apply", "-f", ROOT / "examples" / "moetuningpolicy.yaml"), end="")
    shown = [""]

    def is_ready() -> bool:
        status = cluster.kubectl.get("mtp", "all-servers").get("status", {})
        reasons = (each.get("reason") for each in status.get("servers", ()) if "job" in each)
        if (message := next(reasons, None) or status.get("message", "")) != shown[-1]:
            shown.append(message)
            print(f"  {message}", flush=True)
        true = {each["type"] for each in status.get("conditions", ()) if each["status"] == "True"}
        if "Stalled" in true:
            sys.exit(f"The job failed: {message}")
        return "Ready" in true

    wait_for("the policy", is_ready, 600)
    for kind in ("mtp", "mtj"):
        _say(f"kubectl get {kind}")
        print(cluster.kubectl("get", kind), end="")
    (job,) = cluster.kubectl.items("mtj")
    return str(job["metadata"]["name"])


def _serve(cluster: LocalCluster, job: str) -> None:
    _say("Waiting for moetune to replace the server's pods, one at a time")

    def is_mounted() -> bool:
        status = cluster.kubectl.get("mtj", job)["status"]
        states = [(server["state"], server["pods"]) for server in status.get("servers", ())]
        return states == [("Mounted", 2)] and not status["rollout"]["restarting"]

    wait_for("the restart", is_mounted)
    _say(f"kubectl moetune status {job}")
    print(cluster.kubectl.run(_PLUGIN, "status", job).stdout, end="")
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
