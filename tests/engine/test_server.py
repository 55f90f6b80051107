"""The steps that a verification asks of the engine, as vLLM's own scheduler cuts them."""

import json

import pytest

from hack.paths import ROOT
from moetune._kernel.engine_steps import DECODE_STEPS
from moetune._planning.server_args import ServerArgs
from moetune._tuning.engine_plan import Server, Sizes, plan_engine
from tests.engine.test_one_rank import TINY
from tests.whole_engine import WORKERS

FLAGS = (
    "--kv-cache-dtype fp8 --attention-backend TRITON_ATTN -O1 --enforce-eager "
    "--cpu-offload-gb 1.5 --cpu-offload-params experts"
)


@pytest.fixture(scope="module")
def ran(in_vllm, tmp_path_factory):
    folder, cases = tmp_path_factory.mktemp("server"), {}
    for name, flags, cached_tokens in (("plain", "", 10**6), ("small cache", FLAGS, 200_000)):
        args = ServerArgs.parse("vllm", flags.split())
        server = Server({"config.json": TINY | {"max_position_embeddings": 40960}}, args)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYTHONPATH", str(ROOT))
            plan = plan_engine(server, Sizes(), (), WORKERS.asker, folder / name)
        cases[name] = plan.model, plan.arguments, cached_tokens
    (folder / "cases.json").write_text(json.dumps(cases, default=list))
    return in_vllm("drive_server.py", folder / "cases.json", VLLM_HOST_IP="127.0.0.1")[0]


@pytest.mark.parametrize("batch", [1, 128])
def test_each_timed_decode_step_has_the_whole_batch_and_its_context(ran, batch):
    found = ran["plain"][str(batch)]
    assert found["tokens"] == [batch] * DECODE_STEPS
    assert 2048 < min(found["contexts"]) <= max(found["contexts"]) < 2048 * 1.06


def test_a_prefill_is_one_whole_prompt(ran):
    assert set(ran["plain"]["prefill"]) == set(ran["small cache"]["prefill"]) == {4096}


def test_a_batch_that_the_cache_cannot_hold_gives_no_times_and_spoils_no_other(ran):
    assert (ran["small cache"]["128"], set(ran["small cache"]["64"]["tokens"])) == (None, {64})


def test_the_engine_takes_the_servers_flags_and_only_the_graphs_that_are_needed(ran):
    plain, other = ran["plain"], ran["small cache"]
    assert (other["cache"], other["offloaded"], other["graphs"]) == ("fp8", [1.5, "experts"], [])
    assert plain["graphs"] == [1, 2, 4, 8, 16, 32, 64, 128, 512]
