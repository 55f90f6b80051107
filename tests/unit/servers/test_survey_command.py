import json

import pytest
from typer.testing import CliRunner

from hack.paths import ROOT
from moetune import MoetuneError
from moetune_operator._kubectl.commands import app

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
    assert survey(data).split()[9:13] == ["Deployment/qwen3", "vllm", server["model"], "4"]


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
