"""A stand-in for the kubelet, which runs each Job's commands as processes of this machine.

Nothing is isolated and no image is pulled. A volume is a folder, whose real path takes the place
of its mount path in the container's command and variables. A server only looks ready, unless its
pod asks to be started for real.
"""

import base64
import os
import re
import shutil
import sys
import threading
import time
import traceback
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path
from urllib.request import urlopen

from kubernetes.dynamic.exceptions import DynamicApiError, NotFoundError
from urllib3.exceptions import HTTPError

from hack.control_plane import ControlPlane
from hack.engine import Engine
from hack.kubectl import CommandError, Kubectl, Manifest
from hack.paths import ROOT
from hack.pod_logs import serve_logs
from hack.processes import Process, wait_for
from moetune._base.plugin_folder import write_plugin
from moetune_operator._injection.init_containers import PAYLOAD
from moetune_operator._resource.names import FILES_ANNOTATION, GPU_RESOURCES, PLUGIN_CONTAINER
from moetune_operator._resource.status import timestamp

# On a node with this label, pods are left for a test to play.
MANUAL = "hack.moetune.dev/manual"
PULLS = "hack.moetune.dev/pulls"  # on a serving pod: the digest that its image turns out to have

# On a serving pod: it gets ready "slowly", or only "without files" of moetune's, or it gets ready
# and then "crashes with files". It may start only "without the plugin", whose image is not found.
# Or it runs as a process, either "for real" or only "for real with files".
STARTS = "hack.moetune.dev/starts"
_SLOWLY_SECONDS = 0.5


@dataclass
class _Run:
    """A pod that runs as processes."""

    job: str | None
    paths: dict[str, str] = field(default_factory=dict)  # the real folder of each mount
    seconds: float = 0  # once it has ended
    is_hidden: bool = False  # whether its end is kept from the cluster


