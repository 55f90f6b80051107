"""moetune, installed from its chart in a cluster on loopback. Needs neither root nor Docker."""

import base64
import json
import sys
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families
from urllib3.exceptions import HTTPError

from hack.control_plane import NAMESPACE, ControlPlane
from hack.kubectl import Manifest
from hack.kubelet import Kubelet
from hack.minio import BUCKET, Minio
from hack.paths import CHART
from hack.processes import Process, free_port, is_listening, wait_for
from moetune_operator._runtime.settings import SETTINGS_VARIABLE

RECORDINGS_MAP = "recordings"
# In place of the operator's own timers, so that nobody waits for them.
QUICK = {
    "webhookLag": 0.5,
    "restartPoll": 0.5,
    "restartRetry": 1,
    "missingJob": 1,
    "policyGather": 0.2,
    "namespaces": 1,
    "departure": 3,
    "certificate": 2,
    "maxBackoff": 2,
    "admission": 1,
    "sweep": 3,
}
_WEBHOOK = "moetune-webhook"
_DEPLOYMENTS = {"controller": "moetune", "webhook": _WEBHOOK}


class LocalCluster:
    def __init__(self, folder: Path, cleanup: ExitStack, timers: Mapping[str, float]) -> None:
        self.folder, self._cleanup, self._timers = folder, cleanup, timers
        self.plane = ControlPlane(folder, cleanup)
        self.kubectl = self.plane.kubectl
        self.minio = Minio(folder, cleanup)
        self.kubelet = Kubelet(self.plane, cleanup)
        self.running: dict[str, Process] = {}
        self._webhook_port = free_port()
        self._metrics_ports: dict[str, int] = {}
        self.kubectl("create", "namespace", NAMESPACE)

    def helm(self, *command: str, values: Manifest | None = None, chart: Path = CHART) -> str:
        """Run helm on the chart. `values` override those for this cluster."""
        own = self.folder / "values.json"
        s3 = {"bucket": BUCKET, "endpoint": self.minio.endpoint}
        own.write_text(json.dumps({"s3": s3, "trials": {"replayConfigMap": RECORDINGS_MAP}}))
        args = (*command, "moetune", str(chart), "-n", NAMESPACE, "-f", str(own), "-f", "-")
        return self.kubectl.run("helm", *args, stdin=json.dumps(values or {})).stdout

    def install(self, values: Manifest | None = None, chart: Path = CHART) -> None:
        """Install or upgrade the chart, and start its two processes."""
        self.helm("upgrade", "--install", values=values, chart=chart)
        self.run_installed()

    def run_installed(self) -> None:
        self.kubectl("wait", "--for=condition=Established", "crd", "--all")
        # The only kind of Service that can point to loopback. It has no ports to map.
        outside = {"spec": {"type": "ExternalName", "externalName": "127.0.0.1"}}
        self.kubectl.patch("service", _WEBHOOK, "-n", NAMESPACE, patch=outside)
        webhooks = self.kubectl.get("mutatingwebhookconfiguration", _WEBHOOK)["webhooks"]
        paths = (f"/webhooks/{index}/clientConfig/service/port" for index in range(len(webhooks)))
        change = json.dumps(
            [{"op": "replace", "path": p, "value": self._webhook_port} for p in paths]
        )
        self.kubectl("patch", "mutatingwebhookconfiguration", _WEBHOOK, "--type=json", "-p", change)
        for part in _DEPLOYMENTS:
            self.start(part)

    def start(self, part: str, program: Sequence[str | Path] = ("-m", "moetune_operator")) -> None:
        """Run one of the chart's Deployments as a process, with its settings and its rights."""
        self.stop(part)
        self.running[part] = self.spawn(part, part, program)

    def spawn(
        self, part: str, name: str, program: Sequence[str | Path] = ("-m", "moetune_operator")
    ) -> Process:
        """Start one more process of a Deployment. Its log and metrics go by `name`."""
        deployment = self.kubectl.get("deployment", "-n", NAMESPACE, _DEPLOYMENTS[part])
        pod = deployment["spec"]["template"]["spec"]
        (container,) = pod["containers"]
        env = {variable["name"]: variable["value"] for variable in container["env"]}
        health, self._metrics_ports[name] = free_port(), free_port()
        local = {
            "address": "127.0.0.1",
            "healthPort": health,
            "metricsPort": self._metrics_ports[name],
            "webhookPort": self._webhook_port,
            "timers": self._timers,
            "certificateFolder": str(self.folder / "webhook-tls"),
        }
        env[SETTINGS_VARIABLE] = json.dumps(json.loads(env[SETTINGS_VARIABLE]) | local)
        env["KUBECONFIG"] = str(self.plane.kubeconfig_of(NAMESPACE, pod["serviceAccountName"]))
        if part == "controller":
            env |= self.minio.credentials
        else:
            self.mount_certificate(pod["volumes"][0]["secret"]["secretName"])
        command = [sys.executable, *program, *container["args"]]
        process = Process(command, self.folder / f"{name}.log", env)
        self._cleanup.callback(process.stop)
        port = self._webhook_port if part == "webhook" else health
        wait_for(f"the {part}", lambda: is_listening(port))
        return process

    def stop(self, part: str) -> None:
        """Kill a part. The controller's Lease is deleted, which saves waiting for its expiry."""
        if process := self.running.pop(part, None):
            process.stop()
            if part == "controller":
                with suppress(HTTPError):  # The API server may have ended too.
                    self.plane.api.delete("Lease", NAMESPACE, _DEPLOYMENTS[part])

    def mount_certificate(self, name: str = _WEBHOOK) -> None:
        secret = wait_for("the certificate", lambda: self.plane.api.get("Secret", NAMESPACE, name))
        (self.folder / "webhook-tls").mkdir(exist_ok=True)
        for key, value in secret["data"].items():
            (self.folder / "webhook-tls" / key).write_bytes(base64.b64decode(value))

    def metric(self, part: str, name: str, **labels: str) -> float:
        """Return the sum of a metric's samples that have these labels."""
        with urllib.request.urlopen(
            f"http://127.0.0.1:{self._metrics_ports[part]}/metrics"
        ) as page:
            families = list(text_string_to_metric_families(page.read().decode()))
        samples = (sample for family in families for sample in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    def add_recordings(self, namespace: str, by_device: Mapping[str, Path]) -> None:
        files = [f"--from-file={device}.json.gz={path}" for device, path in by_device.items()]
        self.kubectl("create", "configmap", RECORDINGS_MAP, "-n", namespace, *files)


@contextmanager
def bare_cluster(folder: Path, timers: Mapping[str, float] = QUICK) -> Iterator[LocalCluster]:
    with ExitStack() as cleanup:
        yield LocalCluster(folder, cleanup, timers)


@contextmanager
def local_cluster(
    folder: Path, values: Manifest | None = None, timers: Mapping[str, float] = QUICK
) -> Iterator[LocalCluster]:
    with bare_cluster(folder, timers) as cluster:
        cluster.install(values)
        yield cluster
