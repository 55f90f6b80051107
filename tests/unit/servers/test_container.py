"""Reading a server from its container. The forms of real stacks have model-labelled answers."""

import json
import subprocess
from pathlib import Path

import pytest

from moetune._planning.server_args import ServerArgs
from moetune_operator._injection.pod_facts import PodFacts
from moetune_operator._kubectl.survey import in_manifests
from moetune_operator._servers.shell import commands_of
from moetune_operator._servers.shell_state import Budget, Variables
from tests.samples import IMAGE

CASES = json.loads((Path(__file__).parents[2] / "cases" / "servers.json").read_text())
GPU = {"resources": {"limits": {"nvidia.com/gpu": 1}}}
LISTED = "VLLM_USE_DEEP_GEMM"
SECRET = {"valueFrom": {"secretKeyRef": {"name": "hub", "key": "token"}}}


def survey(annotations=None, **container):
    spec = {"containers": [{"name": "main", "image": "mine:1"} | GPU | container]}
    (row,) = in_manifests([{"metadata": {"annotations": annotations}, "spec": spec}])
    return row


def script(text, *args, env=(), **more):
    variables = [{"name": k} | (v if v is SECRET else {"value": v}) for k, v in dict(env).items()]
    return survey(command=["bash", "-c", text], args=list(args), env=variables, **more)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_the_forms_of_real_stacks(case):
    row = survey(**case["container"])
    if "expect" in case:
        assert ({key: row[key] for key in case["expect"]}, row["unknown"]) == (case["expect"], [])
    else:
        assert "dp" in row["unknown"]
        assert [row[field] for field in row["unknown"]] == [None] * len(row["unknown"])


@pytest.mark.parametrize(
    ("text", "tp"),
    [
        ("vllm serve m -tp ${TP:-4}", 4),
        ("vllm serve m -tp ${N:-4}", 2),
        ("vllm serve m ${N:+-tp $N} ${NONE:+-tp 8}", 2),
        ("vllm serve m --tensor-parallel $((N * (N + 1)))", 6),
        ("cd /app && export TP=8 && exec vllm serve m -tp=$TP", 8),
        ('A=(m -tp 2); A+=(--tensor_parallel_size "4"); vllm serve "${A[@]}"', 4),
        ('CMD="vllm serve m"; CMD+=" -tp 4"; $CMD', 4),
        ("numactl -N 0 env A=1 /opt/bin/vllm serve m -tp 4 2>&1 | tee log &\nwait", 4),
        ("vllm serve m >log -tp 4", 4),
        ("sh -o pipefail -ec 'vllm serve m -tp $1' sh 4", 4),
        ("vllm serve m \\\r\n  -tp 4\r\n", 4),
        ("# vllm serve m -tp 8\necho vllm serve m -tp 8; vllm serve --help; vllm serve m", 1),
        ("if x; then vllm serve m -tp 4; else vllm serve m -tp 4 --headless; fi", 4),
        ('if x; then Q="--a"; else Q="--b 1"; fi; eval "vllm serve m $Q -tp 4"', 4),
        ("vllm serve m --port $(pick) --api-key $KEY -tp 4 --host $KEY", 4),
        ("vllm serve m $(more) -tp 4", 4),
        ("(TP=8); TP=2 true; vllm serve m -tp ${TP:-4}", 4),
        ("vllm serve m \\\n  `# four GPUs` \\\n  -tp 4", 4),
        ("cat <<EOF >notes\nvllm serve m -tp 8\nEOF\nvllm serve m -tp 4", 4),
        ("source /etc/profile.d/a.sh; . /venv/bin/activate; vllm serve m -tp 4 $MORE_ARGS", 4),
        (". /config/env.sh; vllm serve m -tp 4 $MORE_ARGS", None),
        ('A="-tp 4"; eval "vllm serve m \\\n  ${A} \\\n  $MORE_ARGS \\\n  $@"', 4),
        ("vllm serve m -tp 4 $(more)", None),
        ("vllm serve m -tp 4 --enforce-eager $KEY", None),
        ("vllm serve m -tp $KEY", None),
        ("vllm serve m -tp $FROM_THE_IMAGE", None),
        ("TP=$(nvidia-smi -L | wc -l); vllm serve m -tp $TP", None),
        ("TP=2; [ -e /big ] && TP=4; vllm serve m -tp $TP", None),
        ("TP=2; case $X in a) TP=4;; esac; vllm serve m -tp $TP", None),
        ("TP=2; more() { TP=4; }; more; vllm serve m -tp $TP", 4),
        ('s() { vllm serve m "$@"; }; s -tp 8 --enable-lora', 8),
        ('set -- -tp 2 -tp 8; shift 2; vllm serve m "$@"', 8),
        ("TP=2; let TP*=4; vllm serve m -tp $TP", None),
        ("TP=2; . /env.sh; vllm serve m -tp $TP", None),
        ("N=8 M=$N\nvllm serve m -tp $N", None),
        ("for TP in 2 4; do vllm serve m -tp $TP; done", None),
        (". /env.sh; vllm serve m -tp ${TP:-2}", None),
        ("vllm serve m --config more.yaml", None),
        ("vllm serve m -tp 4 'open", None),
        ("a|" * 5000 + "vllm serve m", None),
        ("A=$N$N; " + "A=$A$A$A$A; " * 30 + "vllm serve m", None),
    ],
    ids=lambda value: str(value)[:60],
)
def test_a_script_is_followed_as_far_as_it_can_be_known(text, tp):
    row = script(text, env={"N": "2", "KEY": SECRET})
    assert (row["tp"], "tp" in row["unknown"]) == (tp, tp is None)


