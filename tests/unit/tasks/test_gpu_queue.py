from hypothesis import given
from hypothesis import strategies as st

from moetune_operator._tasks.gpu_queue import GpuQueue, GpuRequest
from moetune_operator._tasks.state import TaskState

STUCK = TaskState("Blocked", "Unschedulable", "Full.")


def gpu_request(task, gpus=1, scheduling_hash=None, blocker=None):
    return GpuRequest(task[0], gpus, (task[0], scheduling_hash or task[1]), blocker)


def order_served(cap, asks):
    """Each task runs once it is admitted, and the one that started first ends first."""
    running, order, gpus = [], [], dict(asks)
    gpu_queue = GpuQueue(cap, running.append)
    for task, wanted in asks:
        running += [task] * gpu_queue.ask(task, gpu_request(task, wanted))
    while running:
        assert gpu_queue.load()[0] == sum(gpus[task] for task in running) <= cap
        order.append(task := running[0])
        gpu_queue.hold(task, gpu_request(task, gpus[task]))
        del running[0]
        gpu_queue.hold(task, None)
    return order


def test_a_namespace_with_many_jobs_does_not_keep_others_waiting():
    tasks = [*(("many", str(n)) for n in range(4)), ("b", "0"), ("b", "1"), ("c", "0")]
    order = order_served(1, [(task, 1) for task in tasks])
    assert " ".join(map("".join, order)) == "many0 b0 c0 many1 b1 many2 many3"


def test_a_large_task_is_not_passed_by_small_ones():
    asks = [(("a", "0"), 1), (("b", "large"), 2), (("c", "0"), 1)]
    assert order_served(2, asks) == [task for task, _ in asks]


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 4)), max_size=20))
def test_every_task_is_admitted_once_within_the_cap(wanted):
    asks = [((tenant, str(n)), gpus) for n, (tenant, gpus) in enumerate(wanted)]
    assert sorted(order_served(4, asks)) == sorted(task for task, _ in asks)


def test_nothing_is_admitted_until_the_jobs_from_before_a_restart_are_counted():
    woken, old, new = [], ("a", "old"), ("a", "new")
    gpu_queue = GpuQueue(1, woken.append)
    gpu_queue.mark_unsynced(old)
    assert not gpu_queue.ask(new, gpu_request(new))
    gpu_queue.hold(old, gpu_request(old))
    assert woken == []
    gpu_queue.hold(old, None)
    assert woken == [new]


def test_a_stuck_pod_holds_back_only_pods_that_are_scheduled_alike():
    woken, stuck, alike, other = [], ("a", "1"), ("a", "2"), ("a", "3")
    gpu_queue = GpuQueue(4, woken.append)
    gpu_queue.hold(stuck, gpu_request(stuck, scheduling_hash="h100", blocker=STUCK))
    assert not gpu_queue.ask(alike, gpu_request(alike, scheduling_hash="h100"))
    assert gpu_queue.ask(other, gpu_request(other, scheduling_hash="l4"))
    assert (gpu_queue.blocker(("a", "h100")), gpu_queue.is_contended()) == (STUCK, False)
    gpu_queue.hold(stuck, gpu_request(stuck, scheduling_hash="h100"))
    assert (set(woken), gpu_queue.ask(alike, gpu_request(alike, scheduling_hash="h100"))) == (
        {alike},
        True,
    )
