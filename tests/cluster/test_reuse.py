"""What was tuned once is not tuned again, and nobody can plant a result for another."""

import json

import pytest

from hack.control_plane import NAMESPACE
from hack.minio import BUCKET
from hack.processes import wait_for
from tests import samples
from tests.cluster.player import ON_CHANGE, TRUSTED
from tests.samples import FAST, H100_FILE, IMAGE


def tuned_and_deleted(user, **spec):
    result, device = user.tuned(**spec), user.device()
    user.kubectl("delete", "mtj", "qwen3")
    kinds = "pods,jobs,configmaps"
    wait_for("the clean-up", lambda: not user.items(kinds, "-l", "moetune.dev/owner"))
    return result, device


def test_an_equal_job_is_ready_without_a_pod_until_reuse_is_turned_off(new_user, user):
    result, first = tuned_and_deleted(user)
    stored = user.bucket()
    user.apply_manual("gpu")
    (again,) = user.wait_until("Ready")["devices"]
    assert (again["run"], again["address"]) == (first["run"], first["address"])
    assert again["message"].startswith("Taken from an earlier run.")
    assert (user.items("jobs"), user.bucket()) == ([], stored)
    assert user.published() == [result.files()[H100_FILE]]

    stranger = new_user()
    stranger.apply_manual("gpu")
    assert stranger.pod_of("gpu")

    user.patch("mtj", "qwen3", spec={"tuning": {"reuse": False}})
    user.pod_of("gpu")
    assert user.published() == [result.files()[H100_FILE]]
    fresh = user.succeed("gpu", winner=FAST._replace(stages=5))
    assert user.wait_until("Ready")["devices"][0]["run"] == fresh.run
    assert user.published() == [fresh.files()[H100_FILE]]


@pytest.mark.parametrize(
    ("before", "after"),
    [(IMAGE, IMAGE.replace("35", "36")), ("vllm/vllm-openai:latest",) * 2],
    ids=["new-image", "moving-tag"],
)
def test_what_may_be_another_engine_is_tuned_again(user, before, after):
    tuned_and_deleted(user, engine={"image": before})
    user.apply_manual("gpu", engine={"image": after})
    assert user.pod_of("gpu")


def test_damaged_altered_and_misfiled_objects_are_passed_over(cluster, user):
    result, device = tuned_and_deleted(user)
    key, text = (
        device["address"].removeprefix(f"s3://{BUCKET}/") + "result.json",
        result.model_dump_json(),
    )
    other_shape = result.model_copy(update={"created": result.created.replace(year=2020)})
    objects = {
        key: text.replace('"num_stages":3', '"num_stages":7'),
        key.replace(result.run, "0"): "{",
        key.replace(result.run, other_shape.run): other_shape.model_dump_json().replace(
            "2048", "64"
        ),
    }
    for name, body in objects.items():
        cluster.minio.client.put_object(Bucket=BUCKET, Key=name, Body=body.encode())
    user.apply_manual("gpu")
    assert user.pod_of("gpu")


def test_a_pin_finds_its_run_in_the_bucket(user):
    first = user.tuned()
    user.edit(retune="again")
    user.succeed(winner=FAST._replace(stages=5))
    user.wait_until("Ready")
    user.apply_manual("gpu", name="copy", pin={"gpu": first.run[:6]})
    user.wait_until("Ready", "copy")
    assert user.published("copy") == [first.files()[H100_FILE]] != user.published()


def test_a_run_of_an_earlier_release_is_not_reused_but_can_be_pinned(user):
    user.apply_manual("gpu")
    old = samples.result(replay=True).model_copy(update={"tuner_version": "0.1.0"})
    user.end(output=old.model_dump_json())
    user.wait_until("Ready")
    user.kubectl("delete", "mtj", "qwen3")
    wait_for("the clean-up", lambda: not user.items("jobs,configmaps", "-l", "moetune.dev/owner"))
    user.apply_manual("gpu")
    assert user.pod_of()
    user.edit(pin={"gpu": old.run})
    assert user.wait_until("Ready")["devices"][0]["run"] == old.run


