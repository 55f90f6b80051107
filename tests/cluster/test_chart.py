import json

import pytest
import yaml

from hack.control_plane import NAMESPACE
from hack.kubectl import CommandError
from hack.paths import CHART, ROOT
from moetune import __version__
from moetune_operator._resource.crd import crd_files
from moetune_operator._runtime.settings import Settings
from tests.samples import INLINE_SHAPE, SGLANG, tuning_job, work_of
from tests.world import World


def render(cluster, values, *flags):
    command = "helm", "template", "m", CHART, "-f", "-", *flags
    done = cluster.kubectl.run(*command, stdin=json.dumps(values))
    return {(d["kind"], d["metadata"]["name"]): d for d in yaml.safe_load_all(done.stdout) if d}


def may(cluster, account, *what):
    try:
        return bool(
            cluster.kubectl("auth", "can-i", f"--as=system:serviceaccount:{account}", *what)
        )
    except CommandError:
        return False


def test_generated_files_and_versions_are_current():
    for folder in (ROOT / "crds", CHART / "files"):
        assert {p.name: p.read_text() for p in folder.glob("moetuning*")} == crd_files(), (
            "make crds"
        )
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == __version__


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (tuning_job(model={}), "exactly one of name, claim, configMapRef and shape"),
        (tuning_job(model={"name": "a/b", "shape": INLINE_SHAPE}), "exactly one of"),
        (tuning_job(model={"shape": INLINE_SHAPE, "revision": "v1"}), "need name"),
        (tuning_job(model={"name": "/var/run/secrets"}), "spec.model.name"),
        (tuning_job(model={"configMapRef": {"name": "a", "key": "../x"}}), "configMapRef.key"),
        (tuning_job(model={"shape": INLINE_SHAPE | {"topK": 200}}), "topK cannot be more"),
        (tuning_job(model={"shape": INLINE_SHAPE | {"blockShape": [128, 128]}}), "blockShape"),
        (tuning_job(serving={"quantization": "fp8"}), "inline shape has its own dtype"),
        (tuning_job(model={"claim": {"name": "a", "path": "a/../../x"}}), "claim.path"),
        (tuning_job(model={"shape": INLINE_SHAPE, "hub": {}}), "need name"),
        (tuning_job(engine={}), "give workloadRef, podSelector or engine.image"),
        (tuning_job(model=None), "give workloadRef, podSelector, model or engine.args"),
        (tuning_job(engine={"aliases": ["a"]}, workloadRef={"name": "a"}), "need engine.image"),
        (tuning_job(engine=SGLANG, lora={}), "are for vLLM"),
        (tuning_job(engine=SGLANG, tuning={"compareBackends": True}), "are for vLLM"),
        (tuning_job(model={"name": "a"}, serving={"fuseSharedExperts": True}), "is for SGLang"),
        (tuning_job(lora={"ranks": [0]}), "ranks"),
        (tuning_job(pin={"h100": "latest"}), "spec.pin.h100"),
        (tuning_job(parallelism=[{"tensor": 0}]), "tensor"),
        (tuning_job(tuning={"tokens": [0]}), "tokens"),
        (tuning_job(tuning={"effort": "heroic"}), "effort"),
        (tuning_job(tuning={"timeLimit": "soon"}), "timeLimit"),
        (tuning_job(devices=[{"name": "a", "nodeSelector": {"a": "b"}}] * 2), "Duplicate"),
        (tuning_job(pod={"hostNetwork": True}), "unknown field"),
        (tuning_job("n" * 64), "63 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_api_server_refuses_a_bad_job(cluster, job, message):
    with pytest.raises(CommandError, match=message):
        cluster.kubectl.apply(job, "--dry-run=server")


@pytest.mark.parametrize("values", [{"s3": {"buckett": "x"}}, {"s3": {"bucket": "s3://x"}}])
def test_bad_values_are_refused(cluster, values):
    with pytest.raises(CommandError, match="bucket"):
        render(cluster, values)


def test_s3_settings_reach_the_controller_alone(cluster):
    s3 = {"bucket": "tuned", "prefix": "$(A)", "region": "eu-west-1", "existingSecret": "keys"}
    identity = {"eks.amazonaws.com/role-arn": "arn"}
    objects = render(cluster, {"s3": s3, "operator": {"serviceAccount": {"annotations": identity}}})
    (controller,) = objects["Deployment", "m-moetune"]["spec"]["template"]["spec"]["containers"]
    text = controller["env"][0]["value"]
    settings = Settings.model_validate_json(text)
    assert "$" not in text
    assert (settings.s3.prefix, settings.s3.region) == ("$(A)", "eu-west-1")
    assert settings.replay_config_map == ""
    assert controller["envFrom"] == [{"secretRef": {"name": "keys"}}]
    assert objects["ServiceAccount", "m-moetune"]["metadata"]["annotations"] == identity
    assert "envFrom" not in json.dumps(objects["Deployment", "m-moetune-webhook"])


@pytest.mark.parametrize(
    ("tuner", "image"),
    [
        ({"image": {"repository": "host:1/a/t", "tag": "2@sha256:0"}}, "host:1/a/moetune-plugin:2"),
        ({"image": {"tag": 3}}, "moetune-plugin:3"),
        ({"pluginImage": "own@sha256:0"}, "own@sha256:0"),
    ],
)
def test_the_plugins_image_lies_beside_the_tuners(cluster, tuner, image):
    pod = render(cluster, {"tuner": tuner})["Deployment", "m-moetune"]["spec"]["template"]["spec"]
    assert json.loads(pod["containers"][0]["env"][0]["value"])["pluginImage"] == image


def test_the_charts_values_reach_the_pods_that_plan_and_tune(cluster):
    hub = {"endpoint": "https://mirror", "proxy": "http://proxy:1", "caBundle": "PEM"}
    tuner = {"labels": {"queue": "q"}, "priorityClass": {"create": False, "name": "mine"}}
    gpu = {"name": "b200", "nodeSelector": {"pool": "b200"}}
    objects = render(cluster, {"hub": hub, "tuner": tuner, "gpuTypes": [gpu]})
    (controller,) = objects["Deployment", "m-moetune"]["spec"]["template"]["spec"]["containers"]
    given = json.loads(controller["env"][0]["value"])
    settings = Settings.model_validate(given)
    assert given.keys() <= settings.model_dump(by_alias=True).keys()
    assert not any(kind == "PriorityClass" for kind, _ in objects)

    planning, tuning = World(settings, model={"name": "a/b"}), World(settings, nodes={})
    env = {v["name"]: v["value"] for v in planning.pod["containers"][0]["env"]}
    assert (env["HF_ENDPOINT"], env["HTTPS_PROXY"]) == (hub["endpoint"], hub["proxy"])
    assert work_of({"spec": planning.pod}).authorities == "PEM"
    assert (tuning.pod["priorityClassName"], tuning.pod["nodeSelector"]) == (
        "mine",
        {"pool": "b200"},
    )
    assert tuning.job["metadata"]["labels"]["queue"] == "q"


@pytest.mark.parametrize(
    ("values", "flags", "user"),
    [
        ({}, (), 2000),
        ({}, ("--api-versions", "security.openshift.io/v1"), None),
        ({"openShift": True}, (), None),
        ({"openShift": True, "tuner": {"podSecurityContext": {"runAsUser": 7}}}, (), 7),
    ],
)
def test_on_openshift_no_pod_names_a_user_unless_the_admin_does(cluster, values, flags, user):
    objects = render(cluster, values, *flags)
    ours = [
        body["spec"]["template"]["spec"] for key, body in objects.items() if "Deployment" in key
    ]
    controller = objects["Deployment", "m-moetune"]["spec"]["template"]["spec"]["containers"][0]
    settings = Settings.model_validate_json(controller["env"][0]["value"])
    assert not any("runAsUser" in json.dumps(pod["securityContext"]) for pod in ours)
    for pod in (World(settings).pod, World(settings, model={"name": "a/b"}).pod):
        context = pod["securityContext"]
        assert (context.get("runAsUser"), context["runAsNonRoot"]) == (user, True)


def test_each_part_has_few_rights(cluster, user):
    controller, webhook = f"{NAMESPACE}:moetune", f"{NAMESPACE}:moetune-webhook"
    assert may(cluster, controller, "create", "jobs")
    assert not may(cluster, controller, "get", "secrets")
    assert not may(cluster, controller, "escalate", "roles")
    assert not may(cluster, webhook, "get", "configmaps")

    user.apply_manual("gpu")
    pod = user.pod_of("gpu")
    name, here = pod["spec"]["serviceAccountName"], ("-n", user.namespace)
    assert may(cluster, f"{user.namespace}:{name}", "patch", f"configmaps/{name}", *here)
    assert not may(cluster, f"{user.namespace}:{name}", "patch", "configmaps/qwen3-moetune", *here)
    assert "AWS_" not in json.dumps(pod)


@pytest.mark.parametrize(("role", "writes"), [("edit", True), ("view", False)])
def test_only_who_may_run_pods_may_write_a_job(cluster, user, role, writes):
    account = f"{user.namespace}:default"
    user.kubectl(
        "create", "rolebinding", "r", f"--clusterrole={role}", f"--serviceaccount={account}"
    )
    assert may(cluster, account, "list", "mtj", "-n", user.namespace)
    assert may(cluster, account, "create", "mtj", "-n", user.namespace) == writes


@pytest.mark.parametrize("is_on", [True, False])
def test_reading_logs_and_admitting_unlabelled_pods_can_be_turned_off(cluster, is_on):
    values = {"servers": {"readLogs": is_on}, "webhook": {"unlabelledGpuPods": is_on}}
    objects = render(cluster, values)
    controller = objects["Deployment", "m-moetune"]["spec"]["template"]["spec"]["containers"][0]
    assert Settings.model_validate_json(controller["env"][0]["value"]).read_logs == is_on
    assert ("pods/log" in json.dumps(objects["ClusterRole", "m-moetune"])) == is_on
    webhooks = objects["MutatingWebhookConfiguration", "m-moetune-webhook"]["webhooks"]
    assert len(webhooks) == 1 + is_on
