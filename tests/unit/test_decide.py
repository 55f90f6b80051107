"""Decisions on made-up observations. The cluster tests show that they are carried out."""

import json

import pytest

from moetune._bench import Backend
from moetune._pod.task import TASK_VARIABLE, Task
from moetune_operator._actions import Delete, Keep, Observation, Publish, Start
from moetune_operator._decide import decide
from moetune_operator._devices import Node, discover
from moetune_operator._job import TuningJob
from moetune_operator._settings import Settings
from moetune_operator._status import Status
from tests.samples import FAST, H100_FILE, IMAGE, result, tuning_job

PRODUCT = "nvidia.com/gpu.product"


class World:
    """Holds the objects of one job, and settles as the reconciler does."""

    def __init__(self, **spec):
        self.spec, self.generation, self.status = tuning_job(**spec)["spec"], 1, Status()
        self.nodes = [Node({PRODUCT: "H100"}, has_gpu=True)]
        self.objects, self.pods = {"Job": {}, "ConfigMap": {}}, []
        self.settle()

    def settle(self):
        job = TuningJob("qwen3", "default", "uid", self.generation, self.spec, self.status)
        jobs = list(self.objects["Job"].values())
        seen = Observation(job, self.nodes, jobs, self.pods, self.objects["ConfigMap"], "now")
        decision = decide(seen, Settings())
        for action in decision.actions:
            match action:
                case Start(batch_job=body) | Keep(record=body) | Publish(config_map=body):
                    self.objects[body["kind"]][body["metadata"]["name"]] = body
                case Delete(kind=kind, name=name):
                    del self.objects[kind][name]
        if decision.actions:
            self.settle()
        else:
            self.status = decision.status

    def edit(self, **spec):
        self.spec, self.generation = self.spec | spec, self.generation + 1
        self.settle()

    @property
    def job(self):
        (body,) = self.objects["Job"].values()
        return body

    def end(self, outcome="Complete", **report):
        self.job["status"] = {"conditions": [{"type": outcome, "status": "True"}]}
        name = self.job["metadata"]["name"]
        self.objects["ConfigMap"][name] = {"metadata": {"name": name}, "data": report}
        self.settle()

    def succeed(self, **how):
        self.end(output=result(**how).model_dump_json())

    def show_pod(self, status):
        labels = {"job-name": self.job["metadata"]["name"]}
        self.pods = [{"metadata": {"labels": labels, "creationTimestamp": "1"}, "status": status}]
        self.settle()

    def condition(self, kind):
        found = self.status.condition(kind)
        return found.status, found.reason


def test_a_win_that_the_backend_reads_is_effective():
    world = World()
    assert world.condition("Reconciling") == ("True", "Tuning")
    world.succeed()
    assert world.condition("Ready") == ("True", "Tuned")
    assert world.condition("Effective") == ("True", "Faster")
    assert (world.status.speedup, world.status.devices_done) == ("1.25x", "1/1")
    assert [file.name for file in world.status.mounts[0].files] == [H100_FILE]


def test_a_backend_that_ignores_the_files_is_named_with_the_flag():
    world = World()
    flag = "--moe-backend triton"
    world.succeed(backend=Backend(name="FLASHINFER_CUTEDSL", reads_files=False, flag=flag))
    assert world.condition("Ready") == ("True", "Tuned")
    assert world.condition("Effective") == ("False", "BackendIgnoresFiles")
    assert "FLASHINFER_CUTEDSL" in world.status.message
    assert flag in world.status.message


def test_nothing_is_mounted_where_nothing_won():
    world = World()
    world.succeed(winner=None)
    assert world.condition("Effective") == ("False", "NothingWon")
    assert (world.status.speedup, world.status.mounts[0].files) == ("1.00x", ())


def test_each_image_keeps_its_own_files_up_to_three():
    world = World()
    world.succeed()
    for version in (1, 2):
        world.edit(engine={"image": f"vllm:0.0.{version}"})
        assert IMAGE in [mount.images[0] for mount in world.status.mounts]
        world.succeed(winner=FAST._replace(stages=4 + version))
    data = world.objects["ConfigMap"]["qwen3-moetune"]["data"]
    stages = {
        mount.images[0]: json.loads(data[mount.files[0].key])["8"]["num_stages"]
        for mount in world.status.mounts
    }
    assert stages == {IMAGE: 3, "vllm:0.0.1": 5, "vllm:0.0.2": 6}
    world.edit(engine={"image": "vllm:0.0.3"})
    assert [mount.images[0] for mount in world.status.mounts] == ["vllm:0.0.2", "vllm:0.0.1"]


