"""Following, counting and restarting the workloads that serve."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from hack.kubectl import CommandError
from hack.kubelet import MANUAL, PULLS, contents
from hack.processes import wait_for
from tests.cluster.player import ON_CHANGE, manual
from tests.samples import FAST, H100_FILE, H200, IMAGE, tuning_job
from tests.tenant import serving_pod, workload

NEW = IMAGE.replace("35", "36")
ON_MANUAL = {"nodeSelector": {MANUAL: "true"}, "tolerations": [{"operator": "Exists"}]}


def follow(user, kind="Deployment", **spec):
    user.apply_manual("gpu", engine={}, workloadRef={"kind": kind, "name": "server"}, **spec)


def files_in(user, pod):
    return {
        item["path"]: contents(user.get("configmap", source["name"]))[item["key"]].decode()
        for source in (v["configMap"] for v in pod["spec"]["volumes"] if "configMap" in v)
        for item in source["items"]
    }


def current_pod(user, image):
    """The one serving pod, once it has this image and the status counts it as current."""

    def settled():
        pods, status = user.items("pods", "-l", "app=server"), user.status()
        ok = status.get("pods") == {"labelled": 1, "withoutCurrentFiles": 0} and len(pods) == 1
        return (
            ok
            and status["mounts"]
            and pods[0]["spec"]["containers"][0]["image"] == image
            and pods[0]
        )

    return wait_for("a pod with the current files", settled, 60)


def restarts(cluster, user):
    writes = cluster.plane.operator_writes()
    return sum(
        (each.get("namespace"), each.get("name")) == (user.namespace, "server") for each in writes
    )


def test_an_upgrade_and_its_rollback_each_get_their_own_files_with_one_restart_each(cluster, user):
    user.apply(workload(**ON_MANUAL))
    user.apply(workload(name="bystander", job=None, **ON_MANUAL))
    follow(user, rollout=ON_CHANGE | {"allowDowntime": True})
    user.wait(lambda status: status["pods"]["labelled"] == 1)
    old = user.succeed()
    assert (files_in(user, current_pod(user, IMAGE)), restarts(cluster, user)) == (old.files(), 1)

    user.kubectl("set", "image", "deployment/server", f"vllm={NEW}")
    user.wait(lambda status: status["image"] == NEW)
    assert user.pod_of()["spec"]["containers"][0]["image"] == NEW
    assert files_in(user, user.admit(serving_pod(IMAGE))[0]) == old.files()
    assert files_in(user, user.admit(serving_pod(NEW))[0]) == {}
    new = user.succeed(winner=FAST._replace(stages=5))
    user.wait_until("Ready")
    assert (files_in(user, current_pod(user, NEW)), restarts(cluster, user)) == (new.files(), 2)

    user.kubectl("set", "image", "deployment/server", f"vllm={IMAGE}")
    assert files_in(user, current_pod(user, IMAGE)) == old.files()
    assert user.wait(lambda status: status["image"] == IMAGE)["devices"][0]["run"] == old.run
    assert restarts(cluster, user) == 2
    assert user.get("deployment", "bystander")["metadata"]["generation"] == 1


def test_only_a_change_to_its_own_files_restarts_a_workload(cluster, user, add_node):
    user.apply(workload("StatefulSet", **ON_MANUAL))
    follow(user, "StatefulSet")
    first = user.succeed()
    assert user.wait_until("Ready")["pods"]["withoutCurrentFiles"] == 1
    assert restarts(cluster, user) == 0
    user.edit(rollout=ON_CHANGE | {"allowDowntime": True})
    current_pod(user, IMAGE)

    user.edit(retune="the same again")
    user.succeed()
    user.wait_until("Ready")  # An edit before the run is kept would force the tuning again.
    add_node("other", {})
    user.edit(devices=[manual("gpu"), manual("other", "other")])
    user.succeed("other", device=H200)
    assert user.wait_until("Ready")["pods"]["withoutCurrentFiles"] == 0

    user.edit(retune="another", devices=[manual("gpu")])
    second = user.succeed(winner=FAST._replace(stages=5))
    user.wait_until("Ready")
    assert files_in(user, current_pod(user, IMAGE)) == second.files()
    assert restarts(cluster, user) == 2
    user.edit(pin={"gpu": first.run})
    user.wait_until("Ready")
    assert files_in(user, current_pod(user, IMAGE)) == first.files()
    assert restarts(cluster, user) == 3


def test_a_leader_worker_set_is_followed_and_restarted(cluster, user):
    """Its definition is a stand-in, and the test makes the pod that its controller would."""
    follow(user, "LeaderWorkerSet", rollout=ON_CHANGE | {"allowDowntime": True})
    assert user.wait_until("Stalled")["message"] == "The LeaderWorkerSet server does not exist."
    cluster.kubectl.apply(yaml.safe_load(Path(__file__).with_name("lws.yaml").read_text()))
    cluster.kubectl("wait", "--for=condition=Established", "crd", "--all")
    template = workload()["spec"]["template"]
    template["spec"]["containers"].insert(0, {"name": "proxy", "image": "envoy"})
    group = {"leaderWorkerTemplate": {"leaderTemplate": template, "workerTemplate": template}}
    head = {"apiVersion": "leaderworkerset.x-k8s.io/v1", "kind": "LeaderWorkerSet"}
    user.apply(
        head | {"metadata": {"name": "server"}, "spec": group, "status": {"readyReplicas": 1}}
    )
    pod = serving_pod()
    pod["spec"]["containers"].append(serving_pod("envoy", name="proxy")["spec"]["containers"][0])
    pod["metadata"]["labels"]["leaderworkerset.sigs.k8s.io/name"] = "server"
    uid = user.get("leaderworkerset", "server")["metadata"]["uid"]
    pod["metadata"]["ownerReferences"] = [head | {"name": "server", "uid": uid, "controller": True}]
    user.apply(pod | {"spec": pod["spec"] | ON_MANUAL})
    user.succeed()
    user.wait(lambda status: restarts(cluster, user))
    templates = user.get("leaderworkerset", "server")["spec"]["leaderWorkerTemplate"].values()
    assert ["moetune.dev/restarted-for" in t["metadata"]["annotations"] for t in templates] == [
        True
    ] * 2
    user.edit(workloadRef={"container": "nope"})
    assert "no container nope" in user.wait_until("Stalled")["message"]
    assert restarts(cluster, user) == 1


def test_a_pod_keeps_its_files_when_its_job_goes_and_they_go_after_it(user):
    result = user.tuned()
    wait_for("the webhook", lambda: "env" in user.admit(serving_pod())[0]["spec"]["containers"][0])
    user.apply(serving_pod())
    user.kubectl("delete", "mtj", "qwen3")
    wait_for(
        "the others to go", lambda: len(user.items("configmaps", "-l", "moetune.dev/owner")) == 1
    )
    assert files_in(user, user.get("pod", "server")) == result.files()
    user.kubectl("delete", "pod", "server")
    wait_for("the files to go", lambda: not user.items("configmaps", "-l", "moetune.dev/owner"))


def test_a_pod_shows_that_latest_has_moved(user):
    latest = "vllm/vllm-openai:latest"
    user.apply_manual("gpu", engine={"image": latest})
    first = user.succeed(image_id="docker.io/vllm/vllm-openai@sha256:1")
    user.wait_until("Ready")
    pod = serving_pod(latest)
    pod["metadata"]["annotations"] = {PULLS: "docker.io/vllm/vllm-openai@sha256:2"}

    def is_later():  # Times have whole seconds.
        stamp = user.admit(pod)[0]["metadata"]["creationTimestamp"]
        return stamp > first.created.strftime("%Y-%m-%dT%H:%M:%SZ")

    wait_for("the next second", is_later)
    user.apply(pod)
    user.wait(lambda status: status.get("movedTo") == ["sha256:2"])
    second = user.succeed(image_id="docker.io/vllm/vllm-openai@sha256:2")
    assert user.wait_until("Ready")["devices"][0]["run"] == second.run


def test_the_printed_patch_does_what_the_webhook_does(cluster, user):
    def command(*args):
        program = [sys.executable, "-m", "moetune_operator", "patch", "-n", user.namespace, *args]
        env = {"KUBECONFIG": str(cluster.folder / "admin.kubeconfig")}
        return subprocess.run(program, env=env, capture_output=True, text=True)

    user.apply(workload(job=None, **ON_MANUAL))
    user.apply(tuning_job(devices=[manual("gpu")]))
    early = command("deployment/server", "--job=qwen3")
    assert (early.returncode, early.stdout, "has no files yet" in early.stderr) == (2, "", True)
    result = user.succeed()
    user.wait_until("Ready")
    patch = command("Deploy/server", "--job=qwen3").stdout
    user.kubectl("patch", "deployment/server", "--type=json", "-p", patch)
    template = user.get("deployment", "server")["spec"]["template"]
    admitted, _ = user.admit(serving_pod())
    assert files_in(user, template) == {H100_FILE: result.files()[H100_FILE]}
    assert (
        template["metadata"]["annotations"].items() <= admitted["metadata"]["annotations"].items()
    )
    assert template["spec"]["containers"][0]["env"] == admitted["spec"]["containers"][0]["env"]
    assert files_in(user, admitted) == files_in(user, template)
    assert len(current_pod(user, IMAGE)["spec"]["containers"][0]["env"]) == 1
    assert {step["op"] for step in json.loads(command("deployment/server").stdout)} == {"test"}

    user.kubectl("set", "image", "deployment/server", f"vllm={NEW}")
    with pytest.raises(CommandError):
        user.kubectl("patch", "deployment/server", "--type=json", "-p", patch)
    user.kubectl("patch", "deployment/server", "--type=json", "-p", command("deploy/server").stdout)
    assert "volumes" not in user.get("deployment", "server")["spec"]["template"]["spec"]
    assert "is no name" in command("deployment/../secrets").stderr
