"""Decisions on made-up observations. The cluster tests show that they are carried out."""

import json

import pytest

from moetune._kernel.setup import Backend
from moetune._records.task import TASK_VARIABLE, Task
from moetune_operator._jobs.publish import config_maps
from moetune_operator._runtime.settings import Settings
from tests.samples import FAST, H100_FILE, IMAGE, INLINE_SHAPE
from tests.world import World

OTHER = FAST._replace(stages=5)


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
    data = world.config_maps["qwen3-moetune"]["data"]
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
    assert not world.is_tuning
    assert world.status.mounts[0].images == (IMAGE, "mirror/x:0.35.0")


def test_a_report_cannot_pose_as_an_accepted_run():
    honest = World()
    honest.succeed()
    (record,) = [c for name, c in honest.config_maps.items() if name.endswith(".run")]
    world = World()
    name = world.job["metadata"]["name"]
    world.config_maps[name] = record | {"metadata": {"name": name}}
    world.settle()
    assert (world.condition("Ready")[0], world.status.mounts) == ("False", ())


def test_users_text_reaches_the_pod_as_text():
    world = World(
        model={"name": "a/b", "revision": "$(HF_TOKEN)"}, pod={"labels": {"moetune.dev/job": "x"}}
    )
    template = world.job["spec"]["template"]
    env = {v["name"]: v["value"] for v in template["spec"]["containers"][0]["env"]}
    assert "$" not in env[TASK_VARIABLE]
    assert Task.model_validate_json(env[TASK_VARIABLE]).work.revision == "$(HF_TOKEN)"
    assert "moetune.dev/job" not in template["metadata"]["labels"]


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
    assert not world.is_tuning


@pytest.mark.parametrize(
    ("image", "portable"), [(IMAGE, False), ("v@sha256:0", False), ("v", True), ("v:nightly", True)]
)
def test_the_options_reach_the_pod_and_a_moving_tag_gets_portable_keys(image, portable):
    world = World(engine={"image": image}, tuning={"effort": "quick", "timeLimit": "1h2m"})
    task = world.job["spec"]["template"]["spec"]["containers"][0]["env"][-1]["value"]
    options = Task.model_validate_json(task).work.options
    assert (options.effort, options.time_limit, options.portable) == ("quick", 3720, portable)


def test_the_key_of_a_request_stays_so_that_an_upgrade_tunes_nothing_again():
    (task_request,) = World().task_requests
    assert (task_request.job_template.request, task_request.task[1]) == (
        "a684e1d1f3acf0f369136d2e0b981dad",
        "2a3651fd070f0453e2aa",
    )


def test_a_new_retune_text_tunes_once_more_and_a_pin_goes_back():
    world = World()
    first = world.succeed()
    world.edit(retune="today")
    assert world.served() == {IMAGE: first.files()}
    second = world.succeed(winner=OTHER)
    (device,) = world.status.devices
    assert (device.run, [each.run for each in device.earlier_runs]) == (second.run, [first.run])

    world.edit(pin={"h100": first.run[:6]})
    assert (world.served(), world.condition("Ready")[0]) == ({IMAGE: first.files()}, "True")
    assert f"Pinned to {first.run}." in world.status.message
    world.edit(pin={}, retune=None)
    assert (world.served(), world.is_tuning) == ({IMAGE: second.files()}, False)


def test_a_pinned_run_outlasts_later_ones_and_serves_only_its_own_image():
    world = World()
    first = world.succeed()
    world.edit(pin={"h100": first.run}, engine={"image": "vllm:0.0.1"})
    for number in range(5):
        world.edit(retune=str(number))
        last = world.succeed(winner=OTHER)
    assert world.served() == {"vllm:0.0.1": last.files(), IMAGE: first.files()}
    assert f"The pin holds only for pods of {IMAGE}" in world.status.message
    assert sum(name.endswith(".run") for name in world.config_maps) == 5


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda run: {"pin": {"h100": "abcd" + run[:8]}}, "There is no run abcd"),
        (lambda run: {"pin": {"h200": run}}, "spec.pin names h200, but the devices are h100"),
        (lambda run: {"pin": {"h100": run}, "parallelism": [{"tensor": 2}]}, "other shapes"),
    ],
)
def test_a_bad_pin_is_named_and_the_files_stay(edit, message):
    world = World()
    done = world.succeed()
    world.edit(**edit(done.run))
    assert world.condition("Stalled") == ("True", "PinRefused")
    assert message in world.status.message
    assert (world.served(), world.is_tuning) == ({IMAGE: done.files()}, False)


