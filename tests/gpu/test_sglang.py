"""Real Ray and SGLang's real kernels: each kind of layer agrees with the reference."""

from dataclasses import replace

import pytest

from moetune._kernel.benchmark import BenchmarkRequest, Timing
from moetune._kernel.config import Config
from moetune._kernel.setup import BenchmarkSpec
from moetune._kernel.shape import Shape
from moetune._runner.ray_benchmarker import open_benchmarker
from moetune._runner.workers import WORKERS

ENGINE = "sglang"
SMALL = Shape(experts=32, top_k=4, hidden=1024, intermediate=512)
BLOCKS = {"dtype": "fp8_w8a8", "block_shape": (128, 128)}
FINER = {"intermediate": 96, "block_shape": (32, 128), "down_block_shape": (128, 32)}
KINDS = {
    "shared-expert": {"experts": 33, "top_k": 5, "shared_experts": 1},
    "expert-parallel": {"remote_experts": 32, "ranks": 2},
    "int4": {"dtype": "int4_w4a16", "group_size": 32},
    "fp8-block": BLOCKS,
    "fp8-finer-blocks": BLOCKS | FINER,
    "fp8-channel": {"dtype": "fp8_w8a8", "per_channel": True},
}
UP, DOWN = Config(16, 64, 64, 1, 4, 3), Config(16, 128, 32, 8, 4, 2)
TOKENS = (1, 512)


@pytest.fixture(scope="module")
def benchmarker():
    with open_benchmarker(WORKERS[ENGINE]) as benchmarker:
        yield benchmarker


@pytest.mark.parametrize("kind", KINDS)
def test_the_projections_run_apart_in_each_kind_of_layer(benchmarker, kind):
    kernel_info = benchmarker.load(BenchmarkSpec(replace(SMALL, **KINDS[kind]), TOKENS))
    extras = {(), kernel_info.optional_keys}
    pairs = [UP._replace(extra=a).with_down(DOWN._replace(extra=b)) for a in extras for b in extras]
    outcomes = benchmarker.run(
        [BenchmarkRequest((kernel_info.baseline.at(n), *pairs), n, 2) for n in TOKENS]
    )
    assert [(c, o) for each in outcomes for c, o in each.items() if type(o) is not Timing] == []


def test_a_tile_deeper_than_the_fp8_block_is_caught(benchmarker):
    benchmarker.load(BenchmarkSpec(replace(SMALL, **BLOCKS), TOKENS))
    deep = UP._replace(block_k=256)
    assert "wrong output" in benchmarker.run([BenchmarkRequest((deep,), 512, 2)])[0][deep].reason