class Kubelet:
    def __init__(self, plane: ControlPlane, cleanup: ExitStack) -> None:
        self._plane, self._kubectl = plane, plane.kubectl
        self._payload = link_payload(plane.folder / "payload")
        self._nodes: set[str] = set()
        self._pods: dict[str, threading.Event] = {}  # by UID; set to end the pod
        self.engine: Engine | None = None  # what every image has
        self._runs: dict[str, _Run] = {}  # by the pod's name
        self._logs_port = serve_logs(self._log, plane.folder, cleanup)
        self._first_seen: dict[str, float] = {}
        self._threads = [threading.Thread(target=self._watch)]
        self._stopping = threading.Event()
        self._threads[0].start()
        cleanup.callback(self.stop)

    def add_node(
        self, name: str, labels: dict[str, str], gpus: int = 8, resource: str = GPU_RESOURCES[0]
    ) -> None:
        capacity = {"cpu": "256", "memory": "1Ti", "ephemeral-storage": "1Ti"}
        capacity |= {"pods": "10000", resource: str(gpus)}
        status: Manifest = {
            "capacity": capacity,
            "allocatable": capacity,
            "conditions": [{"type": "Ready", "status": "True"}],
        }
        if self.engine:  # Only then does a server have a log.
            status["addresses"] = [{"type": "InternalIP", "address": "127.0.0.1"}]
            status["daemonEndpoints"] = {"kubeletEndpoint": {"Port": self._logs_port}}
        metadata = {"name": name, "labels": labels}
        # The taint keeps plan pods away, which nobody would play.
        spec = {"taints": [{"key": resource, "effect": "NoSchedule"}] * (MANUAL in labels)}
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
        where = pod["metadata"]["namespace"], pod["metadata"]["name"]
        with suppress(NotFoundError):
            self._plane.api.patch("Pod", *where, {"status": status}, "status")

    def show(
        self, pod: Manifest, phase: str, state: Manifest, image_id: str = "", *, hangs: bool = False
    ) -> None:
        """Give its first container a state. If it runs, it is ready unless it `hangs`."""
        is_ready, now = "running" in state and not hangs, timestamp(datetime.now(UTC))
        container = pod["spec"]["containers"][0]
        entry = {"name": container["name"], "image": container["image"], "state": state}
        entry |= {
            "imageID": image_id,
            "ready": is_ready,
            "restartCount": int("waiting" in state and phase == "Running"),
        }
        ready = {"type": "Ready", "status": str(is_ready), "lastTransitionTime": now}
        conditions = [c for c in pod["status"].get("conditions", ()) if c["type"] != "Ready"]
        status = {"phase": phase, "containerStatuses": [entry], "conditions": [*conditions, ready]}
        self.set_status(pod, status | {"podIP": "127.0.0.1"})

    def end(self, pod: Manifest, code: int, image_id: str = "", **details: str) -> None:
        state = {"terminated": {"exitCode": code, **details}}
        self.show(pod, "Failed" if code else "Succeeded", state, image_id)

    def end_process(self, pod: Manifest) -> None:
        """End a pod's process, and leave its status as it is."""
        run = self._runs[pod["metadata"]["name"]]
        run.is_hidden = True
        self._pods[pod["metadata"]["uid"]].set()
        wait_for("the process to end", lambda: run.seconds)

    def seconds_run(self, job: str) -> float:
        """Return how long the pods of a Job ran."""
        return sum(run.seconds for run in self._runs.values() if run.job == job)

    def _log(self, pod: str, container: str) -> str:
        """Return a log with the paths that the container would have seen."""
        path = self._plane.folder / "pods" / pod / f"{container}.log"
        text = path.read_text(errors="replace") if path.exists() else ""
        for inside, real in self._runs[pod].paths.items() if pod in self._runs else ():
            text = text.replace(real, inside)
        return text

    def _watch(self) -> None:
        while not self._stopping.wait(0.3):
            with suppress(DynamicApiError, HTTPError):  # The API server may be restarting.
                for pod in self._plane.api.scan("Pod"):
                    self._tend(pod)

    def _tend(self, pod: Manifest) -> None:
        meta, node = pod["metadata"], pod["spec"].get("nodeName")
        if node and "deletionTimestamp" in meta:
            self._pods.setdefault(meta["uid"], threading.Event()).set()
            if node not in self._nodes and pod["status"]["phase"] in ("Pending", "Running"):
                self.end(pod, 143)  # A Job keeps its pod until that has ended.
            if meta["deletionGracePeriodSeconds"]:
                self._plane.remove_pod(meta)
        elif node and "job-name" not in meta.get("labels", ()) and not _is_real(meta):
            self._pretend(pod)
        elif node in self._nodes and meta["uid"] not in self._pods:
            self._pods[meta["uid"]] = threading.Event()
            self._threads.append(threading.Thread(target=self._run, args=[pod]))
            self._threads[-1].start()

    def _pretend(self, pod: Manifest) -> None:
        """Give a server's pod its next status, if that is due."""
        meta, status = pod["metadata"], pod["status"]
        notes = meta.get("annotations", {})
        how, has_files = notes.get(STARTS), FILES_ANNOTATION in notes
        waited = time.monotonic() - self._first_seen.setdefault(meta["uid"], time.monotonic())
        inits = [each["name"] for each in pod["spec"].get("initContainers", ())]
        if how == "without the plugin" and PLUGIN_CONTAINER in inits:
            entry = {"name": PLUGIN_CONTAINER, "state": {"waiting": {"reason": "ErrImagePull"}}}
            self.set_status(pod, {"initContainerStatuses": [entry | {"image": "", "imageID": ""}]})
        elif status["phase"] == "Pending" and (how != "slowly" or waited > _SLOWLY_SECONDS):
            hangs = how == "without files" and has_files
            self.show(pod, "Running", {"running": {}}, notes.get(PULLS, ""), hangs=hangs)
        elif how == "crashes with files" and has_files and status["containerStatuses"][0]["ready"]:
            self.show(pod, "Running", {"waiting": {"reason": "CrashLoopBackOff"}})

    def _run(self, pod: Manifest) -> None:
        spec, folder = pod["spec"], self._plane.folder / "pods" / pod["metadata"]["name"]
        container, started = spec["containers"][0], time.monotonic()
        job = pod["metadata"].get("labels", {}).get("job-name")
        run = self._runs[pod["metadata"]["name"]] = _Run(job)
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
        run.seconds = time.monotonic() - started
        if not run.is_hidden:
            self.end(pod, code, message=log[-2000:] if code else "")

    def _run_container(self, pod: Manifest, container: Manifest, folder: Path) -> tuple[int, str]:
        # Only the plugin is mounted by a subPath, into a folder that is not ours to change.
        mounts, plugins = container["volumeMounts"], set[str]()
        plugins.update(str(folder / m["name"]) for m in mounts if "subPath" in m)
        paths = {m["mountPath"]: str(folder / m["name"]) for m in mounts if "subPath" not in m}
        self._runs[pod["metadata"]["name"]].paths = paths
        paths[PAYLOAD] = str(self._payload)
        mounted = re.compile(rf"(?<![\w/])({'|'.join(map(re.escape, paths))})(?!\w)")

        def local(text: str) -> str:
            return mounted.sub(lambda match: paths[match[0]], text)

        namespace = pod["metadata"]["namespace"]
        env = {v["name"]: local(self._value(namespace, v)) for v in container.get("env", ())}
        account = self._plane.kubeconfig_of(namespace, pod["spec"]["serviceAccountName"])
        env |= {"KUBECONFIG": str(account), "TMPDIR": str(folder / "tmp")}
        programs = {"python3": [sys.executable]}
        if self.engine:
            env, programs["vllm"] = self.engine.env | env, self.engine.vllm
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [*plugins, env.get("PYTHONPATH")]))
        program, *args = map(local, [*container["command"], *container.get("args", ())])
        command = [*programs.get(program, [program]), *args]
        process = Process(command, folder / f"{container['name']}.log", env)
        probe = container.get("readinessProbe", {}).get("httpGet")
        while process.popen.poll() is None and not self._pods[pod["metadata"]["uid"]].wait(0.1):
            if probe and _answers(probe):
                self.show(pod, "Running", {"running": {}})
                probe = None
        process.stop(grace=20)
        return process.popen.returncode % 256, process.log.read_text()

    def _value(self, namespace: str, variable: Manifest) -> str:
        if source := variable.get("valueFrom", {}).get("secretKeyRef"):
            secret = self._kubectl.get("secret", "-n", namespace, source["name"])
            return base64.b64decode(secret["data"][source["key"]]).decode()
        return str(variable.get("value", ""))

    def stop(self) -> None:
        self._stopping.set()
        self._threads[0].join()
        for end in self._pods.values():
            end.set()
        for thread in self._threads:
            thread.join()


