import pytest

from hack.kubectl import CommandError
from hack.processes import wait_for
from tests.cluster.player import mounted
from tests.samples import H100_FILE, H200, H200_FILE
from tests.tenant import condition


def test_each_device_is_published_as_it_ends_whatever_the_others_do(user):
    user.apply_manual("broken", "quick", "slow")
    user.end("broken", 2, error="No GPU is visible here.")
    quick = user.succeed("quick")
    status = user.wait(lambda s: mounted(s) and s["devices"][0]["phase"] == "Failed")
    assert [device["phase"] for device in status["devices"]] == ["Failed", "Succeeded", "Pending"]
    assert user.published() == [quick.files()[H100_FILE]]
    assert condition(status, "Reconciling")["status"] == "True"

    user.succeed("slow", device=H200)
    status = user.wait_until("Stalled")
    assert (status["devicesDone"], mounted(status)) == ("2/3", [H100_FILE, H200_FILE])
    assert status["message"] == "broken: No GPU is visible here."
    assert len(user.bucket()) == 4


def test_an_edit_tunes_again_and_the_last_good_files_stay_until_then(user):
    user.apply_manual("gpu")
    user.succeed("gpu")
    first, files = user.wait_until("Ready")["devices"][0], user.published()

    user.patch("mtj", "qwen3", spec={"tuning": {"tokens": [8]}})
    with pytest.raises(CommandError, match="timed out"):
        user.kubectl("wait", "mtj/qwen3", "--for=condition=Ready", "--timeout=1s")
    user.end("gpu", output='{"format_version": 1, "shapes": [{"file": "../../x"}]}')
    status = user.wait_until("Stalled")
    assert condition(status, "Ready")["reason"] == "ResultRefused"
    assert (user.published(), mounted(status)) == (files, [H100_FILE])

    user.patch("mtj", "qwen3", spec={"parallelism": [{"tensor": 2}]})
    user.succeed("gpu")
    status = user.wait_until("Ready")
    assert mounted(status) == [H100_FILE.replace("768", "384")]
    assert status["devices"][0]["run"] != first["run"]
    assert len(user.items("jobs")) == 1
    assert len(user.bucket()) == 4


def test_deleting_removes_all_but_the_buckets_objects(user):
    user.apply_manual("done", "running")
    user.succeed("done")
    user.pod_of("running")
    user.wait(mounted)
    stored = user.bucket()
    user.kubectl("delete", "mtj", "qwen3")
    kinds = "pods,jobs,configmaps,serviceaccounts,roles,rolebindings"
    wait_for("the clean-up", lambda: not user.items(kinds, "-l", "moetune.dev/owner"))
    assert user.bucket() == stored != {}


def test_a_run_lists_no_namespace_and_a_restart_writes_nothing(cluster, user):
    def calls(*verbs):
        own = (c for c in cluster.plane.operator_calls() if c.get("namespace") == user.namespace)
        return [call["resource"] for call in own if call["verb"] in verbs]

    def reconciles(kind):
        return cluster.metric("controller", "moetune_reconcile_seconds_count", kind=kind)

    user.tuned()
    wait_for("the last event", lambda: user.items("events", "--field-selector=reason=Tuned"))
    writes = calls("create", "update", "patch", "delete")
    cluster.start("controller")
    wait_for("a look at both", lambda: reconciles("job") and reconciles("task"))
    assert calls("create", "update", "patch", "delete") == writes
    assert not {"configmaps", "jobs"} & {*calls("list")}
