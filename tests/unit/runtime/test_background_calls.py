import threading
from queue import SimpleQueue

import pytest

from hack.processes import wait_for
from moetune import MoetuneError
from moetune_operator._runtime import background_calls
from moetune_operator._runtime.actions import PendingError
from moetune_operator._runtime.background_calls import BackgroundCalls

KEY = ("default", "qwen3")


@pytest.fixture
def release(monkeypatch):
    """Ends the calls that wait for it."""
    monkeypatch.setattr(background_calls, "_GRACE_SECONDS", 0)
    yield (event := threading.Event())
    event.set()


def test_a_slow_call_runs_once_and_wakes_its_reconcile_when_it_ends(release):
    calls, woken, started = BackgroundCalls(2), SimpleQueue(), []

    def poll():
        return calls.poll("a", lambda: started.append(1) or release.wait(), (woken.put, KEY))

    for _ in range(3):
        with pytest.raises(PendingError):
            poll()
    release.set()
    assert (woken.get(timeout=30), poll(), started) == (KEY, True, [1])


def test_a_call_past_its_timeout_fails_but_its_late_result_still_counts(release):
    calls, woken = BackgroundCalls(1, (0, "too slow")), SimpleQueue()
    with pytest.raises(MoetuneError, match="too slow"):
        calls.poll("a", release.wait, (woken.put, KEY))
    release.set()
    assert woken.get(timeout=30) == KEY
    assert calls.poll("a", release.wait, (woken.put, KEY)) is True


def test_an_error_is_reported_until_a_retry_has_succeeded(release):
    calls, seen, outcomes = BackgroundCalls(1), [], iter([lambda: 1 / 0, release.wait])

    def poll():
        try:
            return calls.poll("a", lambda: seen.append("try") or next(outcomes)(), (id, KEY))
        except (MoetuneError, PendingError) as error:
            seen.append(str(error))
        if seen.count("try") == 2 and seen[-1] != "try":
            release.set()
        return None

    wait_for("the retry", poll, 30)
    error = "ZeroDivisionError: division by zero"
    assert set(seen[seen.index(error) :]) == {error, "try"}
