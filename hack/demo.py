"""Shows the whole path on a machine without a GPU: from one policy to a pod's files."""

import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from hack.kubectl import Manifest
from hack.kubelet import project
from hack.local_cluster import LocalCluster, local_cluster
from hack.minio import BUCKET
from hack.paths import RECORDINGS, ROOT
from hack.processes import wait_for
from moetune._formats.vllm import FOLDER_VARIABLE

_PLUGIN = Path(sys.executable).with_name("kubectl-moetune")
_STARTED = time.monotonic()
_GPUS = {
    "NVIDIA-H100-80GB-HBM3": RECORDINGS / "qwen3-30b-a3b-bf16-h100.json.gz",
    "NVIDIA-H200": RECORDINGS / "qwen3-30b-a3b-bf16-h200.json.gz",
}


def main() -> None:
    with running_cluster() as cluster:
        say("Adding two stand-in nodes. They have NO GPUs: the tuner REPLAYS recorded timings")
        for product in _GPUS:
            cluster.kubelet.add_node(product.lower(), {"nvidia.com/gpu.product": product})
        cluster.add_recordings("default", {name.lower(): path for name, path in _GPUS.items()})
        print(cluster.kubectl("get", "nodes", "-L", "nvidia.com/gpu.product"), end="")
        say("Starting three servers that know nothing of moetune: kubectl apply -f hack/demo.yaml")
        print(cluster.kubectl("apply", "-f", ROOT / "hack" / "demo.yaml"), end="")
        survey(cluster)
        say("kubectl apply -f examples/moetuningpolicy.yaml")
        print(cluster.kubectl("apply", "-f", ROOT / "examples" / "moetuningpolicy.yaml"), end="")
        job = wait_for_tuning(cluster, 600)
        show_bucket(cluster)
        say("Waiting for moetune to replace the server's pods, one at a time, with a short soak")
        cluster.kubectl.patch("mtj", job, patch={"spec": {"rollout": {"soak": "2s"}}})
        wait_for_state(cluster, job, "Mounted", 2)
        _plugin(cluster, "status", "-A")
        _show_files(cluster)


@contextmanager
def running_cluster(
    values: Manifest | None = None, keep: Path | None = None
) -> Iterator[LocalCluster]:
    """`values` are the chart's. The cluster's folder is deleted afterwards, unless it is `keep`."""
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    say("Starting a real Kubernetes control plane and MinIO on loopback, and installing the chart")
    if keep:
        keep.mkdir(parents=True)
    with (
        nullcontext(keep)
        if keep
        else tempfile.TemporaryDirectory(prefix="moetune-demo-") as folder,
        local_cluster(Path(folder).absolute(), values) as cluster,
    ):
        yield cluster
        say("Cleaning up")


def survey(cluster: LocalCluster) -> None:
    cluster.kubectl("wait", "--for=condition=Available", "deployments", "--all", "--timeout=120s")
    _plugin(cluster, "survey", "-n", "default")


def wait_for_tuning(cluster: LocalCluster, seconds: float) -> str:
    """Return the name of the policy's one job, once that is Ready."""
    shown = [""]

    def is_ready() -> bool:
        time.sleep(1)  # Each question starts a program, which would disturb the tuner.
        (policy,) = cluster.kubectl.items("mtp")
        status = policy.get("status", {})
        reasons = (each.get("reason") for each in status.get("servers", ()) if "job" in each)
        if (message := next(reasons, None) or status.get("message", "")) != shown[-1]:
            shown.append(message)
            print(f"  {message}", flush=True)
        true = {each["type"] for each in status.get("conditions", ()) if each["status"] == "True"}
        if "Stalled" in true:
            sys.exit(f"The job failed: {message}")
        return "Ready" in true and status["tunable"] > 0

    wait_for("the policy", is_ready, seconds)
    for kind in ("mtp", "mtj"):
        say(f"kubectl get {kind}")
        print(cluster.kubectl("get", kind), end="")
    (job,) = cluster.kubectl.items("mtj")
    return str(job["metadata"]["name"])


def show_bucket(cluster: LocalCluster) -> None:
    say("The bucket")
    for key, body in cluster.minio.objects().items():
        print(f"{len(body):6} s3://{BUCKET}/{key}")


def wait_for_state(cluster: LocalCluster, job: str, state: str, pods: int) -> None:
    """Wait until the restart is over and all pods are in this state, and show the job's status."""

    def is_there() -> bool:
        status = cluster.kubectl.get("mtj", job)["status"]
        # A workload has an entry for each set-up, and so for each GPU type.
        states = [each["state"] for each in status.get("servers", ()) for _ in range(each["pods"])]
        return states == [state] * pods and not status["rollout"]["restarting"]

    try:
        wait_for(f"the server to be {state}", is_there)
    finally:
        _plugin(cluster, "status", job)


def say(step: str) -> None:
    print(f"\n== [{time.monotonic() - _STARTED:.0f} s] {step}", flush=True)


def _plugin(cluster: LocalCluster, *args: str) -> None:
    say(f"kubectl moetune {' '.join(args)}")
    print(cluster.kubectl.run(_PLUGIN, *args).stdout, end="")


def _show_files(cluster: LocalCluster) -> None:
    say("The files in the server's pod")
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


if __name__ == "__main__":
    main()
