"""Whatever a server's script, log or manifest holds, it is read or refused, in bounded memory."""

import json

from hypothesis import given
from hypothesis import strategies as st

from moetune_operator._kubectl.survey import in_manifests
from moetune_operator._servers.log_facts import LogFacts
from tests.fuzzing import bounded_memory, mutations, seeded, value_or_clear_error
from tests.samples import H100_FILE, server_log
from tests.tenant import workload
from tests.world import World

PIECES = st.sampled_from(
    [
        *("vllm serve ", "sglang serve ", "acme/moe ", "-tp ", "--tp ", "-ep ", "-sc ", "2 ", "0 "),
        *("--hf-overrides ", "--dtype ", "--moe-backend ", "--max-loras ", "--enable-lora ", "{}"),
        *("A=", "A+=", "A[1]=", "$A", "${A:-", "${A[@]}", "$((", "$(", "$@", "export ", "unset "),
        *("eval ", "exec ", "sh -c ", "if ", "then ", "else ", "fi", "for A in ", "do ", "done"),
        *("case ", " in ", ";;", "esac", "f() { ", "<<", "[ ", " ]", "&&", "||", "\\\n", "A", "-"),
        *"(){};&|>'\"`\n =/*!#\\\ud800\ue000\ue001\ue002",
    ]
)
SCRIPTS = st.lists(PIECES, max_size=16).map("".join)
LOG = server_log(H100_FILE)


def deployment(script):
    body = workload()
    body["spec"]["template"]["spec"]["containers"][0]["command"] = ["sh", "-c", script]
    return body


@seeded
@given(SCRIPTS, SCRIPTS)
def test_any_script_gives_a_job_a_status(before, after):
    body = deployment(f"{before}\nvllm serve acme/moe {after}")
    with bounded_memory():
        (row,) = in_manifests([body])
        world = World(workload=body, model=None, engine=None, workloadRef={"name": "server"})
    assert world.condition("Ready")[1] in ("Planning", "ServerUnknown", "WorkloadUnusable")
    json.dumps([row, world.status.manifest()], ensure_ascii=False).encode()


@seeded
@given(st.integers(0, len(LOG)), st.integers(0, 200), SCRIPTS)
def test_any_log_gives_a_few_facts(at, removed, added):
    with bounded_memory():
        assert len(repr(LogFacts.of(LOG[:at] + added + LOG[at + removed :]))) < 2000


@seeded
@given(mutations(deployment("vllm serve acme/moe -tp 2")))
def test_any_manifest_is_surveyed_or_refused(manifest):
    with value_or_clear_error():
        json.dumps(in_manifests([manifest]))
