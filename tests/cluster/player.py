"""A user who also plays the tuner's pods, which is quick and can go wrong at will."""

import itertools
import json

from hack.kubelet import MANUAL
from hack.processes import wait_for
from tests import samples
from tests.tenant import Tenant

NUMBERS = itertools.count()
TRUSTED = "registry.example.com/trusted:1.0.0"
ON_CHANGE = {"policy": "OnChange", "soak": "0s"}


def manual(name, node="true", **more):
    return {"name": name, "nodeSelector": {MANUAL: node}} | more


def mounted(status):
    return [file["name"] for mount in status.get("mounts", ()) for file in mount["files"]]


class Player(Tenant):
    def __init__(self, cluster):
        super().__init__(cluster.kubectl, f"test-{next(NUMBERS)}")
        self._cluster, self._api = cluster, cluster.plane.api

    def job(self, name):
        return self._api.get("MoeTuningJob", self.namespace, name)

    def apply_manual(self, *devices, name="qwen3", **spec):
        self.apply(samples.tuning_job(name, devices=list(map(manual, devices)), **spec))

    def edit(self, name="qwen3", **spec):
        self.patch("mtj", name, spec=spec)

    def device(self, device="gpu", name="qwen3", image=None):
        """With `image`, the device's status for that next image."""
        status = self.wait(bool, name)
        ahead = (each for each in status.get("nextImages", ()) if each["image"] == image)
        found = (next(ahead, {}) if image else status).get("devices", ())
        return next((each for each in found if each["name"] == device), {})

    def pod_of(self, device="gpu", name="qwen3", *, placed=True, image=None):
        """The pod that is yet to end, of the Job that the status names."""

        def current():
            status = self.device(device, name, image)
            where = status.get("jobNamespace", self.namespace), f"job-name={status.get('job')}"
            pods = self._api.select("Pod", *where, "status.phase!=Failed,status.phase!=Succeeded")
            pods = (pod for pod in pods if "deletionTimestamp" not in pod["metadata"])
            return [pod for pod in pods if "nodeName" in pod["spec"] or not placed]

        try:
            return wait_for(f"the pod of {device}", current, 60)[0]
        except TimeoutError:
            raise AssertionError(json.dumps(self.status(name), indent=1)) from None

    def report(self, pod, **data):
        meta = pod["metadata"]
        self._api.patch("ConfigMap", meta["namespace"], meta["labels"]["job-name"], {"data": data})

    def end(self, device="gpu", code=0, name="qwen3", image_id="", image=None, **report):
        pod = self.pod_of(device, name, image=image)
        self.report(pod, **report)
        self._cluster.kubelet.end(pod, code, image_id)

    def succeed(self, gpu="gpu", name="qwen3", image_id="", image=None, **how):
        work = samples.work_of(self.pod_of(gpu, name, image=image))
        result = samples.result(work.shapes, replay=True, options=work.options, **how)
        self.end(gpu, 0, name, image_id, image, output=result.model_dump_json())
        return result

    def succeed_with_large_files(self, gpu):
        """Nine such files are too many for one ConfigMap, and six are not."""
        work = samples.work_of(self.pod_of(gpu))
        body = samples.result(work.shapes, gpu, replay=True).model_dump(mode="json")
        del body["setups"]  # They are named by their content.
        for part in body["shapes"]:
            part["configs"] = dict.fromkeys(range(1, 1025), samples.FAST.settings())
        self.end(gpu, output=json.dumps(body, separators=(",", ":")))

    def tuned(self, name="qwen3", **spec):
        """Apply a job of one device, and see it through."""
        self.apply_manual("gpu", name=name, **spec)
        result = self.succeed("gpu", name)
        self.wait_until("Ready", name)
        return result

    def published(self, name="qwen3"):
        found = self._api.get("ConfigMap", self.namespace, f"{name}-moetune") or {}
        return list(found.get("data", {}).values())

    def bucket(self):
        return self._cluster.minio.objects(f"replays/{self.namespace}/")
