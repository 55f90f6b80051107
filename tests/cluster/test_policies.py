"""One policy for servers that have no label."""

import json
import sys
from pathlib import Path

import pytest

from hack.processes import wait_for
from tests.cluster.player import ON_CHANGE
from tests.samples import DENSE, H100_FILE, H100_RECORDING, IMAGE, QWEN, tuning_job
from tests.tenant import condition, workload

H100 = "nvidia-h100-80gb-hbm3"
FILES = "moetune.dev/files"


def server(name, *flags, model="moe", kind="Deployment", annotations=None, replicas=1):
    volume = {"name": "model", "configMap": {"name": model}}
    where = {"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3"}
    body = workload(kind, name=name, job=None, volumes=[volume], nodeSelector=where)
    body["spec"]["replicas"] = replicas
    template = body["spec"]["template"]
    template["metadata"]["annotations"] = annotations or {}
    template["spec"]["containers"][0] |= {
        "args": ["/model", *flags],
        "resources": {"limits": {"nvidia.com/gpu": 0}},  # so that the node has room for all
        "volumeMounts": [{"name": "model", "mountPath": "/model"}],
    }
    return body


class Admin:
    def __init__(self, cluster, user):
        self._kubectl, self._user = cluster.kubectl, user
        self._kubectl("label", "namespace", user.namespace, f"team={user.namespace}")
        cluster.add_recordings(user.namespace, {H100: H100_RECORDING})
        for name, config in (("moe", QWEN), ("dense", DENSE)):
            user.kubectl(
                "create", "configmap", name, f"--from-literal=config.json={json.dumps(config)}"
            )

    def apply(self, mode, name="all", more=(), **template):
        spec = {"mode": mode, "namespaceSelector": {"matchLabels": {"team": self._user.namespace}}}
        spec |= dict(more)
        head = {"apiVersion": "moetune.dev/v1alpha1", "kind": "MoeTuningPolicy"}
        template = {"tuning": {"effort": "quick"}} | template
        self._kubectl.apply(
            head | {"metadata": {"name": name}, "spec": spec | {"template": template}}
        )

    def wait(self, check=lambda rows: True, seconds=120):
        """The servers by their first workload's name, once the policy is Ready."""

        def passing():
            body = self._kubectl.get("mtp", "all")
            self.status = status = body.get("status", {})
            if status.get("observedGeneration") != body["metadata"]["generation"]:
                return None
            rows = {row["workloads"][0].partition("/")[2]: row for row in status["servers"]}
            return condition(status, "Ready")["status"] == "True" and check(rows) and rows

        try:
            return wait_for("the policy", passing, seconds)
        except TimeoutError:
            raise AssertionError(json.dumps(self.status, indent=1)) from None


@pytest.fixture
def admin(cluster, user):
    yield Admin(cluster, user)
    cluster.kubectl("delete", "mtp", "--all")
    cluster.kubectl("delete", "replicasets", "--all", "-n", user.namespace)


def plugin(cluster, user, *args):
    program = Path(sys.executable).with_name("kubectl-moetune")
    return cluster.kubectl.run(program, *args, "-n", user.namespace).stdout


def with_files(user):
    pods = (pod["metadata"] for pod in user.items("pods", "-l", "app"))
    live = (pod for pod in pods if "deletionTimestamp" not in pod)
    return sorted(pod["labels"]["app"] for pod in live if FILES in pod.get("annotations", {}))


