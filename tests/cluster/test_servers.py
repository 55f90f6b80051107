"""Jobs that take their work from a server, and the state that each server gets."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from hack.kubelet import MANUAL
from hack.processes import wait_for
from tests.cluster.player import mounted
from tests.samples import DENSE, IMAGE, QWEN, tuning_job
from tests.tenant import condition, serving_pod, workload

TYPE = "nvidia.com/gpu.product"
GPU = {"limits": {"nvidia.com/gpu": 1}}
FILE = "E=128,N=384,device_name=NVIDIA_H100_80GB_HBM3.json"
TOLERANT = {"tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}]}


def server(line, name="server", job=None, node="own"):
    """A Deployment whose models are in ConfigMaps, and which asks for a GPU."""
    volumes = [{"name": each, "configMap": {"name": each}} for each in ("model", "dense")]
    body = workload(name=name, job=job, nodeSelector={MANUAL: node}, volumes=volumes, **TOLERANT)
    body["spec"]["template"]["spec"]["containers"][0] |= {
        "command": ["sh", "-c", f"exec vllm serve {line} --api-key hunter2"],
        "resources": GPU,
        "volumeMounts": [{"name": v["name"], "mountPath": f"/{v['name']}"} for v in volumes],
    }
    return body


def states(status):
    return {each["workload"].partition("/")[2]: each["state"] for each in status.get("servers", ())}


@pytest.fixture
def plugin(cluster, user):
    def run(*args):
        folder = Path(sys.executable).parent
        env = {"KUBECONFIG": str(cluster.folder / "admin.kubeconfig"), "PATH": os.environ["PATH"]}
        command = [folder / "kubectl-moetune", *args, "-n", user.namespace]
        return subprocess.run(command, env=env, capture_output=True, text=True)

    return run


@pytest.fixture
def models(user, add_node):
    add_node("own", {TYPE: "Own"}, gpus=16)
    user.add_model(QWEN)
    user.kubectl("create", "configmap", "dense", f"--from-literal=config.json={json.dumps(DENSE)}")


def test_a_reference_alone_tunes_the_real_shape_and_each_server_gets_its_state(
    cluster, user, models, plugin
):
    user.apply(server("/model --tensor-parallel-size 2"))
    user.apply(tuning_job(model=None, engine=None, workloadRef={"name": "server"}))
    user.wait(lambda status: states(status) == {"server": "Stock"})
    user.succeed("own")
    status = user.wait_until("Ready")
    assert ([each["name"] for each in status["devices"]], mounted(status)) == (["own"], [FILE])

    user.edit(rollout={"policy": "OnChange", "soak": "0s"})
    user.wait(lambda status: states(status) == {"server": "Mounted"})

    others = {
        "tp": ("/model -tp 4", "Differs", "span 4 GPUs (--tensor-parallel-size=4)"),
        "ep": ("/model -tp 2 -ep", "Differs", "expert parallelism (--enable-expert-parallel)"),
        "fp8": ("/model -tp 2 -q fp8", "Differs", "--quantization=fp8"),
        "backend": ("/model -tp 2 --moe-backend cutlass", "Ignored", "--moe-backend=cutlass"),
        "dense": ("/dense -tp 2", "Differs", "is dense"),
    }
    for name, (line, _, _) in others.items():
        user.apply(server(line, name, job="qwen3"))
    expected = {name: state for name, (_, state, _) in others.items()} | {"server": "Mounted"}
    status = user.wait(lambda status: states(status) == expected)
    for entry in status["servers"][:-1]:
        assert others[entry["workload"].partition("/")[2]][2] in entry["reason"]
    assert condition(status, "Effective")["reason"] == "ServerDiffers"

    assert "Deployment/tp 1 Differs" in " ".join(plugin("status", "qwen3").stdout.split())
    assert "There is no MoeTuningJob nope" in plugin("status", "nope").stderr
    surveyed = json.loads(plugin("survey", "--json").stdout)["servers"]
    assert {row["name"]: row["tp"] for row in surveyed}["Deployment/tp"] == 4
    ours = [user.items("mtj,jobs,configmaps,events"), user.bucket(), surveyed]
    assert "hunter2" not in str(ours) + "".join(
        map(Path.read_text, cluster.folder.glob("*controller*.log"))
    )


def test_a_selector_serves_unlabelled_gpu_pods_and_workers_follow_their_leader(
    cluster, user, models
):
    def member(name, role, line, gpu=True):
        pod = server("")["spec"]["template"] | {"apiVersion": "v1", "kind": "Pod"}
        labels = {"team": "a", "ray.io/cluster": "ray", "ray.io/node-type": role}
        pod["metadata"] = {"name": name, "labels": labels}
        pod["spec"]["containers"][0] |= {
            "command": shlex.split(line),
            "resources": GPU if gpu else {},
        }
        return pod

    def gets_files(pod):
        return "moetune.dev/files" in user.admit(pod)[0]["metadata"]["annotations"]

    user.apply(member("head", "head", "vllm serve /model -tp 2", gpu=False))
    user.apply(member("first", "worker", "ray start --block"))
    user.apply(tuning_job(model=None, engine=None, podSelector={"matchLabels": {"team": "a"}}))
    user.succeed("own")
    assert mounted(user.wait_until("Ready")) == [FILE]

    second = member("second", "worker", "ray start --block")
    wait_for("the webhook", lambda: gets_files(second))
    user.apply(second)
    user.wait(lambda status: states(status) == {"first": "Stale", "second": "Mounted"})
    second["metadata"] = {"name": "third", "labels": {"team": "b"}}
    assert not gets_files(second)

    calls = cluster.plane.webhook_calls()
    user.admit(member("third", "worker", "ray start", gpu=False))
    assert cluster.plane.webhook_calls() == calls


def test_config_maps_and_a_workloads_annotations_tell_a_server_without_a_restart(
    user, models, plugin
):
    def read():
        rows = json.loads(plugin("survey", "--json", "--no-read-models").stdout)["servers"]
        return [(row["model"], row["tp"]) for row in rows]

    def is_tuned_for(text):
        return lambda status: text in str(status.get("tunedFor", {}).get("args"))

    user.kubectl("create", "configmap", "sizes", "--from-literal=TP=2")
    body = server("/model -tp $TP", job="qwen3")
    body["spec"]["template"]["spec"]["containers"][0]["envFrom"] = [
        {"configMapRef": {"name": "sizes"}}
    ]
    user.apply(body)
    user.apply(tuning_job(model=None, engine=None, workloadRef={"name": "server"}))
    user.wait(is_tuned_for("--tensor-parallel-size=2"))
    wait_for("the pod", lambda: read() == [("/model", 2)])

    user.edit(workloadRef=None, podSelector={"matchLabels": {"app": "none"}})
    user.kubectl("annotate", "deployment/server", "moetune.dev/args=/model -tp 4")
    user.wait(is_tuned_for("--tensor-parallel-size=4"))
    user.kubectl("annotate", "deployment/server", "moetune.dev/args-")
    user.wait(is_tuned_for("--tensor-parallel-size=2"))
    user.kubectl("annotate", "deployment/server", "moetune.dev/model=acme/moe")
    assert (read(), len(user.items("replicasets"))) == ([("acme/moe", 2)], 1)


def test_a_label_that_names_no_job_is_said_in_an_event(user):
    user.apply(serving_pod(IMAGE, job="typo"))
    (event,) = wait_for("it", lambda: user.items("events", "--field-selector=reason=NoSuchJob"))
    assert (event["involvedObject"]["name"], "names typo" in event["message"]) == ("server", True)
