"""moetune, installed from its chart in a cluster on loopback. Needs neither root nor Docker."""

import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from hack.control_plane import ControlPlane
from hack.kubelet import Kubelet
from hack.minio import BUCKET, Minio
from hack.paths import CHART
from hack.processes import Process, free_port, is_listening, wait_for
from moetune_operator._settings import SETTINGS_VARIABLE

NAMESPACE, RECORDINGS_MAP = "moetune-system", "recordings"
_DEPLOYMENTS = {"controller": "moetune", "webhook": "moetune-webhook"}


class LocalCluster:
    def __init__(self, folder: Path, cleanup: ExitStack) -> None:
        self.folder = folder
        self.plane = ControlPlane(folder, cleanup)
        self.kubectl = self.plane.kubectl
        self.minio = Minio(folder, cleanup)
        self.kubelet = Kubelet(self.plane, cleanup)
        values = {
            "s3": {"bucket": BUCKET, "endpoint": self.minio.endpoint},
            "trials": {"replayConfigMap": RECORDINGS_MAP},
        }
        install = ("install", "moetune", CHART, "-n", NAMESPACE, "--create-namespace", "-f", "-")
        self.kubectl.run("helm", *install, stdin=json.dumps(values))
        self.kubectl("wait", "--for=condition=Established", "crd/moetuningjobs.moetune.dev")
        self._webhook_port = free_port()
        self._route_webhook()
        self._running: dict[str, Process] = {}
        for part in _DEPLOYMENTS:
            self.start(part)
            cleanup.callback(self.stop, part)

    def start(self, part: str) -> None:
        """Run one of the chart's Deployments as a process, with its settings and its rights."""
        deployment = self.kubectl.get("deployment", "-n", NAMESPACE, _DEPLOYMENTS[part])
        pod = deployment["spec"]["template"]["spec"]
        (container,) = pod["containers"]
        env = {variable["name"]: variable["value"] for variable in container.get("env", ())}
        health = free_port()
        local = {
            "address": "127.0.0.1",
            "healthPort": health,
            "webhookPort": self._webhook_port,
            "certificateFolder": str(self.folder),
        }
        env[SETTINGS_VARIABLE] = json.dumps(json.loads(env.get(SETTINGS_VARIABLE, "{}")) | local)
        env["KUBECONFIG"] = str(self.plane.kubeconfig_of(NAMESPACE, pod["serviceAccountName"]))
        env |= self.minio.credentials if part == "controller" else {}
        command = [sys.executable, "-m", "moetune_operator", *container["args"]]
        self._running[part] = Process(command, self.folder / f"{part}.log", env)
        port = self._webhook_port if part == "webhook" else health
        wait_for(f"the {part}", lambda: is_listening(port))

    def stop(self, part: str) -> None:
        if process := self._running.pop(part, None):
            process.stop()

    def add_recordings(self, namespace: str, by_device: Mapping[str, Path]) -> None:
        files = [f"--from-file={device}.json.gz={path}" for device, path in by_device.items()]
        self.kubectl("create", "configmap", RECORDINGS_MAP, "-n", namespace, *files)

    def _route_webhook(self) -> None:
        """A Service cannot point to loopback."""
        url = f"https://127.0.0.1:{self._webhook_port}/pods"
        client = {"url": url, "caBundle": self.plane.certificate}
        change = [{"op": "replace", "path": "/webhooks/0/clientConfig", "value": client}]
        target = "mutatingwebhookconfiguration/moetune-webhook"
        self.kubectl("patch", target, "--type=json", "-p", json.dumps(change))


@contextmanager
def local_cluster(folder: Path) -> Iterator[LocalCluster]:
    with ExitStack() as cleanup:
        yield LocalCluster(folder, cleanup)
