"""The decode kernel on a real GPU: in the tuner's CUDA graphs, and in a compiled engine."""

import json
from dataclasses import replace

from moetune import Shape, tune
from moetune._records.verification import MAX_OUTPUT_ERROR
from tests.gpu.engine import OFFLINE_ENGINE, REST_OF_MODEL
from tests.gpu.test_verify import LITTLE_MEMORY
from tests.samples import QWEN_FP8, write_json

SMALL = Shape(experts=64, top_k=6, hidden=2048, intermediate=192)
FP8 = replace(SMALL, dtype="fp8_w8a8")
SHAPES = [
    replace(SMALL, activation="gelu_tanh"),
    replace(SMALL, dtype="float16", remote_experts=64, ranks=2),
    replace(FP8, static_inputs=True),
    replace(FP8, experts=32, per_channel=True, activation="gelu"),
    replace(FP8, block_shape=(64, 64)),
]


def test_it_is_right_and_wins_at_one_token_for_each_kind_of_weights():
    done = tune(SHAPES, tokens=[1, 4], effort="quick", moe_backend="triton", decode_kernel=True)
    assert [(part.decode.problem, 1 in part.decode.table) for part in done.shapes] == [
        ("", True)
    ] * len(SHAPES)


def test_a_compiled_engine_loads_the_plugin_and_gives_the_same_outputs(tmp_path, moetune):
    model = write_json(tmp_path / "model" / "config.json", QWEN_FP8 | REST_OF_MODEL).parent
    server = ["--server-args", f"{model} -tp 4 --moe-backend triton"]
    more = ["--tokens=1,2", "--effort=quick", "--decode-kernel", "--out", tmp_path / "tuned"]
    tuned = moetune("tune", *server, *more, **OFFLINE_ENGINE)
    assert tuned.returncode == 0, tuned.stderr

    limits = write_json(tmp_path / "more.json", LITTLE_MEMORY)
    more = ["--engine-args", limits, "--json", "--decode=1,2", "--prefill=512", "--runs=1"]
    done = moetune("verify", *server, *more, "--configs", tmp_path / "tuned", **OFFLINE_ENGINE)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert (found["decode_kernel"], found["output_error"] < MAX_OUTPUT_ERROR / 2) == (True, True)