@pytest.mark.parametrize(
    "line",
    [
        '"$*" "$@" $@',
        '${E:-"p q"}$A ${A:+-x $B}',
        '"${Z[@]}"x ${Z[*]}',
        'a\\ b "c \\" $B" \'$A\' ""',
    ],
)
def test_words_are_those_that_bash_makes(line):
    text = f'A=a; B="b c"; E=; Z=(y "z z"); printf "%s\\n" {line}'
    command = ["bash", "-c", text, "bash", "p", "q r"]
    (found,) = commands_of(command, Variables.of({}, is_open=False), Budget())
    assert list(found.words[2:]) == subprocess.check_output(command, text=True).splitlines()


def test_with_env_from_an_unset_variable_may_hold_anything():
    text = "vllm serve m -tp 2 $EXTRA_ARGS"
    assert script(text)["tp"] == 2
    assert script(text, envFrom=[{"configMapRef": {"name": "a"}}])["tp"] is None


def test_nothing_is_executed(tmp_path):
    script(f"touch {tmp_path}/a; vllm serve $(touch {tmp_path}/b) `touch {tmp_path}/c`")
    assert list(tmp_path.iterdir()) == []


def test_only_listed_flags_and_variables_are_kept():
    line = (
        "export VLLM_USE_DEEP_GEMM=0 VLLM_API_KEY=hunter2; vllm serve --api-key hunter2 hunter2 "
        "--hf-token=hunter2 --model acme/moe --revision 'a?hunter2' --hf-overrides "
        '\'{"token": "hunter2"}\' -sc \'{"method": "mtp", "model": "?hunter2"}\' --dtype a=hunter2'
    )
    env = [{"name": "HF_TOKEN", "value": "hunter2"}]
    env += [{"name": "HF_ENDPOINT", "value": "https://me:hunter2@mirror"}]
    container = {"name": "main", "image": IMAGE, "command": ["sh", "-c", line], "env": env}
    row = survey(**container)
    assert (row["model"], row["args"]) == ("acme/moe", ["--speculative-config.method=mtp"])
    assert row["variables"] == {"VLLM_USE_DEEP_GEMM": "0"}
    assert "hunter2" not in repr(PodFacts.of({"containers": [container]})) + repr(row)


def test_annotations_tell_what_the_container_does_not():
    notes = {"moetune.dev/args": "/mnt/models --tensor-parallel-size 8"}
    row = survey(notes | {"moetune.dev/model": "acme/moe"}, command=["/start.sh"])
    assert (row["engine"], row["model"], row["tp"], row["unknown"]) == ("vllm", "acme/moe", 8, [])


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_the_annotation_may_have_continued_lines(ending):
    row = survey({"moetune.dev/args": f"vllm serve \\{ending}acme/moe \\{ending}-tp 8"})
    assert (row["model"], row["tp"]) == ("acme/moe", 8)


def test_only_the_engines_own_image_is_known_to_take_its_arguments_as_they_are():
    args = ["--model", "acme/moe", "--tensor-parallel-size", 2]
    assert (survey(image=IMAGE, args=args)["tp"], survey(args=args)["tp"]) == (2, None)


