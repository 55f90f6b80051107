"""Shows the whole path on one GPU: from one policy to a faster vLLM server, with its benchmark."""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

from hack import demo, serving_benchmark
from hack.engine import Engine
from hack.kubectl import CommandError, Manifest
from hack.kubelet import STARTS
from hack.local_cluster import LocalCluster
from hack.paths import ROOT
from hack.processes import free_port, wait_for
from hack.serving_benchmark import ANSWER_TOKENS, Figures
from moetune._records.verification import CONTEXT

_QWEN3 = ROOT / "hack" / "demo-model.json"  # Qwen3-30B-A3B in fp8 per channel
_START_SECONDS, _TUNING_SECONDS = 1200, 3600
_VALUES = {"allowKernels": True, "trials": {"replayConfigMap": ""}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="python3", help="the Python that has vLLM")
    parser.add_argument("--model", type=Path, default=_QWEN3, help="a model's config.json")
    parser.add_argument("--layers", type=int, help="cut the model to this many layers")
    parser.add_argument("--keep", type=Path, help="a new folder in which to keep all logs")
    parser.add_argument("--no-benchmark", action="store_true", help="only tune and restart")
    parser.add_argument("--apply", nargs="+", default=["kernels"], help="the policy's switches")
    args = parser.parse_args()
    engine = Engine(args.python)
    gpu, version = _check(engine)
    config = json.loads(args.model.read_bytes())
    sizes = config.get("text_config", config)
    sizes["num_hidden_layers"] = args.layers or sizes["num_hidden_layers"]
    with demo.running_cluster(_VALUES, args.keep) as cluster:
        demo.say(f"Adding a node with this {gpu}. Its pods are PROCESSES, on vLLM {version}")
        cluster.kubelet.engine = engine
        # Two, since the old pod keeps its place while it lends the GPU to the tuning.
        cluster.kubelet.add_node("gpu", {"nvidia.com/gpu.product": gpu.replace(" ", "-")}, gpus=2)
        server = _Server(cluster, engine, config, version)
        before = server.start(with_benchmark=not args.no_benchmark)
        demo.survey(cluster)
        demo.say(f"Applying one policy, with apply.{' and apply.'.join(args.apply)}")
        print(cluster.kubectl.apply(_policy(args.apply)).stdout, end="")
        job = demo.wait_for_tuning(cluster, _TUNING_SECONDS)
        steps = _show_tuning(cluster, job)
        server.wait_for_set_up(job)
        if before:
            after = server.benchmark("after")
            demo.say(f"Before and after, with {CONTEXT} tokens in and {ANSWER_TOKENS} out")
            print(*serving_benchmark.comparison(before, after, steps), sep="\n")


def _policy(switches: list[str]) -> Manifest:
    template = {
        "apply": dict.fromkeys(switches, True),
        "rollout": {"policy": "OnChange", "soak": "2s"},
    }
    return {
        "apiVersion": "moetune.dev/v1alpha1",
        "kind": "MoeTuningPolicy",
        "metadata": {"name": "all-servers"},
        "spec": {"mode": "Serve", "template": template},
    }


