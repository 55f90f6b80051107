"""Ways to install, upgrade and remove the chart, on a control plane of their own."""

import base64
import json
import shutil
import subprocess

import pytest
import yaml

from hack.control_plane import NAMESPACE
from hack.kubectl import CommandError
from hack.kubelet import MANUAL, STARTS
from hack.local_cluster import bare_cluster
from hack.paths import CHART
from hack.processes import wait_for
from moetune import __version__
from tests.cluster.player import ON_CHANGE, Player, manual
from tests.samples import H100_FILE, QWEN, against, tuning_job, verified, with_plugin, work_of
from tests.tenant import serving_pod, workload

WEBHOOK = ("mutatingwebhookconfiguration", "moetune-webhook")
SECRET = ("secret", "moetune-webhook", "-n", NAMESPACE)


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with bare_cluster(tmp_path_factory.mktemp("installs")) as cluster:
        cluster.kubelet.add_node("manual", {MANUAL: "true"})
        cluster.kubelet.add_node("runs", {"runs": "pods"})
        yield cluster


@pytest.fixture
def cluster(plane):
    yield plane
    for part in list(plane.running):
        plane.stop(part)
    plane.kubectl.run("helm", "uninstall", "moetune", "-n", NAMESPACE, "--ignore-not-found")
    plane.kubectl("delete", "mtj,jobs", "--all", "-A")
    plane.kubectl("delete", *SECRET, "--ignore-not-found")


def gets_files(user):
    pod = serving_pod()
    return wait_for("the webhook", lambda: "env" in user.admit(pod)[0]["spec"]["containers"][0], 60)


def test_an_upgrade_during_a_run_and_then_an_uninstall_lose_nothing(cluster, tmp_path):
    # An earlier chart: other images, and a definition that lacks a field.
    earlier = shutil.copytree(CHART, tmp_path / "chart")
    crd = yaml.safe_load((earlier / "files" / "moetuningjobs.yaml").read_text())
    schema = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    del schema["properties"]["spec"]["properties"]["retune"]
    (earlier / "files" / "moetuningjobs.yaml").write_text(yaml.safe_dump(crd))
    cluster.install({"tuner": {"image": {"tag": "0.0.9"}}}, earlier)
    user = Player(cluster)
    user.apply_manual("gpu")
    with pytest.raises(CommandError, match="unknown field"):
        user.apply_manual("gpu", retune="1")
    pod, certificate = user.pod_of(), cluster.kubectl.get(*SECRET)["data"]
    cluster.kubelet.show(pod, "Running", {"running": {}})
    user.wait(lambda status: status["devices"][0]["phase"] == "Running")

    cluster.install()
    user.report(pod, progress=json.dumps({"percent": 50, "text": "half"}))
    user.wait(lambda status: status["devices"][0]["progress"] == 50)
    assert user.pod_of()["metadata"]["uid"] == pod["metadata"]["uid"]
    result = user.succeed()
    user.wait_until("Ready")
    assert gets_files(user)
    assert cluster.kubectl.get(*SECRET)["data"] == certificate
    user.edit(retune="1")
    assert user.pod_of()["spec"]["initContainers"][0]["image"] == f"moetune-tuner:{__version__}"

    for part in ("controller", "webhook"):
        cluster.stop(part)
    stored = user.bucket()
    cluster.kubectl.run("helm", "uninstall", "moetune", "-n", NAMESPACE)
    assert "env" not in user.admit(serving_pod())[0]["spec"]["containers"][0]
    assert (user.published(), user.bucket()) == ([result.files()[H100_FILE]], stored)
    assert "finalizers" not in json.dumps(user.items("mtj,configmaps,jobs"))
    user.kubectl("delete", "mtj", "qwen3", "--timeout=20s")
    kinds = "pods,jobs,configmaps,serviceaccounts,roles,rolebindings"
    wait_for(
        "the clean-up", lambda: not user.items(kinds, "-l", "moetune.dev/owner,!moetune.dev/files")
    )
    assert len(user.items("configmaps", "-l", "moetune.dev/files")) == 1  # Pods may mount it.


