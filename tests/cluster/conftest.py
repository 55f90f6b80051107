import itertools
import json

import pytest

from hack.kubelet import MANUAL
from hack.local_cluster import local_cluster
from hack.processes import wait_for
from moetune._pod.task import TASK_VARIABLE, Task
from tests import samples
from tests.tenant import Tenant

NUMBERS = itertools.count()


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    with local_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        for product in ("NVIDIA-H100-80GB-HBM3", "NVIDIA-H200"):
            cluster.kubelet.add_node(product.lower(), {"nvidia.com/gpu.product": product})
        # With no GPU label, so that only a job that names it lands here.
        cluster.kubelet.add_node("manual", {MANUAL: "true"}, gpus=64)
        yield cluster


class Player(Tenant):
    """Also plays the tuner's pods on the manual node, which is quick and can go wrong at will."""

    def __init__(self, cluster):
        super().__init__(cluster.kubectl, f"test-{next(NUMBERS)}")
        self._cluster = cluster

    def apply_manual(self, *names, **spec):
        devices = [{"name": name, "nodeSelector": {MANUAL: "true"}} for name in names]
        self.apply(samples.tuning_job(devices=devices, **spec))

    def pod_of(self, device):
        waiting = ("-l", f"moetune.dev/device={device}", "--field-selector=status.phase=Pending")

        def current():
            jobs = {each.get("job") for each in self.wait(bool)["devices"]}
            pods = self.items("pods", *waiting)
            return [pod for pod in pods if pod["metadata"]["labels"]["job-name"] in jobs]

        return wait_for(f"the pod of {device}", current)[0]

    def end(self, device, code=0, **report):
        pod = self.pod_of(device)
        self.patch("configmap", pod["metadata"]["labels"]["job-name"], data=report)
        self._cluster.kubelet.end(pod, pod["spec"]["containers"][0], code)

    def succeed(self, name, **how):
        env = {v["name"]: v["value"] for v in self.pod_of(name)["spec"]["containers"][0]["env"]}
        work = Task.model_validate_json(env[TASK_VARIABLE]).work
        result = samples.result(work.shapes, replay=True, options=work.options, **how)
        self.end(name, output=result.model_dump_json())
        return result

    def admit(self, pod):
        """The pod as the API server would store it, and the warnings."""
        done = self.apply(pod, "--dry-run=server", "-o", "json")
        return json.loads(done.stdout), done.stderr

    def bucket(self):
        return self._cluster.minio.objects(f"replays/{self.namespace}/")


@pytest.fixture
def user(cluster):
    player = Player(cluster)
    yield player
    player.kubectl("delete", "mtj", "--all")