def _check(engine: Engine) -> tuple[str, str]:
    """Return the GPU's name and vLLM's version, or exit with what is missing."""
    version = "from importlib.metadata import version; print(version('vllm'))"
    answers = []
    for command, problem in (
        (["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], "This needs an NVIDIA GPU."),
        ([engine.python, "-c", version], f"{engine.python} has no vLLM. Name one with --python."),
    ):
        try:
            answers.append(subprocess.check_output(command, text=True).partition("\n")[0])
        except (OSError, subprocess.CalledProcessError):
            sys.exit(problem)
    return answers[0], answers[1]


def _show_tuning(cluster: LocalCluster, job: str) -> list[Manifest]:
    """Print the end of the tuner's log, and return the steps that it verified."""
    (device,) = cluster.kubectl.get("mtj", job)["status"]["devices"]
    demo.say(f"kubectl logs job/{device['job']}")
    log = cluster.kubectl("logs", f"job/{device['job']}", "-c", "tuner")
    print(log[log.find("\nThe whole engine,") + 1 :], end="")
    held = cluster.kubelet.seconds_run(device["job"])
    print(f"The Job held the GPU for {held:.0f} s.")
    demo.show_bucket(cluster)
    return list(device.get("gain", {}).get("steps", ()))


class _Server:
    """A Deployment that knows nothing of moetune."""

    def __init__(self, cluster: LocalCluster, engine: Engine, config: Manifest, version: str):
        self._cluster, self._engine, self._version = cluster, engine, version
        self._earlier: set[str] = set()  # the UIDs of the pods that have been ready
        self._port, self._tokenizer = free_port(), cluster.folder / "tokenizer"
        self._name, sizes = (
            config["model_type"].replace("_", "-"),
            config.get("text_config", config),
        )
        serving_benchmark.write_tokenizer(self._tokenizer, sizes["vocab_size"])
        text = json.dumps(config)
        cluster.kubectl("create", "configmap", self._name, f"--from-literal=config.json={text}")
        demo.say(
            f"Starting {self._name}, with {sizes['num_hidden_layers']} layers and RANDOM weights"
        )

    def start(self, *, with_benchmark: bool) -> Figures | None:
        starts = "for real" if with_benchmark else "for real with files"
        self._cluster.kubectl.apply(self._manifest(starts))
        pod, figures = self._wait_until_ready(), None
        if with_benchmark:
            figures = self.benchmark("before")
            self._cluster.kubelet.end_process(pod)
        demo.say("From here on its first pod only LOOKS ready, which leaves the GPU to the tuning")
        return figures

    def benchmark(self, when: str) -> Figures:
        demo.say(f"vllm bench serve, {when} moetune")
        folder = self._cluster.folder / f"benchmark-{when}"
        figures = serving_benchmark.benchmark(
            self._engine, self._port, self._name, self._tokenizer, folder
        )
        print(json.dumps(figures))
        return figures

    def wait_for_set_up(self, job: str) -> None:
        status = self._cluster.kubectl.get("mtj", job)["status"]
        if not any(mount["files"] or "backends" in mount for mount in status["mounts"]) or (
            "notApplied" in status["devices"][0].get("gain", {})
        ):
            sys.exit(f"The server is left as it is. {status['message']}")
        demo.say("Waiting for moetune to restart the server")
        pod = self._wait_until_ready()
        demo.wait_for_state(self._cluster, job, "Confirmed", 1)
        demo.say("What the webhook changed, and what the server's own log says")
        print(*pod["spec"]["containers"][0]["args"])
        log = self._cluster.kubectl("logs", pod["metadata"]["name"], "-c", "vllm")
        print(*(line for line in log.splitlines() if "moetune" in line), sep="\n")

    def _wait_until_ready(self) -> Manifest:
        """Return the next pod that gets ready."""

        def ready() -> Manifest | None:
            time.sleep(1)
            for pod in self._cluster.kubectl.items("pods", "-l", f"app={self._name}"):
                is_new = pod["metadata"]["uid"] not in self._earlier
                for state in pod["status"].get("containerStatuses", ()) if is_new else ():
                    if ended := state["state"].get("terminated"):
                        raise CommandError(f"The server ended:\n{ended.get('message')}")
                    self._earlier.add(pod["metadata"]["uid"])
                    return pod
            return None

        return wait_for("the server", ready, _START_SECONDS)

    def _manifest(self, starts: str) -> Manifest:
        flags = f"--served-model-name={self._name} --host=127.0.0.1 --port={self._port}"
        flags += " --load-format=dummy --tokenizer=/tokenizer --max-num-seqs=128"
        server = {
            "name": "vllm",
            "image": f"vllm/vllm-openai:v{self._version.partition('+')[0]}",
            "command": ["vllm", "serve"],
            "args": ["/model", *flags.split()],
            "resources": {"limits": {"nvidia.com/gpu": 1}},
            "readinessProbe": {"httpGet": {"path": "/health", "port": self._port}},
            "volumeMounts": [{"name": n, "mountPath": f"/{n}"} for n in ("model", "tokenizer")],
        }
        volumes = [
            {"name": "model", "configMap": {"name": self._name}},
            {"name": "tokenizer", "hostPath": {"path": str(self._tokenizer)}},
        ]
        template = {
            "metadata": {"labels": {"app": self._name}, "annotations": {STARTS: starts}},
            "spec": {"containers": [server], "volumes": volumes},
        }
        return {
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": {"name": self._name},
            "spec": {"selector": {"matchLabels": {"app": self._name}}, "template": template},
        }


if __name__ == "__main__":
    main()