def test_limited_to_a_namespace_and_signed_as_cert_manager_would(cluster, tmp_path):
    inside, outside = Player(cluster), Player(cluster)
    values = {"watchNamespaces": [inside.namespace]}
    values["webhook"] = {"certificate": {"source": "certManager"}}
    values["policy"] = {"mode": "Survey"}
    for user in (inside, outside):
        server = workload(job=None, nodeSelector={MANUAL: "true"})
        server["spec"]["template"]["spec"]["containers"][0] |= {
            "args": ["--config=/etc/vllm.yaml"],
            "resources": {"limits": {"nvidia.com/gpu": 0}},
        }
        user.apply(server)
    objects = {
        each["kind"]: each
        for each in yaml.safe_load_all(cluster.helm("template", values=values))
        if each
    }
    wanted, issuer = objects["Certificate"], objects["Issuer"]
    assert wanted["spec"]["issuerRef"] == {"kind": "Issuer", "name": issuer["metadata"]["name"]}
    injected = objects["MutatingWebhookConfiguration"]["metadata"]["annotations"]
    assert injected == {
        "cert-manager.io/inject-ca-from": "{namespace}/{name}".format(**wanted["metadata"])
    }

    # What cert-manager would do for those, on an install that has no other source.
    openssl = "req -x509 -newkey rsa:2048 -nodes -subj /CN=x -keyout key -out crt -addext"
    names = f"subjectAltName=DNS:{wanted['spec']['dnsNames'][0]}"
    subprocess.run(
        ["openssl", *openssl.split(), names], cwd=tmp_path, check=True, env=cluster.kubectl.env
    )
    files = (f"--cert={tmp_path}/crt", f"--key={tmp_path}/key")
    cluster.kubectl(
        "create", "secret", "tls", wanted["spec"]["secretName"], "-n", NAMESPACE, *files
    )
    own = {"secretName": wanted["spec"]["secretName"], "caBundle": (tmp_path / "crt").read_text()}
    cluster.install(values | {"webhook": {"certificate": own | {"source": "secret"}}})

    outside.apply_manual("gpu")
    inside.tuned()
    assert gets_files(inside)
    assert (outside.status(), outside.admit(serving_pod())[1]) == ({}, "")
    with pytest.raises(CommandError):
        outside.kubectl(
            "auth", "can-i", "list", "pods", f"--as=system:serviceaccount:{NAMESPACE}:moetune"
        )

    def surveyed():
        status = cluster.kubectl.get("mtp", "default").get("status", {})
        return [row["namespace"] for row in status.get("servers", ())]

    assert wait_for("the chart's policy", surveyed) == [inside.namespace]
    cluster.install()
    wait_for("that policy to go", lambda: not cluster.kubectl.get("mtp")["items"])
    cluster.kubectl("delete", "deployments", "-A", "-l", "!app.kubernetes.io/name")


def prove_a_flag_and_the_plugin(user, rollout, starts="at once"):
    user.add_model(QWEN)
    volumes = [{"name": "model", "configMap": {"name": "model"}}]
    where = {"nodeSelector": {MANUAL: "true"}, "tolerations": [{"operator": "Exists"}]}
    server = workload(volumes=volumes, **where)
    server["spec"]["template"]["spec"]["containers"][0] |= {
        "command": ["sh", "-c", "exec vllm serve /model"],
        "volumeMounts": [{"name": "model", "mountPath": "/model"}],
    }
    server["spec"]["template"]["metadata"]["annotations"] = {STARTS: starts}
    user.apply(server)
    spec = {"model": None, "engine": None, "workloadRef": {"name": "server"}}
    spec |= {"apply": {"backend": True, "kernels": True}, "rollout": rollout}
    user.apply_manual("gpu", **spec)
    tuned = with_plugin(against(2, 2, options=work_of(user.pod_of()).options), "triton")
    tuned = verified(tuned, "triton", plugin=True, site_packages="/opt/lib/site-packages")
    user.end(output=verified(tuned, "triton").model_dump_json())


def only_pod_with(user, copiers, flag):
    def found():
        pods = [pod["spec"] for pod in user.items("pods", "-l", "app=server")]
        is_alike = len(pods) == 1 and len(pods[0].get("initContainers", ())) == copiers
        return is_alike and ("triton" in pods[0]["containers"][0]["command"][2]) == flag and pods[0]

    return wait_for("the pod", found, 60)


@pytest.fixture
def always_pulling(cluster):
    cluster.plane.api_server.stop()
    cluster.plane.start_api_server("--enable-admission-plugins=AlwaysPullImages")
    yield cluster
    cluster.plane.api_server.stop()
    cluster.plane.start_api_server()


def allow_list(user):
    """Refuse the plugin's image in the user's namespace."""
    head = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": "images"}}
    rule = {
        "apiGroups": [""],
        "apiVersions": ["v1"],
        "resources": ["pods"],
        "operations": ["CREATE"],
    }
    allowed = "object.spec.?initContainers.orValue([]).all(c, !c.image.contains('plugin'))"
    validations = [{"expression": allowed, "message": "not on the allow-list"}]
    policy = {"matchConstraints": {"resourceRules": [rule]}, "validations": validations}
    user.apply(head | {"kind": "ValidatingAdmissionPolicy", "spec": policy})
    binding = {"policyName": "images", "validationActions": ["Deny"]}
    user.apply(head | {"kind": "ValidatingAdmissionPolicyBinding", "spec": binding})