def server(image, created="2000-01-01T00:00:00Z", image_id=""):
    return {
        "metadata": {"creationTimestamp": created},
        "spec": {"nodeName": "a", "containers": [{"name": "vllm", "image": image}]},
        "status": {"containerStatuses": [{"name": "vllm", "imageID": image_id}]},
    }


def test_an_image_that_a_pod_still_runs_keeps_its_files():
    world = World()
    world.servers = [server(IMAGE)]
    for version in range(4):
        world.succeed()
        world.edit(engine={"image": f"vllm:0.0.{version}"})
    assert list(world.served()) == ["vllm:0.0.2", "vllm:0.0.1", IMAGE]
    world.servers = []
    world.settle()
    assert IMAGE not in world.served()


def test_a_tag_that_moved_is_tuned_again_once_for_each_digest():
    def finish(digest):
        world.pods = [server("v", image_id=digest) | {"metadata": {}}]
        world.succeed()
        world.pods = []

    world, later = World(engine={"image": "v:latest"}), "2999-01-01T00:00:00Z"
    finish("docker.io/library/v@sha256:a")
    world.servers = [server("v", image_id="v@sha256:old"), server("v", later, "v@sha256:a")]
    world.settle()
    assert not world.is_tuning
    world.servers.append(server("v", later, "v@sha256:b"))
    world.settle()
    assert (world.is_tuning, world.status.moved_to) == (True, ("sha256:b",))
    finish("v@sha256:c")  # Its node had yet another copy.
    assert (world.condition("Ready")[0], world.is_tuning) == ("True", False)


@pytest.mark.parametrize("digests", [18, 200])
def test_pods_of_many_digests_cost_one_more_tuning_however_they_are_replaced(digests):
    world, tunings = World(engine={"image": "v:nightly"}), 0
    pods = [server("v:nightly", f"2999-{n:03}", f"v@sha256:{n}") for n in range(digests)]
    for number in range(10):
        if world.is_tuning:
            world.pods = [server("v:nightly", image_id="v@sha256:own") | {"metadata": {}}]
            world.succeed()
            world.pods, tunings = [], tunings + 1
        world.servers = pods[:-number] if 0 < number < 5 and digests < 64 else pods
        world.settle()
    assert (tunings, world.condition("Ready")[0]) == (2, "True")


def test_a_tag_that_moves_every_night_is_followed_for_good():
    world = World(engine={"image": "v:nightly"})
    for night in range(140):
        world.pods = [server("v:nightly", image_id="v@sha256:own") | {"metadata": {}}]
        world.succeed()
        world.pods, world.servers = [], [server("v:nightly", "2999", f"v@sha256:{night}")]
        world.settle()
    assert (world.is_tuning, len(world.status.moved_to)) == (True, 128)


def test_the_pods_request_the_disk_that_they_use():
    own = {"resources": {"limits": {"cpu": 8}}}
    for pod in (World().pod, World(pod=own).pod, World(model={"name": "a/b"}).pod):
        assert "ephemeral-storage" in pod["containers"][0]["resources"]["requests"]


def test_a_moving_tag_does_not_go_back_to_a_run_from_before():
    world = World(engine={"image": "v:latest"})
    world.succeed()
    world.edit(tuning={"effort": "quick"})
    world.succeed()
    world.edit(tuning={})
    assert world.is_tuning


def test_earlier_images_yield_when_the_files_do_not_fit(monkeypatch):
    world = World()
    monkeypatch.setattr(config_maps, "_MAX_BYTES", len(world.succeed().files()[H100_FILE]) + 100)
    world.edit(engine={"image": "vllm:0.0.1"})
    world.succeed()
    assert (list(world.served()), world.condition("Ready")[0]) == (["vllm:0.0.1"], "True")


def test_a_running_job_stays_while_the_model_is_read_again():
    def plan():
        (body,) = [b for n, b in world.jobs.items() if "-plan-" in n and "status" not in b]
        world.reports[body["metadata"]["name"]]["data"]["output"] = json.dumps([INLINE_SHAPE])
        body["status"] = {"conditions": [{"type": "Complete", "status": "True"}]}
        world.settle()

    world = World(model={"name": "a/b"})
    plan()
    running = world.job
    world.edit(model={"name": "a/same-shape"})
    plan()
    assert world.job is running


def test_a_job_asks_for_no_more_gpus_than_the_cap():
    devices = [{"name": "a", "nodeSelector": {"a": "b"}, "gpus": 8}]
    world = World(Settings(max_gpus=2), devices=devices)
    assert world.pod["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": 2}
