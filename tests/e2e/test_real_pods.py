"""A real kubelet runs the images that `make prepare` built from the Dockerfiles. No GPU is used."""

import json
import os
import sys

import pytest

from hack import sandbox
from hack.kubectl import Kubectl
from hack.paths import CHART, CLUSTER, SANDBOX, prepared
from hack.processes import OFFLINE, wait_for
from moetune._formats.sglang import ENGINE
from moetune_operator._injection.inject import inject
from moetune_operator._injection.mounts import add_mount
from moetune_operator._resource.status import Mount, MountedFile, MountedPlugin, Status
from tests.samples import H100_FILE, H100_RECORDING, QWEN, server_log, tuning_job
from tests.tenant import Tenant, serving_pod

SKIP_REASON = sandbox.skip_reason()
pytestmark = pytest.mark.skipif(SKIP_REASON is not None, reason=f"No real kubelet: {SKIP_REASON}")

NEW_ENGINE, OLD_ENGINE = sandbox.ENGINES
ENDED = ("Succeeded", "Failed")
MINIO = "10.88.0.1:9000"  # the bridge in the sandbox's own network namespace
KEYS = {"AWS_ACCESS_KEY_ID": "moetune", "AWS_SECRET_ACCESS_KEY": "only-for-this-test"}
S3 = f"import boto3; s3 = boto3.client('s3', endpoint_url='http://{MINIO}');"
SERVER = """
import importlib.metadata as m, json, os, pathlib, platform
folder = pathlib.Path(os.environ["VLLM_TUNED_CONFIG_FOLDER"])
print(json.dumps({
    "files": {path.name: path.read_text() for path in folder.glob("E=*")},
    "python": platform.python_version(),
    "packages": {d.name.lower(): d.version for d in m.distributions()},
}))
"""
FINDS_PLUGIN = """
import importlib.metadata, os
(point,) = importlib.metadata.entry_points(group="vllm.general_plugins")
print(point.name, point.load().__name__, os.environ["PYTHONPATH"])
"""


@pytest.fixture(scope="module")
def kubectl():
    prepared(SANDBOX)
    state = SANDBOX / "state"
    if state.exists():  # left by a run that was killed
        sandbox.call("down")
    root = {"MINIO_ROOT_USER": "moetune", "MINIO_ROOT_PASSWORD": KEYS["AWS_SECRET_ACCESS_KEY"]}
    env = {"PATH": os.environ["PATH"], "HOME": str(state)} | sandbox.ENV | OFFLINE | KEYS | root
    kubectl = Kubectl(env, prefix=[sandbox.SCRIPT, "run"])
    try:
        sandbox.call("up")
        ours = sandbox.OPERATOR_IMAGE, sandbox.TUNER_IMAGE, sandbox.PLUGIN_IMAGE
        for image in (*ours, *sandbox.ENGINES):
            sandbox.call("load", image)
        minio = f'setsid "$0" server "$1" --address {MINIO} >"$1.log" 2>&1 &'
        kubectl.run("sh", "-c", minio, CLUSTER / "bin" / "minio", state / "minio")
        install(kubectl)
        kubectl.run(sys.executable, "-c", S3 + "s3.create_bucket(Bucket='moetune')")
        yield kubectl
    finally:
        sandbox.call("down")


def install(kubectl):
    system = Tenant(kubectl, "moetune-system")
    system.kubectl(
        "create", "secret", "generic", "s3", *(f"--from-literal={k}={v}" for k, v in KEYS.items())
    )
    images = {"operator": sandbox.OPERATOR_IMAGE, "tuner": sandbox.TUNER_IMAGE}
    values = {
        part: {"image": dict(zip(["repository", "tag"], image.split(":"), strict=True))}
        for part, image in images.items()
    }
    values["tuner"]["resources"] = {"requests": {"cpu": "500m", "memory": "1Gi"}}
    values["s3"] = {"bucket": "moetune", "endpoint": f"http://{MINIO}", "existingSecret": "s3"}
    values["trials"] = {"replayConfigMap": "recordings"}
    command = ("helm", "install", "moetune", CHART, "-n", system.namespace, "--wait", "-f", "-")
    kubectl.run(*command, "--timeout=2m", stdin=json.dumps(values))


@pytest.mark.parametrize(
    ("image", "python", "packages"),
    [(NEW_ENGINE, "3.14", (None, None)), (OLD_ENGINE, "3.12", ("2.35.0", "1.10.18"))],
    ids=["python3.14-without-ray", "python3.12-with-old-packages"],
)
def test_from_helm_install_to_a_pod_that_reads_the_file(kubectl, image, python, packages):
    user = Tenant(kubectl, "python" + python.replace(".", "-"))
    recording = f"--from-file=nvidia-h100-80gb-hbm3.json.gz={H100_RECORDING}"
    user.kubectl("create", "configmap", "recordings", recording)
    user.apply(tuning_job(model=user.add_model(QWEN), engine={"image": image}))
    (device,) = user.wait_until("Ready", seconds=240)["devices"]
    assert "speed-up" in user.kubectl("logs", f"job/{device['job']}")

    key = device["address"].removeprefix("s3://moetune/") + H100_FILE
    read = f"print(s3.get_object(Bucket='moetune', Key={key!r})['Body'].read().decode(), end='')"
    stored = kubectl.run(sys.executable, "-c", S3 + read).stdout
    assert json.loads(stored)["4096"]["BLOCK_SIZE_N"] == 256

    # The webhook learns of a status through its own watch, so a little later than we may.
    pod = serving_pod(image, command=["python3", "-c", SERVER])
    wait_for("the webhook", lambda: "moetune.dev/files" in str(user.admit(pod)[0]["metadata"]))
    user.apply(pod)
    wait_for("the server", lambda: user.get("pod", "server")["status"]["phase"] in ENDED)
    seen = json.loads(user.kubectl("logs", "server"))
    assert seen["files"] == {H100_FILE: stored}
    assert seen["python"].startswith(python)
    assert (seen["packages"].get("ray"), seen["packages"].get("pydantic")) == packages
    assert "moetune" not in seen["packages"]

    assert_a_servers_log_confirms_its_file(user, image)

    user.kubectl("delete", "mtj", "qwen3")
    wait_for("its pods to go", lambda: not user.items("pods", "-l", "moetune.dev/owner"))
    assert kubectl.run(sys.executable, "-c", S3 + read).stdout == stored


