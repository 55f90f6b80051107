import json

import pytest
import yaml
from typer.testing import CliRunner

from hack.paths import ROOT
from moetune import MoetuneError
from moetune_operator._kubectl.commands import app
from tests.samples import DENSE, QWEN
from tests.tenant import workload

EXAMPLES = "---\n".join(path.read_text() for path in sorted((ROOT / "examples").glob("*.yaml")))


@pytest.fixture
def survey(tmp_path):
    def run(data, *flags):
        (path := tmp_path / "all.yaml").write_bytes(data)
        command = ["survey", "-f", str(path), *flags]
        return CliRunner().invoke(app, command, catch_exceptions=False).stdout

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_manifests_are_read_without_a_cluster(survey, encoding):
    data = f"---\n{EXAMPLES}---\n".replace("\n", "\r\n").encode(encoding)
    (server,) = json.loads(survey(data, "--json"))["servers"]
    assert (server["name"], server["tp"], server["unknown"]) == ("Deployment/qwen3", 4, [])
    (_, line) = survey(data, "--no-read-models").splitlines()
    assert line.split()[:7] == ["Deployment/qwen3", "4", "x", "?", server["model"], "vllm", "4"]


@pytest.mark.parametrize(
    ("data", "why"),
    [
        (b"a: [", "neither JSON nor YAML"),
        (b"kind: Pod\nspec: {containers: [3]}", "Pod has a pod template that is not valid"),
        (b"a: b\n" * 500_000, "2048 KiB at most"),
    ],
    ids=["syntax", "types", "size"],
)
def test_a_bad_manifest_is_named(survey, data, why):
    with pytest.raises(MoetuneError, match=why):
        survey(data)


@pytest.mark.parametrize(
    ("head", "name"), [("kind: Pod\nmetadata: {name: }", "Pod"), ("kind:", "Object")]
)
def test_an_empty_kind_or_name_reads_like_a_missing_one(survey, head, name):
    spec = "spec: {containers: [{name: a, image: vllm/vllm-openai, args: [acme/moe]}]}"
    (server,) = json.loads(survey(f"{head}\n{spec}".encode(), "--json"))["servers"]
    assert server["name"] == name


FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
INT4 = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "exclude_modules": ["mtp*"]}
H100, B200 = "NVIDIA-H100-80GB-HBM3", "NVIDIA-B200"


def manifests(name, *flags, config=QWEN, weights=None, gpu=H100, gpus=1, replicas=1):
    volume = {"name": "model", "configMap": {"name": name}}
    where = {"nvidia.com/gpu.product": gpu} if gpu else None
    body = workload("Deployment", name=name, job=None, volumes=[volume], nodeSelector=where)
    body["spec"]["replicas"] = replicas
    body["spec"]["template"]["spec"]["containers"][0] |= {
        "args": ["/model", *flags],
        "resources": {"limits": {"nvidia.com/gpu": gpus}},
        "volumeMounts": [{"name": "model", "mountPath": "/model"}],
    }
    config = config | ({"quantization_config": weights} if weights else {})
    data = {"config.json": json.dumps(config)}
    model = {"kind": "ConfigMap", "metadata": {"name": name}, "data": data}
    return yaml.safe_dump_all([body, model], explicit_start=True).encode()


@pytest.mark.parametrize(
    ("flags", "how", "verdict"),
    [
        ([], {}, "Could gain from the plugin."),
        ([], {"weights": FP8}, "Could gain from files and the plugin."),
        (["-q", "fp8_per_channel"], {}, "Could gain from the plugin and a flag."),
        (["--moe-backend=flashinfer_cutlass"], {}, "Could gain from the plugin."),
        ([], {"gpu": B200}, "Could gain from the plugin and a flag."),
        (["--enable-lora"], {}, "Could gain from files."),
        (["--moe-backend=marlin"], {}, "No gain: It has --moe-backend=marlin"),
        ([], {"weights": INT4}, "No gain: moetune has nothing faster than Humming for 4-bit"),
        ([], {"weights": FP8, "gpu": "NVIDIA-A100"}, "No gain: Its backend, Marlin, reads no"),
        (["-ep", "-dp", "2", "--all2all-backend=deepep_low_latency"], {}, "No gain: It uses"),
        ([], {"config": QWEN | {"num_nextn_predict_layers": 1}, "weights": NVFP4}, "No gain: "),
        ([], {"config": DENSE}, "No gain: "),
        ([], {"gpu": None}, "Unknown: Its GPU type is not named. Give --device-name."),
        (["--config=/etc/vllm.yaml"], {}, "Unknown: The server's arguments cannot be told"),
    ],
)
def test_each_server_gets_one_verdict(survey, flags, how, verdict):
    (server,) = json.loads(survey(manifests("a", *flags, **how), "--json"))["servers"]
    assert server["verdict"].startswith(verdict)
    assert not [advice for advice in ("spec.", "--quantization") if advice in server["verdict"]]


def test_device_name_counts_only_where_no_gpu_is_named(survey):
    data = manifests("a", gpu=None) + manifests("b", gpu=B200)
    servers = json.loads(survey(data, "--json", "--device-name=NVIDIA L40S"))["servers"]
    assert [each["helps"] for each in servers] == [
        ["files", "the plugin"],
        ["the plugin", "a flag"],
    ]
    with pytest.raises(MoetuneError, match="--device-name must name one of"):
        survey(data, "--device-name=Voodoo")


def test_the_table_fits_120_columns_and_has_the_most_gpus_first(survey):
    long = manifests("long-" * 12, weights=INT4, gpus=2, replicas=3)
    data = manifests("small") + long + manifests("large", "-tp=4", gpus=4, replicas=8)
    lines = survey(data).splitlines()
    assert max(map(len, lines)) <= 120
    counts = [line.split()[1:4] for line in lines if line.startswith("Deployment/")]
    assert counts == [[gpus, "x", "H100"] for gpus in ("32", "6", "1")]
    assert "E=128 N=192" in survey(data, "-o", "wide")


def test_a_group_counts_its_leaders_and_its_workers_gpus(survey):
    (body, _) = yaml.safe_load_all(manifests("a", gpus=8))
    group = {"size": 3} | dict.fromkeys(
        ["leaderTemplate", "workerTemplate"], body["spec"]["template"]
    )
    spec = {"replicas": 2, "leaderWorkerTemplate": group}
    data = json.dumps({"kind": "LeaderWorkerSet", "spec": spec}).encode()
    assert [each["gpus"] for each in json.loads(survey(data, "--json"))["servers"]] == [16, 32]


def test_a_repository_is_read_whole_apart_from_what_is_no_manifest(tmp_path):
    for name, data in {
        "a/B.YML": manifests("b"),
        "t.yaml": b"{{ x",
        ".git/c.yaml": manifests("c"),
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    done = CliRunner().invoke(app, ["survey", "-f", str(tmp_path), "--json"])
    assert [each["name"] for each in json.loads(done.stdout)["servers"]] == ["Deployment/b"]
    assert "t.yaml is neither JSON nor YAML" in done.stderr
