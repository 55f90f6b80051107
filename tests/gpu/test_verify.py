"""The whole engine on a real GPU: one rank of each kind of layout, with and without our set-up."""

import json

import pytest

from tests.gpu.engine import OFFLINE_ENGINE, REST_OF_MODEL
from tests.samples import QWEN_FP8, write_json

QUICK_START = {"attention_backend": "TRITON_ATTN", "compilation_config": {"mode": 0}}
QUICK_START |= {"gpu_memory_utilization": 0.2, "kv_cache_memory_bytes": 2**28}


@pytest.mark.parametrize("layout", ["-tp 4", "-tp 2 -dp 2 -ep"], ids=["tp", "dp-ep"])
def test_one_rank_gives_the_same_outputs_with_our_set_up(tmp_path, moetune, layout):
    model = write_json(tmp_path / "model" / "config.json", QWEN_FP8 | REST_OF_MODEL).parent
    server = ["--server-args", f"{model} {layout} --moe-backend triton"]
    more = ["--tokens=1,4,16,64,512,1024", "--effort=quick", "--out", tmp_path / "tuned"]
    tuned = moetune("tune", *server, *more, **OFFLINE_ENGINE)
    assert tuned.returncode == 0, tuned.stderr

    more = ["--engine-args", write_json(tmp_path / "more.json", QUICK_START), "--json"]
    more += ["--decode=1,16", "--prefill=512", "--runs=1", "--configs", tmp_path / "tuned"]
    done = moetune("verify", *server, *more, **OFFLINE_ENGINE)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert (found["scope"]["absent_ranks"], found["output_error"] < 0.5) == (3, True)
    assert {each["size"] for each in found["comparisons"]} == {1, 16, 512}