def _is_real(meta: Manifest) -> bool:
    notes = meta.get("annotations", {})
    return notes.get(STARTS) in ("for real", *["for real with files"] * (FILES_ANNOTATION in notes))


def _answers(probe: Manifest) -> bool:
    try:
        with urlopen(f"http://127.0.0.1:{probe['port']}{probe['path']}", timeout=1):
            return True
    except OSError:
        return False


def project(kubectl: Kubectl, namespace: str, volume: Manifest, folder: Path) -> None:
    """Fill a folder as the kubelet fills a volume."""
    folder.mkdir(parents=True)
    if claim := volume.get("persistentVolumeClaim"):
        name = kubectl.get("pvc", "-n", namespace, claim["claimName"])["spec"]["volumeName"]
        folder.rmdir()
        folder.symlink_to(kubectl.get("pv", name)["spec"]["hostPath"]["path"])
    if source := volume.get("hostPath"):
        folder.rmdir()
        folder.symlink_to(source["path"])
    if source := volume.get("configMap"):
        by_name = f"--field-selector=metadata.name={source['name']}"
        for found in kubectl.items("configmaps", "-n", namespace, by_name):
            data = contents(found)
            for item in source.get("items") or [{"key": key, "path": key} for key in data]:
                if item["key"] in data:
                    (folder / item["path"]).write_bytes(data[item["key"]])


def contents(config_map: Manifest) -> dict[str, bytes]:
    data = {key: text.encode() for key, text in config_map.get("data", {}).items()}
    return data | {key: base64.b64decode(v) for key, v in config_map.get("binaryData", {}).items()}


def link_payload(folder: Path) -> Path:
    """Build our images' payload from links to this checkout and this Python's packages."""
    packages = folder / "python{}.{}".format(*sys.version_info[:2])
    packages.mkdir(parents=True)
    shutil.copy(ROOT / "tuner_image" / "launch.py", folder)
    write_plugin(folder / "plugin")
    installed = (Path(each).glob("*") for each in sys.path if each.endswith("-packages"))
    for entry in chain([ROOT / "tuner_image" / "moetune"], *installed):
        with suppress(FileExistsError):
            (packages / entry.name).symlink_to(entry)
    return folder
