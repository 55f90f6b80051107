"""SGLang, LoRA, backends and export, through the real API server, webhook and bucket."""

import json

from hack.processes import wait_for
from tests.cluster.player import mounted
from tests.samples import FAST, H100_FILE, SGLANG
from tests.tenant import serving_pod


def admitted(user, pod):
    def with_files():
        spec = user.admit(pod)[0]["spec"]
        return "env" in spec["containers"][0] and spec

    return wait_for("the webhook to know the job", with_files)


def test_an_sglang_pod_with_its_init_container_passes_the_restricted_level(user):
    user.tuned(engine=SGLANG, tuning={"candidate": json.dumps({"8": FAST.settings()})})
    path = f"configs/triton_3_6_0/{H100_FILE}"
    assert mounted(user.status()) == [path]
    assert any(key.endswith(path) for key in user.bucket())
    spec = admitted(user, serving_pod(SGLANG["image"]))
    assert [each["image"] for each in spec["initContainers"]] == [SGLANG["image"]]
    assert spec["containers"][0]["env"][0]["name"] == "SGLANG_MOE_CONFIG_DIR"


def test_lora_and_backends_reach_the_status_and_the_right_pods(user):
    user.tuned(lora={"maxLoras": 8}, tuning={"compareBackends": True})
    device = user.device()
    assert device["recommendedFlag"] == "--moe-backend cutlass"
    assert device["lora"] == [{"maxLoras": 8, "rank": 16, "mean": 1.2, "withPlugin": 1.5}]
    pod = serving_pod(args=["--enable-lora", "--max-loras=8"])
    anywhere = json.loads(json.dumps(pod))
    (mount,) = user.status()["mounts"]
    pod["spec"]["nodeSelector"] = mount["lora"]["nodeSelectors"][0]
    spec = admitted(user, pod)
    assert spec["containers"][0]["args"] == ["--enable-lora", "--max-loras=8"]
    assert len(spec["volumes"][-1]["configMap"]["items"]) == 5
    assert "may land on a GPU type" in user.admit(anywhere)[1]


def test_export_from_a_config_map_and_from_the_bucket(cluster, user, moetune, tmp_path):
    run = user.tuned()
    access = cluster.minio.credentials | {"AWS_ENDPOINT_URL": cluster.minio.endpoint}
    access["KUBECONFIG"] = cluster.kubectl.env["KUBECONFIG"]

    def export(source, folder):
        how = ("--to", "vllm", "--dir", folder, "-n", user.namespace, "--force")
        return moetune("export", source, *how, **access)

    for folder, source in {"a": "configmap/qwen3-moetune", "b": user.device()["address"]}.items():
        done = export(source, folder)
        assert done.returncode == 0, done.stderr
        assert (tmp_path / folder / H100_FILE).read_text() == run.files()[H100_FILE]
    assert export("cm/absent", "c").stderr.startswith("moetune: There is no ConfigMap absent")
