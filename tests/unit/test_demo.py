from unittest.mock import MagicMock

import pytest

from hack import demo


@pytest.mark.parametrize(
    ("servers", "is_there"),
    [
        ([("Mounted", 2)], True),
        ([("Mounted", 1), ("Mounted", 1)], True),  # on two GPU types
        ([("Stale", 1), ("Mounted", 1)], False),
        ([("Mounted", 1)], False),
    ],
)
def test_it_waits_for_all_pods_wherever_they_land(monkeypatch, servers, is_there):
    entries, answers = [{"state": state, "pods": pods} for state, pods in servers], []
    cluster = MagicMock()
    status = {"servers": entries, "rollout": {"restarting": []}}
    cluster.kubectl.get.return_value = {"status": status}
    monkeypatch.setattr(demo, "wait_for", lambda what, check: answers.append(check()))
    demo.wait_for_state(cluster, "job", "Mounted", 2)
    assert answers == [is_there]