def test_the_plugin_reaches_a_server_only_while_admission_lets_it(always_pulling):
    cluster = always_pulling
    cluster.install({"trials": {"replayConfigMap": ""}, "allowKernels": True})
    user = Player(cluster)
    prove_a_flag_and_the_plugin(user, ON_CHANGE)
    pod = only_pod_with(user, 1, flag=True)
    assert pod["initContainers"][0]["imagePullPolicy"] == "Always"
    assert pod["containers"][0]["command"][2] == "exec vllm serve /model --moe-backend=triton"
    assert pod["initContainers"][0]["image"] == f"moetune-plugin:{__version__}"
    status = user.wait(lambda status: status["servers"][0]["state"] == "Mounted")
    assert (status["gain"], status["needs"]) == ("2.83x", "--moe-backend=triton")

    # The server fills this quota, which is no reason to take the plugin away.
    user.kubectl("create", "quota", "full", "--hard=pods=1")
    allow_list(user)
    user.wait(lambda status: "allow-list" in status["devices"][0]["kernels"])
    user.kubectl("delete", "pods", "-l", "app=server")
    only_pod_with(user, 0, flag=True)
    user.edit(rollout={"policy": "Never"})
    user.kubectl("delete", "validatingadmissionpolicy,validatingadmissionpolicybinding", "images")
    user.wait(lambda status: "plugin" in status["mounts"][0])

    user.kubectl("delete", "quota", "full")
    user.edit(apply={"files": False}, rollout=ON_CHANGE)
    assert (
        only_pod_with(user, 0, flag=False)["containers"][0]["command"][2]
        == "exec vllm serve /model"
    )
    user.kubectl("delete", "deployment", "server")


def test_a_plugin_that_cannot_be_pulled_is_withdrawn_without_the_right_to_restart(cluster):
    values = {
        "trials": {"replayConfigMap": ""},
        "allowKernels": True,
        "rollout": {"enabled": False},
    }
    cluster.install(values)
    user = Player(cluster)
    prove_a_flag_and_the_plugin(user, {}, starts="without the plugin")
    template = user.get("deployment", "server")["spec"]["template"]
    pod = serving_pod() | {"spec": template["spec"]}
    wait_for("the webhook", lambda: "initContainers" in user.admit(pod)[0]["spec"])
    user.kubectl("delete", "pods", "-l", "app=server")
    assert "cannot pull the plugin's image" in user.wait_because("RestartFailed")["message"]
    only_pod_with(user, 0, flag=True)
    user.kubectl("delete", "deployment", "server")


def test_a_refused_bucket_and_an_image_without_vllm_are_said(cluster):
    cluster.install({"s3": {"bucket": "absent"}, "trials": {"replayConfigMap": ""}})
    user, other = Player(cluster), Player(cluster)
    user.apply_manual("gpu")
    other.apply(tuning_job(devices=[{"name": "gpu", "nodeSelector": {"runs": "pods"}}]))
    user.wait(lambda status: "The bucket absent refused (NoSuchBucket" in status["message"])
    assert "The image has no vLLM" in other.wait_because("TaskFailed", seconds=30)["message"]


def test_a_pod_that_cannot_start_frees_its_gpus_and_goes_on_saying_why(cluster):
    cluster.install({"tuner": {"maxGpus": 1, "patienceSeconds": 1}})
    stuck, other = Player(cluster), Player(cluster)
    stuck.apply_manual("gpu", pod={"resources": {"requests": {"cpu": 9000}}})
    stuck.wait_because("Unschedulable")
    other.apply(tuning_job(devices=[manual("gpu")]))
    other.pod_of()
    assert "Insufficient cpu" in stuck.wait(lambda s: "job" not in s["devices"][0])["message"]
    assert stuck.items("jobs") == []
    other.succeed()
    assert stuck.pod_of(placed=False)


def test_rendered_manifests_are_the_same_each_time_and_work(cluster):
    rendered = cluster.helm("template")
    assert rendered == cluster.helm("template")
    apply = ("kubectl", "apply", "--server-side", "--force-conflicts", "-f", "-")
    cluster.kubectl.run(*apply, stdin=rendered)
    try:
        cluster.run_installed()
        user = Player(cluster)
        user.tuned()
        cluster.kubectl.run(*apply, stdin=rendered)
        assert gets_files(user)

        cluster.kubectl("delete", *SECRET)  # which renews the certificate

        def trusted():
            bundle = cluster.kubectl.get(*WEBHOOK)["webhooks"][0]["clientConfig"]["caBundle"]
            return base64.b64decode(bundle).count(b"BEGIN")

        wait_for("a new certificate", lambda: trusted() == 2)
        assert gets_files(user)
        cluster.start("webhook")
        assert gets_files(user)
    finally:
        others = [
            each
            for each in yaml.safe_load_all(rendered)
            if each and each["kind"] != "CustomResourceDefinition"
        ]
        cluster.kubectl.run("kubectl", "delete", "-f", "-", stdin=yaml.safe_dump_all(others))