def test_workers_take_their_leaders_arguments():
    def template(line):
        return {"spec": {"containers": [{"name": "c", "command": ["sh", "-c", line]}]}}

    leader = template("vllm serve m -dp $((LWS_GROUP_SIZE * 8))")
    group = {"size": 2, "leaderTemplate": leader, "workerTemplate": template("ray start")}
    ray = {"headGroupSpec": {"template": template("vllm serve m -dp 4")}}
    ray["workerGroupSpecs"] = [{"template": template("$KUBERAY_GEN_RAY_START_CMD")}]
    objects = [{"spec": {"leaderWorkerTemplate": group}}, {"spec": ray}, template("redis-server")]
    rows = in_manifests([{"kind": "List", "items": objects}])
    assert [row["dp"] for row in rows] == [16, 16, 4, 4]


@pytest.mark.parametrize(
    ("model", "source"),
    [
        ("acme/moe", {"name": "acme/moe"}),
        ("/models/a/", {"claim": {"name": "weights", "path": "team/a", "reuseTuned": False}}),
        ("/models/../etc", None),
        ("/scratch/a", None),
        ("s3://bucket/a", None),
    ],
)
def test_where_the_model_is_read(model, source):
    mounts = [{"name": "w", "mountPath": "/models", "subPath": "team"}]
    mounts += [{"name": "s", "mountPath": "/scratch"}]
    container = {"name": "main", "command": ["vllm", "serve", model], "volumeMounts": mounts}
    volumes = [{"name": "w", "persistentVolumeClaim": {"claimName": "weights"}}, {"name": "s"}]
    found = PodFacts.of({"containers": [container], "volumes": volumes}).serving.model
    assert (found and found.manifest()) == source


@pytest.mark.parametrize(
    ("endpoint", "kept"),
    [
        ("https://mirror.example:8443/", "https://mirror.example:8443"),
        ("https://mirror.example/t/hunter2/hub", None),
        ("https://mirror.example?token=hunter2", None),
        ("https://hunter2@mirror.example", None),
    ],
)
def test_a_hubs_address_and_its_token_are_kept_only_if_the_address_is_a_bare_host(endpoint, kept):
    env = [{"name": "HF_ENDPOINT", "value": endpoint}, {"name": "HF_TOKEN"} | SECRET]
    pod = PodFacts.of({"containers": [{"name": "c", "image": IMAGE, "args": ["a/b"], "env": env}]})
    model = pod.serving.model.manifest()
    assert (model.get("hub", {}).get("endpoint"), "tokenSecretRef" in model) == (kept, bool(kept))
    assert "hunter2" not in repr(pod)


@pytest.mark.parametrize(
    ("before", "more", "is_same"),
    [
        ("export OTHER=1;", {"env": [{"name": "HF_TOKEN"} | SECRET]}, True),
        (f"export {LISTED}=1;", {}, False),
        (f"{LISTED}=1", {}, False),
        (f"env {LISTED}=1", {}, False),
        (f"[ -e /a ] && export {LISTED}=1;", {}, False),
        (f"export {LISTED}=$(cat /a);", {}, False),
        ("set -a; . /unseen;", {}, False),
        ("", {"env": [{"name": LISTED} | SECRET]}, False),
        ("", {"envFrom": [{"configMapRef": {"name": "unseen"}}]}, False),
    ],
)
def test_any_way_of_setting_a_variable_differs_from_what_was_verified(before, more, is_same):
    def set_up(before, **more):
        container = {"name": "c", "command": ["sh", "-c", f"{before} vllm serve a/b"]} | more
        return PodFacts.of({"containers": [container]}).serving.set_up

    assert set_up("") is not None
    assert (set_up(before, **more) == set_up("")) == is_same


@pytest.mark.parametrize("line", ["$A $A $A", '"${B[@]}"', "$C"])
def test_words_that_would_take_long_to_read_never_reach_the_parser(monkeypatch, line):
    monkeypatch.setattr(ServerArgs, "parse", None)
    env = {"A": "-x " * 50_000}
    assert script(f'B=($A); C="$A"; vllm serve m {line}', env=env)["tp"] is None


def test_a_config_file_may_hide_lora_also_in_a_script_that_cannot_be_read():
    container = {"name": "c", "command": ["sh", "-c", "$(hook); vllm serve a/b --config /a.yaml"]}
    assert PodFacts.of({"containers": [container]}).serving.server.may_hide_lora