def test_survey_then_tune_then_serve(cluster, admin, user, new_user, tmp_path):
    user.apply(server("chat", "--api-key=hunter2"))
    user.apply(server("twin", "--port=9000", kind="ReplicaSet", replicas=2))
    user.apply(server("llama", model="dense"))
    user.apply(server("pinned", "--moe-backend=marlin"))
    user.apply(server("hidden", "--config=/etc/vllm.yaml"))
    user.apply(server("private", annotations={"moetune.dev/ignore": "true"}))
    stranger = new_user()
    stranger.kubectl("create", "configmap", "moe", f"--from-literal=config.json={json.dumps(QWEN)}")
    stranger.apply(server("elsewhere"))

    admin.apply("Survey")
    rows = admin.wait(lambda rows: len(rows) == 4 and rows["chat"]["pods"] == 3)
    assert rows["chat"] == {
        "namespace": user.namespace,
        "workloads": ["Deployment/chat", "ReplicaSet/twin"],
        "pods": 3,
        "engine": "vllm",
        "model": "configmap/moe",
        "layer": "E=128 N=768 hidden=2048 top-8 bfloat16",
        "likelyBackend": "FlashInfer",
        "tunable": True,
        "helps": ["the plugin"],
    }
    assert [rows[name].get("tunable") for name in ("llama", "pinned", "hidden")] == [
        False,
        False,
        None,
    ]
    assert "mixture-of-experts" in rows["llama"]["reason"]
    assert "moetune.dev/args" in rows["hidden"]["reason"]
    assert "hunter2" not in json.dumps([admin.status, user.items("jobs")])
    assert (user.items("mtj"), user.items("jobs", "-l", "moetune.dev/device")) == ([], [])
    for row in json.loads(plugin(cluster, user, "survey", "--json"))["servers"]:
        own = rows[row["name"].partition("/")[2].replace("twin", "chat")]
        shown = [row[key] for key in ("layer", "likely_backend", "tunable", "reason")]
        assert shown[:3] == [own.get(key) for key in ("layer", "likelyBackend", "tunable")]
        assert bool(shown[3]) == ("reason" in own)

    restarts = {"rollout": ON_CHANGE | {"method": "Evict"}, "apply": {"minGain": "0%"}}
    admin.apply("Tune", **restarts)
    name = admin.wait(lambda rows: "gain" in rows["chat"])["chat"]["job"]
    (job,) = user.items("mtj")
    assert len(user.items("jobs", "-l", "moetune.dev/device")) == 1
    assert len(user.items("jobs", "-l", "!moetune.dev/device")) == 2  # one for each model
    assert FILES not in str(
        user.admit(user.items("pods", "-l", "app=chat")[0] | {"metadata": {"name": "new"}})[0]
    )
    page = tmp_path / "page.html"
    plugin(cluster, user, "report", name, "--out", page)
    assert H100_FILE in page.read_text()
    fleet = json.loads(plugin(cluster, user, "status", "--json"))["servers"]
    assert [(each["job"], each["pods"]) for each in fleet if each["gain"]] == [(name, 3)]
    assert len(fleet) == 4
    plugin(cluster, user, "report", "-A", "--out", page)
    assert f"{user.namespace}/Deployment/chat and 1 more" in page.read_text()

    admin.apply("Serve", **restarts)
    wait_for("the evictions", lambda: with_files(user) == ["twin", "twin"], 90)
    user.kubectl("rollout", "restart", "deployment/chat", "deployment/private")
    wait_for("the new pod", lambda: with_files(user) == ["chat", "twin", "twin"])
    assert [each["metadata"]["uid"] for each in user.items("mtj")] == [job["metadata"]["uid"]]
    assert len(user.items("jobs", "-l", "moetune.dev/device")) == 1
    assert (stranger.items("mtj"), stranger.items("jobs")) == ([], [])

    def pods_with(setup):
        labels = {"pod_namespace": user.namespace, "setup": setup}
        return cluster.metric("controller", "moetune_pod_setup", **labels)

    setup = user.items("mtj")[0]["status"]["devices"][0]["setup"]
    wait_for("the metric", lambda: (pods_with(setup), pods_with("stock")) == (3, 3))

    def admitted(app):
        template = server(app)["spec"]["template"]
        new = {"apiVersion": "v1", "kind": "Pod", "spec": template["spec"]}
        return FILES in str(user.admit(new | {"metadata": template["metadata"] | {"name": "n"}})[0])

    # A canary takes one of the server's two workloads, then both, and is then deleted.
    first = {"priority": 1, "podSelector": {"matchLabels": {"app": "chat"}}}
    admin.apply("Tune", "canary", first, apply={"minGain": "0%"})
    rows = admin.wait(lambda rows: rows["chat"].get("policy") == "canary")
    assert (rows["twin"]["job"], rows["twin"]["pods"]) == (name, 2)
    wait_for("the canary's job", lambda: (admitted("chat"), admitted("twin")) == (False, True))
    cluster.kubectl("wait", "mtp/canary", "--for=condition=Ready")
    cluster.kubectl("delete", "mtp", "canary")
    wait_for("the return", lambda: len(user.items("mtj")) == 1 and admitted("chat"))
    admin.apply("Tune", "canary", {"priority": 1}, apply={"minGain": "0%"})
    wait_for("the move", lambda: not admitted("twin"))
    cluster.kubectl("delete", "mtp", "canary")
    wait_for("the return", lambda: admitted("twin"))
    assert [each["metadata"]["uid"] for each in user.items("mtj")] == [job["metadata"]["uid"]]
    assert len(user.items("jobs", "-l", "moetune.dev/device")) == 1


def test_a_job_outlasts_a_pause_and_an_upgrade_but_not_its_server(cluster, admin, user):
    def jobs():
        return {each["metadata"]["name"]: each["metadata"]["uid"] for each in user.items("mtj")}

    admin.apply("Serve", apply={"minGain": "0%"})
    for name in ("stays", "leaves", "taken"):
        user.kubectl("create", "configmap", name, f"--from-literal=config.json={json.dumps(QWEN)}")
        user.apply(server(name, model=name))
    rows = admin.wait(lambda rows: len(rows) == 3 and all("gain" in row for row in rows.values()))
    before, kept = jobs(), rows["stays"]["job"]
    assert len(user.items("jobs", "-l", "moetune.dev/device")) == 1  # Their layers are the same.

    def surveys():
        return cluster.metric("controller", "moetune_reconcile_seconds_count", kind="policy")

    user.wait(lambda status: status["servers"][0]["state"] == "Stale", kept)
    version = cluster.kubectl.get("mtp", "all")["metadata"]["resourceVersion"]
    cluster.start("controller")
    wait_for("the models", lambda: cluster.metric("controller", "moetune_policy_servers") == 3)
    wait_for("a look at the answers", lambda: surveys() >= 3)
    assert cluster.kubectl.get("mtp", "all")["metadata"]["resourceVersion"] == version

    user.kubectl("scale", "deployment/stays", "--replicas=0")
    user.kubectl("delete", "deployment/leaves")
    own = tuning_job("mine", model=None, engine=None, podSelector={"matchLabels": {"app": "taken"}})
    user.apply(own | {"spec": own["spec"] | {"suspend": True}})
    cluster.start("controller")
    rows = admin.wait(lambda rows: set(jobs()) == {kept, "mine"} and "leaves" not in rows)
    assert (rows["stays"]["pods"], rows["taken"]["job"]) == (0, "mine")

    user.kubectl("scale", "deployment/stays", "--replicas=1")
    wait_for("its files", lambda: with_files(user) == ["stays"])
    new = IMAGE.replace("35", "36")
    user.kubectl("set", "image", "deployment/stays", f"vllm={new}")
    status = user.wait(lambda status: len(status["mounts"]) == 2, kept, seconds=120)
    assert (status["image"], jobs()[kept]) == (new, before[kept])

    cluster.kubectl("delete", "mtp", "all")
    wait_for("its jobs to go", lambda: set(jobs()) == {"mine"})
