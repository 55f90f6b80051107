import pytest

from moetune_operator._injection.inject import inject
from moetune_operator._resource.images import is_listed, same_image
from moetune_operator._resource.status import Mount, MountedFile, Status
from tests.samples import H100_FILE, IMAGE

FOLDER = "/etc/moetune/vllm"

FILES = [MountedFile(name=H100_FILE, key="h100.json")]
STATUS = Status(
    config_map="qwen3-moetune", mounts=[Mount(images=[IMAGE, "mirror/v:1"], files=FILES)]
)
VARIABLE = {"name": "VLLM_TUNED_CONFIG_FOLDER", "value": FOLDER}


def pod(**container):
    return {"containers": [{"name": "vllm", "image": IMAGE} | container]}


def test_only_containers_of_the_tuned_image_get_the_files():
    own = {"env": [{"name": "A", "value": "1"}], "volumeMounts": [{"name": "m", "mountPath": "/m"}]}
    sidecar = {"name": "proxy", "image": "envoy"}
    spec = {
        "containers": [sidecar, *pod(**own)["containers"], {"name": "b", "image": "mirror/v:1"}],
        "volumes": [{"name": "m", "emptyDir": {}}],
    }
    done = inject(spec, "qwen3", STATUS)
    untouched, server, mirrored = done.spec["containers"]
    theirs, ours = done.spec["volumes"]
    mount = {"name": ours["name"], "mountPath": FOLDER, "readOnly": True}
    assert (done.warnings, untouched, theirs) == ([], sidecar, spec["volumes"][0])
    assert server["env"] == [*own["env"], VARIABLE]
    assert server["volumeMounts"] == [*own["volumeMounts"], mount]
    assert (mirrored["env"], mirrored["volumeMounts"]) == ([VARIABLE], [mount])
    assert ours["configMap"] == {
        "name": "qwen3-moetune",
        "optional": True,
        "defaultMode": 0o644,
        "items": [{"key": "h100.json", "path": H100_FILE}],
    }
    assert inject(done.spec, "qwen3", STATUS) == done


@pytest.mark.parametrize(
    ("spec", "status", "why"),
    [
        (pod(), None, "there is no MoeTuningJob qwen3"),
        (pod(), Status(), "has no files yet"),
        (pod(), Status(config_map="c", mounts=[Mount(images=[IMAGE], files=[])]), "nothing beat"),
        (pod(image="vllm/vllm-openai:v0.26.0"), STATUS, "no container has an image"),
        (pod(args=["--all2all-backend=deepep_low_latency"]), STATUS, "batched kernel"),
        (pod(args=["--all2all-backend", "mooncake_ep"]), STATUS, "batched kernel"),
        (pod(args=["--all2all-backend", "alltoall_batched"]), STATUS, "batched kernel"),
        (pod(args=["--enable-lora"]), STATUS, "LoRA"),
        (pod(args=["--enable-tower-connector-lora"]), STATUS, "LoRA"),
        ({"containers": pod(args=["--enable-lora"])["containers"] * 400}, STATUS, "32 containers"),
        (pod(args=["x" * 2**18]), STATUS, "over 256 KiB"),
        (pod() | {"volumes": [{"name": "v"}] * 257}, STATUS, "256 volumes"),
        (pod(volumeDevices=[{"name": "d", "devicePath": FOLDER}]), STATUS, "mount of its own"),
        (pod(command=["sh", "-c", "vllm serve m --enable_lora -tp 2"]), STATUS, "LoRA"),
        (pod(env=[{"name": "FLAGS", "value": "--enable-lora"}]), STATUS, "LoRA"),
        (pod(env=[VARIABLE | {"value": "/mine"}]), STATUS, "sets VLLM_TUNED_CONFIG_FOLDER itself"),
        (pod(volumeMounts=[{"name": "m", "mountPath": FOLDER + "/"}]), STATUS, "mount of its own"),
        (
            pod(volumeMounts=[{"name": "m", "mountPath": "/etc/moetune"}]),
            STATUS,
            "mount of its own",
        ),
    ],
)
def test_it_warns_when_it_mounts_nothing(spec, status, why):
    done = inject(spec, "qwen3", status)
    (warning,) = done.warnings
    assert why in warning
    assert done.spec == spec


@pytest.mark.parametrize(("spare", "gets_files"), [(0, True), (-1, False)])
def test_our_annotation_never_takes_a_pod_past_the_limit_of_kubernetes(spare, gets_files):
    ours = len("moetune.dev/files" + "h100.json=")
    annotations = {"a": "é" + "x" * (2**18 - 3 - ours - spare)}
    done = inject(pod(), "qwen3", STATUS, annotations)
    assert (bool(done.files), "annotations" in "".join(done.warnings)) == (
        gets_files,
        not gets_files,
    )


def test_a_variable_that_a_source_may_set_is_not_overridden():
    own = {"secretRef": {"name": "mine"}}
    done = inject(pod(envFrom=[own]), "qwen3", STATUS)
    (container,) = done.spec["containers"]
    ours = {"configMapRef": {"name": "qwen3-moetune.env", "optional": True}}
    assert (container["envFrom"], "env" in container) == ([ours, own], False)
    assert inject(done.spec, "qwen3", STATUS) == done


def test_a_copied_pod_with_another_image_loses_the_files():
    copied = {"metadata": {}}
    inject(pod(), "qwen3", STATUS).apply_to(copied)
    copied["spec"]["containers"][0]["image"] = "vllm:9"
    inject(copied["spec"], "qwen3", STATUS).apply_to(copied)
    assert copied == {"metadata": {"annotations": {}}, "spec": pod(image="vllm:9")}


def test_turning_lora_off_is_not_turning_it_on():
    assert inject(pod(args=["--no-enable-lora"]), "qwen3", STATUS).warnings == []


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("vllm/x:1", "docker.io/vllm/x:1", True),
        ("x", "docker.io/library/x:latest", True),
        ("host:5000/x", "host:5000/x:latest", True),
        ("x:1", "x:1@sha256:a", True),
        ("x@sha256:a", "mirror/x:1@sha256:a", True),
        ("x:1@sha256:a", "x:1@sha256:b", False),
        ("x@sha256:a", "x", False),
        ("x:1", "x:2", False),
        ("x:1", "ghcr.io/x:1", False),
    ],
)
def test_image_names(first, second, same):
    assert same_image(first, second) == same_image(second, first) == same


@pytest.mark.parametrize(
    ("image", "pattern", "listed"),
    [
        ("docker.io/vllm/x:1", "vllm/x", True),
        ("vllm/x@sha256:a", "vllm/x", True),
        ("host:5000/ml/x:v0.3", "host:5000/ml/*:v0.*", True),
        ("x:1@sha256:a", "x@sha256:a", True),
        ("vllm/x:1@sha256:a", "vllm/x:1", False),
        ("y@sha256:a", "x@sha256:a", False),
        ("vllm/x-other:1", "vllm/x", False),
        ("other.example/vllm/x:1", "vllm/x", False),
        ("vllm/x", "vllm/x:1", False),
    ],
)
def test_the_trusted_list(image, pattern, listed):
    assert is_listed(image, [pattern]) == listed
