from datetime import UTC, datetime, timedelta

from moetune_operator._runtime.restart_slots import Demand, RestartSlots

A, B, C = (("team", name) for name in "abc")


def test_a_group_and_the_cluster_each_have_a_limit():
    slots = RestartSlots(2, print)
    claims = [(A, "policy", "x"), (B, "policy", "y"), (B, "own", "y"), (C, "other", "z")]
    granted = [slots.claim(job, group, 1, workload) for job, group, workload in claims]
    assert (granted, slots.free("new", 9)) == ([True, False, True, False], 0)


def test_two_jobs_never_restart_one_workload():
    slots = RestartSlots(9, print)
    jobs = (A, B, ("other", "a"))
    assert [slots.claim(job, job, 9, "Deployment/x") for job in jobs] == [True, False, True]


def test_a_freed_place_wakes_the_job_that_has_waited_longest():
    woken = []
    slots = RestartSlots(1, woken.append)
    slots.claim(A, A, 1, "x")
    for job in (B, C, B):
        slots.set(job, Demand(job, is_waiting=True))
    slots.set(A, None)
    assert woken == [B]


def test_a_job_that_is_no_longer_reconciled_loses_its_place():
    slots = RestartSlots(1, print)
    for hours, free in ((2, 0), (3, 1)):
        slots.set(A, Demand(A, restarting={"x": datetime.now(UTC) - timedelta(hours=hours)}))
        assert slots.free(B, 1) == free
