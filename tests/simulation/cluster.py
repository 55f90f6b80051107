"""One namespace of a cluster in memory, in which time passes by the minute.

The operator is the real one. The API server, the workloads' controllers, the scheduler, the kubelet
and the tuner's pods are simulated.
"""

from base64 import b64decode
from datetime import UTC, datetime, timedelta
from unittest.mock import patch

from moetune._base.errors import MoetuneError
from moetune._cli import task
from moetune._planning.source import Description
from moetune_operator._injection.inject import annotated_files
from moetune_operator._kube.nodes import Node
from moetune_operator._resource.job import TuningJob
from moetune_operator._resource.names import KIND, TASK_LABEL
from moetune_operator._resource.status import RolloutStatus, timestamp
from moetune_operator._runtime.settings import Settings, Timers
from tests.samples import FAST, IMAGE, QWEN, result, tuning_job, work_of
from tests.simulation.api import Api, copy
from tests.simulation.operator import Killed, Operator, admit
from tests.simulation.workloads import Controller, condition_of, is_ready
from tests.world import NVIDIA, PRODUCT, UNMOUNTED

GPU = {"limits": {NVIDIA: "1"}}


class Cluster:
    def __init__(self, gpus=8, **settings):
        self.settings = Settings(timers=Timers(webhook_lag=0), **settings)
        self.now = datetime.now(UTC).replace(microsecond=0) - timedelta(hours=12)
        self.api = Api(lambda: self.now, self._admit)
        self.nodes = {"a": Node({PRODUCT: "H100"}, NVIDIA, gpus=gpus)}
        self.digest = "sha256:1"  # of what any tag points to
        self.fault = lambda pod: None  # or: "crashes" once ready, "hangs", or "cannot pull"
        self.tune = lambda work: result(work.shapes, options=work.options, winner=self.winner)
        self.winner, self.check_admitted = FAST, lambda pod: None
        self.refusal = lambda pod: None  # of the cluster's own admission rules
        self.writes_to_live = 0  # of the controller, if it is to be killed
        self.rolled_by_moetune, self.outages, self.replaced = set(), [], []
        self._operator = Operator(self)

    def deploy(self, name="a", replicas=2, kind="Deployment", container=None, **spec):
        server = {"name": "vllm", "image": IMAGE, "resources": GPU} | (container or {})
        labels = {"app": name, "serves": "yes"}
        template = {"metadata": {"labels": labels}, "spec": {"containers": [server]}}
        spec = {"replicas": replicas, "template": template} | spec
        self.api.create({"kind": kind, "metadata": {"name": name}, "spec": spec})
        self.settle()
        self.wait(2 * replicas if kind == "StatefulSet" else 1)
        self.now += timedelta(minutes=10)
        self.settle()

    def workload(self, name="a"):
        found = (self.api.objects.get((kind, name)) for kind in ("Deployment", "StatefulSet"))
        return next(filter(None, found))

    def scale(self, replicas, name="a"):
        self.rolled_by_moetune.discard(name)  # What its controller does now is the user's doing.
        self.api.patch(self.workload(name)["kind"], "", name, {"spec": {"replicas": replicas}})
        self.settle()

    def add_job(self, name="job", **spec):
        self.api.create(tuning_job(name, podSelector={"matchLabels": {"serves": "yes"}}, **spec))
        self.settle()

    def edit(self, name="job", **spec):
        self.api.patch(KIND, "", name, {"spec": spec})
        self.settle()

    def delete(self, kind, name):
        self.api.delete(kind, "", name)
        self.settle()

    def add_rival(self, name="rival", gpus=1, **spec):
        """Add another tenant's pod, which is older than any that a restart makes."""
        container = {"name": "main", "image": "trainer", "resources": {"limits": {NVIDIA: gpus}}}
        metadata = {"name": name, "namespace": "other"}
        self.api.create(
            {"kind": "Pod", "metadata": metadata, "spec": {"containers": [container]} | spec}
        )
        self.settle()

    def status(self, name="job"):
        return TuningJob.of(self.api.objects[KIND, name]).status

    def rollout(self, name="job"):
        return self.status(name).rollout or RolloutStatus()

    def reason(self, kind="Ready", name="job"):
        return self.status(name).condition(kind).reason

    def pods(self, name="a"):
        return self.api.select("Pod", "", f"app={name}")

    def counts(self, name="a"):
        """How many of its pods are ready, and how many have anything of moetune's."""
        pods = self.pods(name)
        return sum(map(is_ready, pods)), sum(bool(annotated_files(pod)) for pod in pods)

    def new_pod(self, name="a", **container):
        """The pod that its controller would get now."""
        pod = copy(self.workload(name)["spec"]["template"]) | {"kind": "Pod"}
        pod["spec"]["containers"][0] |= container
        return self.api.create(pod, dry_run="All")

    def names(self, part):
        """Those of the ConfigMaps that contain this."""
        return [name for kind, name in self.api.objects if kind == "ConfigMap" and part in name]

    def files_in(self, pod):
        """What a container that starts now would read."""
        files = {}
        for source in (v["configMap"] for v in pod["spec"].get("volumes", ()) if "configMap" in v):
            body = self.api.objects.get(("ConfigMap", source["name"]), {})
            data = {
                key: b64decode(text).decode() for key, text in body.get("binaryData", {}).items()
            }
            files |= {each["path"]: data.get(each["key"]) for each in source.get("items", ())}
        return files

    def age(self, time):
        return (self.now - datetime.fromisoformat(time)).total_seconds()

    def note_removal(self, pod):
        name = pod["metadata"]["labels"]["app"]
        self.replaced.append((self.now, pod["metadata"]["name"]))
        if is_ready(pod) and self.counts(name)[0] == 1:
            self.outages.append(name)

    def wait(self, minutes=1):
        for _ in range(minutes):
            self.now += timedelta(minutes=1)
            self.settle()

    def settle(self):
        for _ in range(60):
            writes = self.api.writes
            self._run_kubernetes()
            if writes != self.api.writes:
                continue
            try:
                if not self._operator.run() and writes == self.api.writes:
                    return
            except Killed:
                self._operator = Operator(self)
        raise AssertionError("It does not come to rest.")

    def _admit(self, pod):
        if "app" in pod["metadata"]["labels"]:
            admit(self.api, pod)
            self.check_admitted(pod)
        if why := self.refusal(pod):
            raise MoetuneError(why)

    def _run_kubernetes(self):
        self.api.collect_garbage()
        for body in (*self.api.all("Deployment"), *self.api.all("StatefulSet")):
            Controller(self, body).run()
        for pod in self.api.all("Pod"):
            if "nodeName" not in pod["spec"]:
                self.schedule(pod)
            elif "app" in pod["metadata"]["labels"]:
                self._run_pod(pod)
        for job in self.api.all("Job"):
            if "status" not in job and (report := self._report(work_of(job["spec"]["template"]))):
                self._end(job, report)

    def _report(self, work):
        """`tune` returns a result, or why it failed, or None while it goes on."""
        if work.kind == "plan":
            with patch.object(task, "describe", lambda *_: Description(QWEN)):
                return task._plan(work.model_copy(update=UNMOUNTED))
        if not (done := self.tune(work)) or isinstance(done, str):
            return done and {"error": done}
        self.now += timedelta(seconds=1)
        update = {"created": self.now, "options": work.options}
        return {"output": done.model_copy(update=update).model_dump_json()}

    def schedule(self, pod):
        def gpus(each):
            return int(each["spec"]["containers"][0]["resources"]["limits"][NVIDIA])

        for name, node in self.nodes.items():
            taken = sum(gpus(p) for p in self.api.all("Pod") if p["spec"].get("nodeName") == name)
            is_selected = pod["spec"].get("nodeSelector", {}).items() <= node.labels.items()
            if taken + gpus(pod) <= node.gpus and is_selected and not node.is_cordoned:
                self.api.patch("Pod", "", pod["metadata"]["name"], {"spec": {"nodeName": name}})
                return

    def _run_pod(self, pod):
        """A server is ready after a minute. One that crashes does so a minute later."""
        fault, status = self.fault(pod), pod.get("status", {})
        state = next(iter(status.get("containerStatuses", ())), {}).get("state", {})
        if fault == "cannot pull" and not status:
            waiting = {"name": "moetune-plugin", "state": {"waiting": {"reason": "ErrImagePull"}}}
            self.api.write_status(pod, {"phase": "Pending", "initContainerStatuses": [waiting]})
        elif not status:
            self._show(pod, {"running": {"startedAt": timestamp(self.now)}}, ready=False)
        elif "running" in state and self.age(condition_of(pod)["lastTransitionTime"]) >= 60:
            if is_ready(pod) and fault == "crashes":
                self.crash(pod)
            elif not is_ready(pod) and fault != "hangs":
                self._show(pod, state, ready=True)
        elif "terminated" in state and not fault and self.age(state["terminated"]["finishedAt"]):
            self._show(
                pod, {"running": {"startedAt": timestamp(self.now)}}, ready=False, restarts=1
            )

    def crash(self, pod):
        ended = {"exitCode": 1, "finishedAt": timestamp(self.now)}
        self._show(pod, {"terminated": ended}, ready=False)

    def _show(self, pod, state, *, ready, restarts=0):
        (old,) = pod.get("status", {}).get("containerStatuses", [{}])
        container = {"name": "vllm", "state": state, "ready": ready}
        container["restartCount"] = old.get("restartCount", 0) + restarts
        container["imageID"] = old.get("imageID", f"image@{self.digest}")
        now = {"type": "Ready", "status": str(ready), "lastTransitionTime": timestamp(self.now)}
        status = {"phase": "Running", "containerStatuses": [container], "conditions": [now]}
        self.api.write_status(pod, status)

    def _end(self, job, report):
        meta, is_failure = job["metadata"], "error" in report
        self.api.patch("ConfigMap", "", meta["name"], {"data": report})
        labels = {TASK_LABEL: meta["labels"][TASK_LABEL], "job-name": meta["name"]}
        metadata = {"name": meta["name"], "labels": labels, "ownerReferences": [meta]}
        container = {"name": "tune", "resources": {"limits": {NVIDIA: 0}}}
        status = {"phase": "Succeeded", "containerStatuses": [{"imageID": f"image@{self.digest}"}]}
        pod = {"metadata": metadata, "spec": {"containers": [container]}, "status": status}
        with patch.object(self, "refusal", lambda pod: None):
            self.api.create(pod | {"kind": "Pod"})
        ended = {"type": "Failed" if is_failure else "Complete", "status": "True"}
        self.api.write_status(job, {"conditions": [ended | {"reason": "PodFailurePolicy"}]})
