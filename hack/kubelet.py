"""A stand-in for the kubelet, which runs each Job's commands as processes of this machine.

Nothing is isolated and no image is pulled. A volume is a folder, whose real path takes the place
of its mount path in the container's command and variables.
"""

import base64
import re
import shutil
import sys
import sysconfig
import threading
import traceback
from contextlib import ExitStack, suppress
from pathlib import Path

from hack.control_plane import ControlPlane
from hack.kubectl import CommandError, Kubectl, Manifest
from hack.paths import ROOT
from hack.processes import Process
from moetune_operator._manifests import PAYLOAD
from moetune_operator._names import GPU_RESOURCE

# On a node with this label, pods are left for a test to play.
MANUAL = "hack.moetune.dev/manual"


class Kubelet:
    def __init__(self, plane: ControlPlane, cleanup: ExitStack) -> None:
        self._plane, self._kubectl = plane, plane.kubectl
        self._payload = link_payload(plane.folder / "payload")
        self._nodes: set[str] = set()
        self._pods: dict[str, threading.Event] = {}  # by UID; set to end the pod
        self._threads = [threading.Thread(target=self._watch)]
        self._stopping = threading.Event()
        self._threads[0].start()
        cleanup.callback(self._stop)

    def add_node(self, name: str, labels: dict[str, str], gpus: int = 8) -> None:
        capacity = {"cpu": "256", "memory": "1Ti", "pods": "250", GPU_RESOURCE: str(gpus)}
        status = {
            "capacity": capacity,
            "allocatable": capacity,
            "conditions": [{"type": "Ready", "status": "True"}],
        }
        metadata = {"name": name, "labels": labels}
        # The taint keeps plan pods away, which nobody would play.
        spec = {"taints": [{"key": GPU_RESOURCE, "effect": "NoSchedule"}] * (MANUAL in labels)}
        self._nodes.update([] if MANUAL in labels else [name])
        self._kubectl.apply(
            {
                "apiVersion": "v1",
                "kind": "Node",
                "metadata": metadata,
                "spec": spec,
                "status": status,
            }
        )

    def set_status(self, pod: Manifest, status: Manifest) -> None:
        target = ("pod", pod["metadata"]["name"], "-n", pod["metadata"]["namespace"])
        with suppress(CommandError):  # It may have been deleted.
            self._kubectl.patch(*target, "--subresource=status", patch={"status": status})

    def end(self, pod: Manifest, container: Manifest, code: int, message: str = "") -> None:
        state = {"terminated": {"exitCode": code, "message": message}}
        entry = {"name": container["name"], "image": container["image"], "state": state}
        entry |= {"imageID": "", "ready": False, "restartCount": 0}
        self.set_status(
            pod, {"phase": "Failed" if code else "Succeeded", "containerStatuses": [entry]}
        )

    def _watch(self) -> None:
        while not self._stopping.wait(0.5):
            for pod in self._kubectl.items("pods", "-A", "--field-selector=spec.nodeName!="):
                meta = pod["metadata"]
                if "deletionTimestamp" in meta:
                    self._pods.setdefault(meta["uid"], threading.Event()).set()
                    if meta["deletionGracePeriodSeconds"]:
                        with suppress(CommandError):
                            where = ("-n", meta["namespace"], meta["name"])
                            self._kubectl("delete", "pod", *where, "--force", "--wait=false")
                elif meta["uid"] not in self._pods and self._is_ours(pod):
                    self._pods[meta["uid"]] = threading.Event()
                    self._threads.append(threading.Thread(target=self._run, args=[pod]))
                    self._threads[-1].start()

    def _is_ours(self, pod: Manifest) -> bool:
        return pod["spec"]["nodeName"] in self._nodes and "job-name" in pod["metadata"].get(
            "labels", ()
        )

    def _run(self, pod: Manifest) -> None:
        spec, folder = pod["spec"], self._plane.folder / "pods" / pod["metadata"]["name"]
        container = spec["containers"][0]
        try:
            for volume in spec["volumes"]:
                project(
                    self._kubectl, pod["metadata"]["namespace"], volume, folder / volume["name"]
                )
            self.set_status(pod, {"phase": "Running"})
            for each in [*spec.get("initContainers", ()), container]:
                code, log = self._run_container(pod, each, folder)
                if code:
                    break
        except CommandError:
            code, log = 128, traceback.format_exc()
        self.end(pod, container, code, log[-2000:] if code else "")

    def _run_container(self, pod: Manifest, container: Manifest, folder: Path) -> tuple[int, str]:
        paths = {m["mountPath"]: str(folder / m["name"]) for m in container["volumeMounts"]}
        paths[PAYLOAD] = str(self._payload)
        mounted = re.compile(rf"(?<![\w/])({'|'.join(map(re.escape, paths))})(?!\w)")

        def local(text: str) -> str:
            return mounted.sub(lambda match: paths[match[0]], text)

        namespace = pod["metadata"]["namespace"]
        env = {v["name"]: local(self._value(namespace, v)) for v in container.get("env", ())}
        account = self._plane.kubeconfig_of(namespace, pod["spec"]["serviceAccountName"])
        env |= {"KUBECONFIG": str(account), "TMPDIR": str(folder / "tmp")}
        program, *args = map(local, container["command"])
        command = [sys.executable if program == "python3" else program, *args]
        process = Process(command, folder / f"{container['name']}.log", env)
        while process.popen.poll() is None and not self._pods[pod["metadata"]["uid"]].wait(0.1):
            pass
        process.stop(grace=20)
        return process.popen.returncode % 256, process.log.read_text()

    def _value(self, namespace: str, variable: Manifest) -> str:
        if source := variable.get("valueFrom", {}).get("secretKeyRef"):
            secret = self._kubectl.get("secret", "-n", namespace, source["name"])
            return base64.b64decode(secret["data"][source["key"]]).decode()
        return str(variable.get("value", ""))

    def _stop(self) -> None:
        self._stopping.set()
        self._threads[0].join()
        for end in self._pods.values():
            end.set()
        for thread in self._threads:
            thread.join()


def project(kubectl: Kubectl, namespace: str, volume: Manifest, folder: Path) -> None:
    """Fill a folder as the kubelet fills a volume."""
    folder.mkdir(parents=True)
    if source := volume.get("configMap"):
        by_name = f"--field-selector=metadata.name={source['name']}"
        for found in kubectl.items("configmaps", "-n", namespace, by_name):
            data = {key: text.encode() for key, text in found.get("data", {}).items()}
            data |= {key: base64.b64decode(v) for key, v in found.get("binaryData", {}).items()}
            for item in source.get("items") or [{"key": key, "path": key} for key in data]:
                if item["key"] in data:
                    (folder / item["path"]).write_bytes(data[item["key"]])


def link_payload(folder: Path) -> Path:
    """What the tuner's image holds, made of links to this checkout and this Python's packages."""
    packages = folder / "python{}.{}".format(*sys.version_info[:2])
    packages.mkdir(parents=True)
    shutil.copy(ROOT / "tuner_image" / "launch.py", folder)
    for entry in [ROOT / "tuner_image" / "moetune", *Path(sysconfig.get_path("purelib")).iterdir()]:
        with suppress(FileExistsError):
            (packages / entry.name).symlink_to(entry)
    return folder
