"""What `kubectl moetune status -A` says of a job."""

from dataclasses import replace

import pytest

from moetune_operator._kubectl import fleet
from moetune_operator._resource.job import TuningJob
from moetune_operator._resource.status import ServerStatus
from tests.samples import against, verified, with_plugin
from tests.world import World


def server(*groups, result=None, mode=None, **spec):
    world = World(**spec)
    world.end(output=(result or against()).model_dump_json())
    servers = [ServerStatus(**{"workload": "Deployment/a", "pods": 1} | each) for each in groups]
    status = world.status.model_copy(update={"servers": tuple(servers)})
    job = TuningJob("qwen3", "ml", "uid", world.generation, {}, status)
    return fleet.of_job(replace(job, policy=mode and "all", mode=mode))


def test_only_confirmed_pods_with_a_verified_step_count_as_saved():
    found = server(
        {"state": "Confirmed", "pods": 2, "gpus": 8, "step": 1.25},
        {"state": "Confirmed", "gpus": 4},
        {"state": "Mounted", "gpus": 4, "step": 1.25},
        {"state": "Stale", "gpus": 4, "step": 1.1},
    )
    assert (found.gpus, found.confirmed_pods, found.pods, found.gpus_saved) == (20, 3, 5, 1.6)
    assert fleet.figures([found, found])[2] == ("3.2", "GPUs' worth saved, as an estimate")
    assert server({"state": "Confirmed", "gpus": 4}).gpus_saved is None


@pytest.mark.parametrize(
    ("group", "how", "needs"),
    [
        ({"state": "Confirmed", "step": 1.1}, {}, None),
        ({"state": "Confirmed"}, {}, "tuning.verify, to estimate its saving."),
        ({"state": "Stale", "reason": "Restart it."}, {}, "Restart it."),
        (
            {"state": "Stock"},
            {"mode": "Tune", "apply": {"files": False}},
            "The mode Serve in the policy all.",
        ),
        (
            {"state": "Confirmed"},
            {"result": with_plugin(against())},
            "The plugin, for 1.77x. Not used, since apply.kernels is false.",
        ),
        (
            {"state": "Ignored", "reason": "It reads no file."},
            {"result": verified(against(2, 2), "triton")},
            "It would gain 2.00x, but apply.backend is false.",
        ),
    ],
)
def test_a_server_is_told_the_one_thing_that_it_still_needs(group, how, needs):
    assert server(group, **how).needs == needs