def assert_a_servers_log_confirms_its_file(user, image):
    env = [{"name": "LOG", "value": server_log(H100_FILE)}]
    pod = serving_pod(image, command=["sh", "-c", 'echo "$LOG"; exec sleep 600'], env=env)
    pod["metadata"]["name"], pod["spec"]["terminationGracePeriodSeconds"] = "logs", 0
    user.apply(pod)
    user.wait(lambda status: [each["state"] for each in status.get("servers", ())] == ["Confirmed"])


def test_an_sglang_server_sees_our_files_over_its_own(kubectl):
    user = Tenant(kubectl, "sglang")
    own = f"sglang/{ENGINE.package_folder}/configs/triton_3_6_0"
    package = {"init": "sglang/__init__.py", "a": f"{own}/a.json", "b": f"{own}/b [1, 2].json"}
    user.kubectl("create", "configmap", "package", *(f"--from-literal={k}=own" for k in package))
    user.kubectl("create", "configmap", "files", "--from-literal=b=tuned")
    file = MountedFile(name="configs/triton_3_6_0/b [1, 2].json", key="b")
    status = Status(
        config_map="files", mounts=[Mount(images=[NEW_ENGINE], files=[file], engine="sglang")]
    )
    pod = serving_pod(
        NEW_ENGINE,
        job=None,
        command=["sh", "-c", 'cat "$SGLANG_MOE_CONFIG_DIR"/configs/*/*'],
        env=[{"name": "PYTHONPATH", "value": "/src"}],
        volumeMounts=[{"name": "src", "mountPath": "/src"}],
    )
    items = [{"key": key, "path": path} for key, path in package.items()]
    pod["spec"]["volumes"] = [{"name": "src", "configMap": {"name": "package", "items": items}}]
    inject(pod["spec"], "qwen3", status).apply_to(pod)
    user.apply(pod)
    wait_for("the server", lambda: user.get("pod", "server")["status"]["phase"] in ENDED, 120)
    assert user.kubectl("logs", "server", "-c", "vllm") == "own" + "tuned"


def test_a_servers_python_finds_the_plugin_and_keeps_its_own_path(kubectl):
    user = Tenant(kubectl, "plugin")
    user.kubectl("create", "configmap", "files", "--from-literal=a.decode.json={}")
    plugin = MountedPlugin(
        image=sandbox.PLUGIN_IMAGE,
        pull_policy="IfNotPresent",
        site_packages="/opt/python/lib/python3.12/site-packages",
    )
    files = [MountedFile(name="moetune-decode,a.json", key="a.decode.json")]
    pod = serving_pod(OLD_ENGINE, job=None, command=["python3", "-c", FINDS_PLUGIN])
    (server,) = pod["spec"]["containers"]
    server["securityContext"]["readOnlyRootFilesystem"] = True
    add_mount(pod["spec"], server, Mount(images=[OLD_ENGINE], files=files, plugin=plugin), "files")
    user.apply(pod)
    wait_for("the server", lambda: user.get("pod", "server")["status"]["phase"] in ENDED, 120)
    assert user.kubectl("logs", "server", "-c", "vllm") == "moetune register /image/own\n"


@pytest.mark.parametrize(
    ("name", "image", "memory", "message"),
    [
        ("no-python", "localhost/busybox:1", "1Gi", "has no python3, and so no engine"),
        ("no-image", "localhost/absent:1", "1Gi", "localhost/absent:1 cannot be pulled"),
        ("no-memory", NEW_ENGINE, "24Mi", "The pod ran out of memory"),
    ],
)
def test_what_the_kubelet_finds_wrong_is_named(kubectl, name, image, memory, message):
    user = Tenant(kubectl, name)
    pod = {"resources": {"limits": {"memory": memory}}}
    user.apply(tuning_job(engine={"image": image}, pod=pod))
    assert message in user.wait_until("Stalled", seconds=240)["message"]
    user.kubectl("delete", "mtj", "qwen3")


def test_an_upgrade_keeps_the_webhooks_certificate(kubectl):
    secret = ("secret", "-n", "moetune-system", "moetune-webhook")
    before = kubectl.get(*secret)["data"]
    kubectl.run("helm", "upgrade", "moetune", CHART, "-n", "moetune-system", "--reuse-values")
    assert kubectl.get(*secret)["data"] == before