def test_an_edit_that_changes_no_measurement_costs_no_gpu():
    world = World()
    world.succeed()
    world.edit(
        pod={"labels": {"team": "a"}}, engine={"image": IMAGE, "aliases": ["mirror/x:0.35.0"]}
    )
    assert (world.condition("Ready")[0], world.status.observed_generation) == ("True", 2)
    assert world.objects["Job"] == {}
    assert world.status.mounts[0].images == (IMAGE, "mirror/x:0.35.0")


def test_any_edit_gives_a_failed_job_another_try():
    world = World()
    world.end("Failed", error="No GPU is visible here.\x1b[2J")
    assert world.condition("Stalled") == ("True", "TaskFailed")
    assert world.status.message == "h100: No GPU is visible here. [2J"
    world.edit(engine={"image": IMAGE, "aliases": ["x:0.35.0"]})
    assert "status" not in world.job


def test_a_report_cannot_pose_as_an_accepted_run():
    honest = World()
    honest.succeed()
    (record,) = [c for name, c in honest.objects["ConfigMap"].items() if name.endswith(".run")]
    world = World()
    world.end("Failed", **record["data"])
    assert (world.condition("Ready")[0], world.status.mounts) == ("False", ())


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"waiting": {"reason": "ImagePullBackOff"}}, f"The image {IMAGE} cannot be pulled"),
        ({"terminated": {"reason": "OOMKilled", "exitCode": 137}}, "ran out of memory"),
        ({"terminated": {"exitCode": 2, "message": "a\nmoetune: Too old.\n"}}, "h100: Too old."),
        ({"terminated": {"exitCode": 128, "message": "no python3"}}, "exited with 128: no python3"),
    ],
)
def test_a_pods_trouble_reaches_the_status(state, message):
    world = World()
    world.show_pod({"containerStatuses": [{"image": IMAGE, "state": state}]})
    if "terminated" in state:
        world.end("Failed")
    assert message in world.status.message
    assert world.condition("Stalled")[0] == "True"


def test_a_cluster_without_gpus_is_said():
    world = World()
    world.nodes = [Node({"kubernetes.io/os": "linux"}, has_gpu=False)]
    world.settle()
    assert world.condition("Stalled") == ("True", "NoGpuNode")
    assert world.objects["Job"] == {}


def test_users_text_reaches_the_pod_as_text():
    world = World(
        model={"name": "a/b", "revision": "$(HF_TOKEN)"}, pod={"labels": {"moetune.dev/job": "x"}}
    )
    template = world.job["spec"]["template"]
    env = {v["name"]: v["value"] for v in template["spec"]["containers"][0]["env"]}
    assert "$" not in env[TASK_VARIABLE]
    assert Task.model_validate_json(env[TASK_VARIABLE]).work.revision == "$(HF_TOKEN)"
    assert "moetune.dev/job" not in template["metadata"]["labels"]


def test_gpu_types_come_from_the_nodes_labels():
    gke = "cloud.google.com/gke-accelerator"
    labels = [{PRODUCT: "NVIDIA-H200"}, {PRODUCT: "NVIDIA-H200", gke: "h200"}, {gke: "nvidia-l4"}]
    labels += [{PRODUCT: "A100-MIG-1g.5gb"}, {PRODUCT: "T4-SHARED"}, {}]
    nodes = [Node(each, has_gpu=True) for each in labels] + [Node({PRODUCT: "A10"}, has_gpu=False)]
    assert {device.name: device.node_selector for device in discover(nodes)} == {
        "nvidia-h200": {PRODUCT: "NVIDIA-H200"},
        "nvidia-l4": {gke: "nvidia-l4"},
    }


@pytest.mark.parametrize(
    ("tuning", "message"),
    [
        ({"searchSpace": {"values": {"BLOCK_SIZE_M": [16, 48]}}}, "values.BLOCK_SIZE_M[1] is 48"),
        ({"routing": {"expertCounts": [9, 1]}}, "2 expert counts, but the model has 128"),
        ({"routing": {"mode": "uniform", "expertCounts": [1] * 128}}, "would not use the expert"),
        ({"timeLimit": "0s"}, "no time limit"),
    ],
)
def test_bad_tuning_options_hold_no_gpu(tuning, message):
    world = World(tuning=tuning)
    assert message in world.status.message
    assert world.objects["Job"] == {}


@pytest.mark.parametrize(
    ("image", "portable"), [(IMAGE, False), ("v@sha256:0", False), ("v", True), ("v:nightly", True)]
)
def test_the_options_reach_the_pod_and_a_moving_tag_gets_portable_keys(image, portable):
    world = World(engine={"image": image}, tuning={"effort": "quick", "timeLimit": "1h2m"})
    task = world.job["spec"]["template"]["spec"]["containers"][0]["env"][-1]["value"]
    options = Task.model_validate_json(task).work.options
    assert (options.effort, options.time_limit, options.portable) == ("quick", 3720, portable)