@pytest.mark.parametrize("image", [IMAGE, "vllm/vllm-openai:latest"])
def test_equal_jobs_made_together_share_a_run_that_outlives_the_first(user, image):
    for name in "abc":
        user.apply_manual("gpu", name=name, engine={"image": image})
    (pod,) = {user.pod_of("gpu", name)["metadata"]["name"] for name in "abc"}
    (job,) = user.items("jobs")
    user.kubectl("delete", "mtj", "a")
    assert user.pod_of("gpu", "b")["metadata"]["name"] == pod
    result = user.succeed("gpu", "b")
    assert [user.wait_until("Ready", n)["devices"][0]["run"] for n in "bc"] == [result.run] * 2
    assert [each["metadata"]["uid"] for each in user.items("jobs")] == [job["metadata"]["uid"]]


def test_namespaces_share_a_trusted_images_run(cluster, new_user):
    first, second, later = new_user(), new_user(), new_user()
    spec = {"engine": {"image": TRUSTED}, "tuning": {"tokens": [1]}}
    for user in (first, second):
        user.apply_manual("gpu", **spec)
    assert first.pod_of()["metadata"]["uid"] == second.pod_of()["metadata"]["uid"]
    assert first.pod_of()["metadata"]["namespace"] == NAMESPACE
    result = first.succeed()
    for user in (first, second):
        assert user.wait_until("Ready")["devices"][0]["run"] == result.run
        user.kubectl("delete", "mtj", "qwen3")
    left = ("jobs,configmaps", "-n", NAMESPACE, "-l", "moetune.dev/task")
    wait_for("the clean-up", lambda: not cluster.kubectl.items(*left))

    later.apply_manual("gpu", **spec, pod={"labels": {"team": "c"}})
    (device,) = later.wait_until("Ready")["devices"]
    assert (device["run"], "job" in device) == (result.run, False)
    assert device["address"].startswith(f"s3://{BUCKET}/replays/_shared/")


def test_one_namespace_cannot_plant_a_result_for_another(cluster, new_user):
    planter, victim = new_user(), new_user()
    spec = {"engine": {"image": TRUSTED}, "tuning": {"tokens": [2]}}
    shared = cluster.minio.objects("replays/_shared/")
    # A toleration leaves the request the same as the victim's, and the pod in its own namespace.
    planter.apply_manual("gpu", **spec, pod={"tolerations": [{"key": "x", "operator": "Exists"}]})
    planter.pod_of()
    (job,) = planter.items("jobs")
    notes = json.loads(job["metadata"]["annotations"]["moetune.dev/notes"]) | {"shared": True}
    annotations = {"moetune.dev/notes": json.dumps(notes)}
    planter.patch("job", job["metadata"]["name"], metadata={"annotations": annotations})
    planted = planter.succeed(winner=FAST._replace(stages=8))
    planter.wait_until("Ready")

    # It is now a job that would share, with a record that says it was shared and not uploaded.
    (record,) = planter.items("configmaps", "-l", "moetune.dev/device")
    run = json.loads(record["data"]["run.json"]) | {"shared": True}
    metadata = {key: record["metadata"][key] for key in ("name", "labels", "ownerReferences")}
    planter.edit(pod=None)
    planter.wait_until("Ready")
    planter.kubectl("delete", "configmap", metadata["name"])
    planter.apply(record | {"metadata": metadata, "data": {"run.json": json.dumps(run)}})
    planter.edit(rollout=ON_CHANGE)
    assert f"/{planter.namespace}/" in planter.wait_until("Ready")["devices"][0]["address"]
    assert cluster.minio.objects("replays/_shared/") == shared

    victim.apply_manual("gpu", **spec)
    honest = victim.succeed()
    victim.wait_until("Ready")
    assert victim.published() == [honest.files()[H100_FILE]] != [planted.files()[H100_FILE]]
