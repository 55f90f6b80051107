"""Nothing is lost when the operator, the API server, the bucket or the webhook fails."""

import json
import signal
from pathlib import Path

import pytest

from hack.kubelet import MANUAL
from hack.processes import wait_for
from tests.cluster.player import ON_CHANGE, manual, mounted
from tests.samples import H100_FILE, tuning_job
from tests.tenant import condition, serving_pod, workload

FAULTY = Path(__file__).with_name("faulty_operator.py")


def made(cluster, user, verb, resource):
    wanted = {"verb": verb, "resource": resource, "namespace": user.namespace}
    return sum(wanted.items() <= write.items() for write in cluster.plane.operator_writes())


def test_the_operator_is_killed_after_each_write_of_a_run(cluster, user, tmp_path):
    steps = tmp_path / "steps"
    user.apply(workload())
    cluster.start("controller", [FAULTY, "dies", steps])
    try:
        # With a moving tag, for which the bucket cannot make up for a lost result.
        user.kubectl("set", "image", "deployment/server", "vllm=vllm:latest")
        follow = {
            "engine": {},
            "workloadRef": {"name": "server"},
            "rollout": ON_CHANGE,
        }
        user.apply_manual("gpu", **follow)
        result = user.succeed()
        user.wait(
            lambda status: (
                status["mounts"] and status["pods"] == {"labelled": 1, "withoutCurrentFiles": 0}
            ),
            seconds=120,
        )
    finally:
        cluster.start("controller")
    assert user.wait_until("Ready")["devices"][0]["run"] == result.run
    assert (user.published(), len(user.bucket())) == ([result.files()[H100_FILE]], 2)
    assert [
        made(cluster, user, *what) for what in (("create", "jobs"), ("patch", "deployments"))
    ] == [1, 1]
    # A new controller deletes nothing until it has seen every job.
    wait_for("one report", lambda: len(user.items("configmaps", "-l", "moetune.dev/task")) == 1)
    deaths = steps.read_text()
    for step in (
        "serviceaccounts",
        "roles",
        "rolebindings",
        "jobs",
        "result.json",
        ".run",
        "qwen3-moetune",
        "deployments",
        "status",
    ):
        assert step in deaths


def test_a_result_that_comes_while_the_operator_is_down_is_taken(cluster, user):
    user.apply_manual("gpu")
    user.pod_of()
    cluster.stop("controller")
    try:
        user.succeed()
    finally:
        cluster.start("controller")
    user.wait_until("Ready")
    assert made(cluster, user, "create", "jobs") == 1


def test_files_are_published_while_the_bucket_is_down_and_uploaded_later(cluster, user):
    cluster.minio.stop()
    try:
        user.apply_manual("gpu")
        assert "The bucket moetune cannot be used" in user.wait(bool)["message"]
        user.succeed()
        status = user.wait_until("Stalled")
    finally:
        cluster.minio.start()
    assert (condition(status, "Ready")["reason"], mounted(status)) == ("UploadFailed", [H100_FILE])
    assert user.wait_until("Ready")["devices"][0]["address"].startswith("s3://moetune/replays/")
    assert len(user.bucket()) == 2


def test_the_api_server_restarts_during_a_run(cluster, user):
    done = user.tuned("done", tuning={"tokens": [1]})
    user.apply_manual("gpu")
    user.pod_of()
    processes = list(cluster.running.values())
    for process in processes:  # So that they miss the deletion, as a broken watch can.
        process.popen.send_signal(signal.SIGSTOP)
    try:
        user.kubectl("delete", "configmap", "done-moetune")
        cluster.plane.api_server.stop()
    finally:
        for process in processes:
            process.popen.send_signal(signal.SIGCONT)
        cluster.plane.start_api_server()
    user.succeed()
    user.wait_until("Ready", seconds=120)
    assert wait_for("the ConfigMap", lambda: user.published("done")) == [done.files()[H100_FILE]]
    assert made(cluster, user, "create", "jobs") == 2
    wait_for("the webhook", lambda: "env" in user.admit(serving_pod())[0]["spec"]["containers"][0])
    assert [process.popen.poll() for process in processes] == [None, None]


def test_the_config_map_comes_back_but_a_strangers_is_left_alone(user):
    user.kubectl("create", "configmap", "qwen3-moetune", "--from-literal=mine=1")
    user.apply_manual("gpu")
    files = [user.succeed().files()[H100_FILE]]
    status = user.wait_until("Stalled")
    assert "exists and is not this job's" in status["message"]
    assert (user.published(), mounted(status)) == (["1"], [])

    user.kubectl("delete", "configmap", "qwen3-moetune")
    user.wait_until("Ready")
    for edit in (
        {"data": None, "metadata": {"labels": None, "ownerReferences": None}},
        {"data": {"extra": "1"}, "immutable": True},
    ):
        user.patch("configmap", "qwen3-moetune", **edit)
        wait_for("the ConfigMap", lambda: user.published() == files)
    user.kubectl("delete", "configmaps", "-l", "moetune.dev/owner", "--wait=false")
    wait_for("the ConfigMap", lambda: user.published() == files)


