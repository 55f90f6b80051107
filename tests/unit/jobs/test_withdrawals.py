"""What is off stays off, and the plugin keeps no pod from starting."""

from unittest.mock import patch

import pytest

from moetune._base.errors import MoetuneError
from moetune_operator._resource.names import KIND
from tests.samples import FAST, IMAGE
from tests.simulation.servers import ALL, EVERYTHING, given, proven, serving

ON_CHANGE = {"rollout": {"policy": "OnChange", "method": "Evict", "soak": "2m"}}


def failed():
    cluster = serving()
    cluster.fault = lambda pod: given(pod) and "crashes"
    cluster.add_job(**EVERYTHING, **ON_CHANGE)
    cluster.wait(4)
    assert (cluster.reason(), cluster.counts()) == ("RestartFailed", (2, 0))
    return cluster


def assert_withdrawn(cluster, job="job"):
    status, (name,) = cluster.status(job), cluster.names("withdrawn")
    assert (given(cluster.new_pod()), name in status.message) == (set(), True)
    assert (status.gain, status.condition("Effective").status) == ("1.00x", "False")


def test_no_edit_and_no_other_job_brings_a_withdrawn_set_up_back():
    cluster = failed()
    for edit in ({"rollout": {"policy": "Never"}}, {"apply": {"files": False}}):
        cluster.edit(**edit)
    cluster.edit(apply={"files": True})
    assert_withdrawn(cluster)
    cluster.delete(KIND, "job")
    cluster.add_job(**EVERYTHING)
    assert_withdrawn(cluster)
    cluster.add_job("another", **EVERYTHING | {"engine": {"image": f"docker.io/{IMAGE}"}})
    assert_withdrawn(cluster, "another")


@pytest.mark.parametrize("how", ["delete", "retune"])
def test_the_user_can_ask_to_try_again_and_it_can_fail_again(how):
    cluster = failed()
    for number, fault in enumerate((cluster.fault, lambda pod: None)):
        cluster.fault = fault
        if how == "delete":
            cluster.delete("ConfigMap", *cluster.names("withdrawn"))
        else:
            cluster.edit(retune=str(number))
        assert given(cluster.new_pod()) == ALL
        cluster.wait(7)
        assert (cluster.reason(), cluster.counts()) == [
            ("RestartFailed", (2, 0)),
            ("Tuned", (2, 2)),
        ][number]


def test_nothing_comes_back_while_the_retune_runs():
    cluster = failed()
    cluster.tune = lambda work: None
    cluster.edit(retune="again")
    assert (cluster.reason(), given(cluster.new_pod())) == ("Tuning", set())


def test_a_withdrawal_does_not_hold_for_the_next_image():
    cluster, newer = failed(), IMAGE.replace("35", "36")
    cluster.edit(engine={"image": newer})
    assert (cluster.reason(), given(cluster.new_pod(image=newer))) == ("Tuned", ALL)


def test_it_holds_by_the_status_while_its_config_map_is_refused():
    cluster = serving()
    create = cluster.api.create

    def refusing(body, **how):
        if "withdrawn" in body["metadata"].get("name", ""):
            raise MoetuneError("exceeded quota")
        return create(body, **how)

    cluster.fault = lambda pod: given(pod) and "crashes"
    with patch.object(cluster.api, "create", refusing):
        cluster.add_job(**EVERYTHING, **ON_CHANGE)
        cluster.wait(4)
        assert (cluster.counts(), given(cluster.new_pod())) == ((2, 0), set())
    cluster.wait()
    assert_withdrawn(cluster)
    assert cluster.rollout().withdrawn == ()


def test_after_a_failure_the_off_switch_still_restarts():
    cluster = serving()
    cluster.add_job(**EVERYTHING, **ON_CHANGE)
    cluster.wait(7)
    cluster.tune = lambda work: proven(FAST._replace(stages=5))
    known = [pod["metadata"]["annotations"] for pod in cluster.pods()]
    cluster.fault = lambda pod: (
        given(pod) and pod["metadata"]["annotations"] not in known and "crashes"
    )
    cluster.edit(retune="worse")
    cluster.wait(5)
    assert (cluster.reason(), cluster.counts()) == ("RestartFailed", (2, 2))
    cluster.edit(apply={"backend": False})
    cluster.wait(7)
    assert [given(pod) for pod in cluster.pods()] == [set(), set()]


def only_our_images(pod):
    return "not on the allow-list" if pod["spec"].get("initContainers") else None


def test_the_plugin_is_offered_only_while_a_pod_with_it_is_admitted():
    cluster = serving()
    cluster.add_job(**EVERYTHING)
    assert given(cluster.new_pod()) == ALL
    cluster.refusal = lambda pod: "app" in pod["metadata"]["labels"] and only_our_images(pod)
    for replicas in (2, 0, 3):  # Without a pod to try, the refusal stands.
        cluster.scale(replicas)
        assert (len(cluster.pods()), given(cluster.new_pod())) == (replicas, {"files", "flag"})
    assert "allow-list" in cluster.status().devices[0].kernels
    assert cluster.status().gain == "2.00x"
    cluster.refusal = lambda pod: None
    cluster.wait()
    assert given(cluster.new_pod()) == ALL


@pytest.mark.parametrize("spec", [{"workloadRef": {"name": "a"}}, {}])
def test_it_is_tried_also_for_a_server_that_has_no_pod(spec):
    cluster = serving()
    cluster.add_job(**EVERYTHING, **spec)
    cluster.scale(0)
    assert given(cluster.new_pod()) == ALL
    cluster.refusal = only_our_images
    cluster.wait()
    assert given(cluster.new_pod()) == {"files", "flag"}


@pytest.mark.parametrize("kind", ["Deployment", "StatefulSet"])
def test_a_plugin_that_cannot_be_pulled_is_withdrawn_alone_even_without_rollouts(kind):
    cluster = serving(kind=kind)
    cluster.fault = lambda pod: "plugin" in given(pod) and "cannot pull"
    cluster.add_job(**EVERYTHING)
    cluster.scale(3)
    cluster.wait(2)
    assert (cluster.counts(), given(cluster.pods()[-1])) == ((3, 1), {"files", "flag"})
    assert "cannot pull the plugin's image" in cluster.status().message
    cluster.edit(apply={"kernels": False})
    assert cluster.reason() == "Tuned"
