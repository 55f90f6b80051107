"""What the bucket holds is not tuned again."""

import pytest

from hack.minio import BUCKET
from hack.processes import wait_for
from tests.cluster.conftest import Player
from tests.samples import FAST, H100_FILE, IMAGE


def tuned_and_deleted(user, **spec):
    user.apply_manual("gpu", **spec)
    result = user.succeed("gpu")
    device = user.wait_until("Ready")["devices"][0]
    user.kubectl("delete", "mtj", "qwen3")
    kinds = "pods,jobs,configmaps"
    wait_for("the clean-up", lambda: not user.items(kinds, "-l", "moetune.dev/owner"))
    return result, device


def published(user):
    return list(user.get("configmap", "qwen3-moetune")["data"].values())


def test_an_equal_job_is_ready_without_a_pod_until_reuse_is_turned_off(cluster, user):
    result, first = tuned_and_deleted(user)
    stored = user.bucket()
    user.apply_manual("gpu")
    (again,) = user.wait_until("Ready")["devices"]
    assert (again["run"], again["address"]) == (first["run"], first["address"])
    assert again["message"].startswith("Taken from the bucket.")
    assert (user.items("jobs"), user.bucket()) == ([], stored)
    assert published(user) == [result.files()[H100_FILE]]

    stranger = Player(cluster)
    stranger.apply_manual("gpu")
    assert stranger.pod_of("gpu")
    stranger.kubectl("delete", "mtj", "qwen3")

    user.patch("mtj", "qwen3", spec={"tuning": {"reuse": False}})
    user.pod_of("gpu")
    assert published(user) == [result.files()[H100_FILE]]
    fresh = user.succeed("gpu", winner=FAST._replace(stages=5))
    assert user.wait_until("Ready")["devices"][0]["run"] == fresh.run
    assert published(user) == [fresh.files()[H100_FILE]]


@pytest.mark.parametrize(
    ("before", "after"),
    [(IMAGE, IMAGE.replace("35", "36")), ("vllm/vllm-openai:latest",) * 2],
    ids=["new-image", "moving-tag"],
)
def test_what_may_be_another_engine_is_tuned_again(user, before, after):
    tuned_and_deleted(user, engine={"image": before})
    user.apply_manual("gpu", engine={"image": after})
    assert user.pod_of("gpu")


def test_damaged_and_misfiled_objects_are_passed_over(cluster, user):
    result, device = tuned_and_deleted(user)
    key = device["address"].removeprefix(f"s3://{BUCKET}/") + "result.json"
    other_shape = result.model_dump_json().replace('"hidden":2048', '"hidden":1024')
    for name, body in ((key, "{"), (key.replace(result.run, "0"), other_shape)):
        cluster.minio.client.put_object(Bucket=BUCKET, Key=name, Body=body.encode())
    user.apply_manual("gpu")
    assert user.pod_of("gpu")