def test_bad_results_are_refused_and_the_last_good_files_stay(user):
    good = user.tuned()
    text = good.model_dump_json()
    bad = {
        "Invalid JSON": text[:-9],
        "larger than 512 KiB": text + " " * 600_000,
        "not the file's name": text.replace('"file":"E=', '"file":"../../E='),
    }
    for number, (why, output) in enumerate(bad.items()):
        user.edit(retune=str(number))
        user.end(output=output)
        assert why in (status := user.wait_because("ResultRefused"))["message"]
        assert (user.published(), mounted(status)) == ([good.files()[H100_FILE]], [H100_FILE])
    assert len(user.bucket()) == 2


def test_files_past_the_config_maps_limit_are_refused_and_the_others_stay(user):
    user.apply_manual("a", "b", "c", parallelism=[{"tensor": n} for n in (1, 2, 4)])
    user.succeed_with_large_files("a")
    user.succeed_with_large_files("b")
    user.wait(lambda status: len(mounted(status)) == 6)
    user.succeed_with_large_files("c")
    status = user.wait_because("PublishFailed")
    assert "a ConfigMap holds 1024" in status["message"]
    assert len(mounted(status)) == len(user.published()) == 6


def test_the_longest_names_work(user):
    name, device = "j" * 31 + "." + "j" * 31, "d" * 63
    user.apply(tuning_job(name, devices=[manual(device)]))
    user.succeed(device, name, device="G" * 100)
    user.wait_until("Ready", name)
    wait_for("the webhook", lambda: user.admit(serving_pod(job=name))[1] == "")


def test_the_webhook_warns_and_is_not_asked_about_other_pods(cluster, user):
    assert "there is no MoeTuningJob absent" in user.admit(serving_pod(job="absent"))[1]
    calls = cluster.plane.webhook_calls()
    unlabelled, warnings = user.admit(serving_pod(job=None))
    assert ("moetune" in json.dumps(unlabelled), warnings) == (False, "")
    assert cluster.plane.webhook_calls() == calls > 0


@pytest.mark.parametrize("fault", ["down", "slow", "raises"])
def test_a_pod_is_admitted_whatever_the_webhook_does(cluster, user, tmp_path, fault):
    user.tuned()
    try:
        if fault == "down":
            cluster.stop("webhook")
        elif fault == "slow":
            cluster.running["webhook"].popen.send_signal(signal.SIGSTOP)
        else:
            cluster.start("webhook", [FAULTY, fault, tmp_path / "notes"])
        pod, warnings = user.admit(serving_pod())
    finally:
        cluster.start("webhook")
    assert "env" not in pod["spec"]["containers"][0]
    assert ("its webhook failed" in warnings) == (fault == "raises")


def test_a_webhook_that_answers_knows_the_jobs(cluster, user, tmp_path):
    user.tuned()
    try:
        cluster.start("webhook", [FAULTY, "indexes slowly", tmp_path / "notes"])
        pod, warnings = user.admit(serving_pod())
    finally:
        cluster.start("webhook")
    assert ("env" in pod["spec"]["containers"][0], warnings) == (True, "")


def test_injection_changes_nothing_twice_and_nothing_of_the_users(user):
    user.tuned()
    pod = serving_pod(envFrom=[{"secretRef": {"name": "mine"}}])
    own = [{"name": "VLLM_TUNED_CONFIG_FOLDER", "value": "/mine"}]
    others = [serving_pod("envoy", name="sidecar"), serving_pod(name="own", env=own)]
    pod["spec"]["containers"] += [each["spec"]["containers"][0] for each in others]
    pod["spec"] |= {"automountServiceAccountToken": False, "nodeSelector": {MANUAL: "true"}}
    wait_for("the webhook", lambda: "volumes" in user.admit(pod)[0]["spec"])
    once, warnings = user.admit(pod)
    server, sidecar, stubborn = once["spec"]["containers"]
    source = user.get("configmap", server["envFrom"][0]["configMapRef"]["name"])
    assert source["data"] == {own[0]["name"]: server["volumeMounts"][0]["mountPath"]}
    assert ("volumeMounts" in sidecar | stubborn, stubborn["env"]) == (False, own)
    assert "in own: it sets VLLM_TUNED_CONFIG_FOLDER itself" in warnings
    assert user.admit(pod | {"spec": once["spec"]})[0]["spec"] == once["spec"]
