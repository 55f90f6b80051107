from hypothesis import given
from hypothesis import strategies as st

from moetune_operator._tasks.gpu_queue import Ticket, Turns
from moetune_operator._tasks.state import TaskState

STUCK = TaskState("Blocked", "Unschedulable", "Full.")


def ticket(task, gpus=1, lane=None, obstacle=None):
    return Ticket(task[0], gpus, (task[0], lane or task[1]), obstacle)


def order_served(cap, asks):
    """Each task runs once it has its turn, and the one that started first ends first."""
    running, order, gpus = [], [], dict(asks)
    turns = Turns(cap, running.append)
    for task, wanted in asks:
        running += [task] * turns.ask(task, ticket(task, wanted))
    while running:
        assert turns.load()[0] == sum(gpus[task] for task in running) <= cap
        order.append(task := running[0])
        turns.hold(task, ticket(task, gpus[task]))
        del running[0]
        turns.hold(task, None)
    return order


def test_a_namespace_with_many_jobs_does_not_keep_others_waiting():
    tasks = [*(("many", str(n)) for n in range(4)), ("b", "0"), ("b", "1"), ("c", "0")]
    order = order_served(1, [(task, 1) for task in tasks])
    assert " ".join(map("".join, order)) == "many0 b0 c0 many1 b1 many2 many3"


def test_a_large_task_is_not_passed_by_small_ones():
    asks = [(("a", "0"), 1), (("b", "large"), 2), (("c", "0"), 1)]
    assert order_served(2, asks) == [task for task, _ in asks]


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 4)), max_size=20))
def test_every_task_gets_one_turn_within_the_cap(wanted):
    asks = [((tenant, str(n)), gpus) for n, (tenant, gpus) in enumerate(wanted)]
    assert sorted(order_served(4, asks)) == sorted(task for task, _ in asks)


def test_no_turn_is_given_before_the_jobs_from_before_a_restart_are_counted():
    woken, old, new = [], ("a", "old"), ("a", "new")
    turns = Turns(1, woken.append)
    turns.expect(old)
    assert not turns.ask(new, ticket(new))
    turns.hold(old, ticket(old))
    assert woken == []
    turns.hold(old, None)
    assert woken == [new]


def test_a_stuck_pod_holds_back_its_like_and_no_other():
    woken, stuck, alike, other = [], ("a", "1"), ("a", "2"), ("a", "3")
    turns = Turns(4, woken.append)
    turns.hold(stuck, ticket(stuck, lane="h100", obstacle=STUCK))
    assert not turns.ask(alike, ticket(alike, lane="h100"))
    assert turns.ask(other, ticket(other, lane="l4"))
    assert (turns.obstacle(("a", "h100")), turns.is_contended()) == (STUCK, False)
    turns.hold(stuck, ticket(stuck, lane="h100"))
    assert (set(woken), turns.ask(alike, ticket(alike, lane="h100"))) == ({alike}, True)
