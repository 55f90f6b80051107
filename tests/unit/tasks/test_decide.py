"""What becomes of a Job that does not start, crashes or is no longer wanted."""

import pytest

from moetune_operator._runtime.settings import Settings
from tests.samples import IMAGE
from tests.world import World

NO_ROOM = {
    "conditions": [
        {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "Full."}
    ]
}


def container(**state):
    phase = "Failed" if "terminated" in state else "Pending"
    return {"phase": phase, "containerStatuses": [{"image": IMAGE, "state": state}]}


@pytest.mark.parametrize(
    ("status", "reason", "message"),
    [
        (container(waiting={"reason": "ErrImagePull"}), "PodCannotStart", "cannot be pulled"),
        (container(terminated={"reason": "OOMKilled", "exitCode": 137}), "Retrying", "of memory"),
        (
            container(terminated={"exitCode": 2, "message": "a\nmoetune: Old.\n"}),
            "TaskFailed",
            "Old",
        ),
        (container(terminated={"exitCode": 3, "message": "?"}), "Retrying", "exited with 3: ?"),
        ({"phase": "Failed", "reason": "DeadlineExceeded"}, "Retrying", "tuner.deadlineSeconds"),
        (NO_ROOM, "Unschedulable", "h100: The pod cannot be scheduled: Full."),
    ],
)
def test_a_pods_problem_reaches_the_status_before_its_job_fails(status, reason, message):
    world = World()
    world.show_pod(status)
    assert message in world.status.message
    assert world.condition("Stalled") == ("True", reason)


def test_a_volume_is_blamed_only_while_its_event_is_the_last():
    world = World()
    world.events = [{"reason": "FailedMount", "message": "No disk.", "lastTimestamp": "1"}]
    world.show_pod({})
    assert world.status.message == "h100: The pod cannot start: No disk."
    world.events.append({"reason": "Pulling", "lastTimestamp": "2"})
    world.settle()
    assert world.condition("Reconciling")[0] == "True"


def test_bad_input_waits_for_an_edit():
    world = World()
    world.end("Failed", error="No GPU is visible here.\x1b[2J")
    world.wait(days=1)
    assert world.condition("Stalled") == ("True", "TaskFailed")
    assert world.status.message == "h100: No GPU is visible here. [2J"
    world.edit(engine={"image": IMAGE, "aliases": ["x:0.35.0"]})
    assert (world.is_tuning, len(world.jobs)) == (True, 1)


def test_crashes_are_tried_again_ever_later_from_the_checkpoint_and_then_given_up():
    world = World()
    world.report["checkpoint"] = "half"
    for minutes in (1, 4, 16, 64, 256):
        world.end("Failed", "BackoffLimitExceeded", error="Ray died.")
        world.wait(seconds=60 * minutes - 2)
        assert world.status.message == "h100: Ray died. It will be tried again."
        world.wait(seconds=2)
        assert (world.report, len(world.jobs), len(world.reports)) == ({"checkpoint": "half"}, 1, 1)
    world.end("Failed", "BackoffLimitExceeded", error="Ray died.")
    world.wait(days=9)
    assert (world.condition("Stalled"), world.is_tuning) == (("True", "TaskFailed"), False)


def test_a_pod_that_cannot_start_gives_way_only_to_one_that_waits():
    world = World()
    world.report["checkpoint"] = "half"
    world.show_pod(NO_ROOM)
    world.contended, world.granted = True, False
    world.wait(seconds=290)
    world.contended = False
    world.wait(seconds=20)
    assert world.is_tuning
    world.contended = True
    world.settle()
    assert (world.jobs, world.status.message) == ({}, "Tuning: h100 queued.")
    world.granted = True
    world.settle()
    assert world.report == {"checkpoint": "half"}


@pytest.mark.parametrize(("status", "stays"), [({"phase": "Running"}, True), (NO_ROOM, False)])
def test_new_chart_values_replace_only_a_pod_that_does_not_start(status, stays):
    world = World()
    before = world.job
    world.show_pod(status)
    world.settings = Settings(tuner_image="moetune-tuner:9")
    world.settle()
    assert (world.job is before) == stays


def test_a_pod_on_a_dead_node_does_not_hold_its_gpus_for_ever():
    world = World()
    before = world.job
    world.show_pod({"phase": "Running"})
    world.pods[0]["metadata"]["deletionTimestamp"] = world.pods[0]["metadata"]["creationTimestamp"]
    world.wait(seconds=301)
    assert "An earlier pod has not ended." in world.status.message
    world.contended = True
    world.settle()
    assert world.job is not before


def test_a_job_whose_report_was_deleted_starts_anew():
    world = World()
    before = world.job
    world.reports.clear()
    world.settle()
    assert world.job is not before
