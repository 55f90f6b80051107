"""Real Ray and real vLLM: each weight type agrees with the reference, and faults are survived."""

from dataclasses import replace

import pytest

from hack.paths import ROOT
from moetune._kernel.benchmark import BenchmarkRequest, Timing
from moetune._kernel.protocol import WorkerFactory
from moetune._kernel.setup import BenchmarkSpec, Routing
from moetune._kernel.shape import Shape
from moetune._records.options import Options
from moetune._records.search_space import SearchSpace
from moetune._runner.ray_benchmarker import open_benchmarker
from moetune._runner.workers import WORKERS
from moetune._tuning.hooks import SearchHooks
from moetune._tuning.shape import tune_shape
from tests.gpu import faulty_timer
from tests.samples import FAST

SMALL = Shape(experts=32, top_k=4, hidden=1024, intermediate=512)
CONFIGS = (FAST, FAST._replace(block_m=4), FAST._replace(block_m=8, block_n=32, warps=1))
SPACE = SearchSpace(configs=[config.settings() for config in CONFIGS])
FP8 = {"dtype": "fp8_w8a8"}
KINDS = {
    "fp16": {"dtype": "float16"},
    "gelu-tanh": {"activation": "gelu_tanh"},
    "relu2": {"activation": "relu2", "gated": False},
    "swigluoai-bias": {"activation": "swigluoai", "bias": True},
    "clamped": {"clamped": True},
    "situ": {"activation": "situ"},
    "expert-parallel": {"remote_experts": 96, "ranks": 4},
    "fp8-tensor": FP8,
    "fp8-static": FP8 | {"static_inputs": True},
    "fp8-channel": FP8 | {"per_channel": True},
    "fp8-block": FP8 | {"block_shape": (128, 128)},
    "int8-w8a8": {"dtype": "int8_w8a8", "per_channel": True},
    "int8-w8a16-channel": {"dtype": "int8_w8a16"},
    "int8-w8a16-group": {"dtype": "int8_w8a16", "group_size": 128},
    "int4": {"dtype": "int4_w4a16", "group_size": 32},
    "int4-zero-points": {"dtype": "int4_w4a16", "group_size": 128, "zero_points": True},
}


@pytest.fixture(scope="module")
def benchmarker():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT), prepend=":")
        with open_benchmarker(
            replace(WORKERS["vllm"], timer=WorkerFactory(faulty_timer.__name__, "start"))
        ) as benchmarker:
            yield benchmarker


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_layer_is_tuned(benchmarker, kind):
    options = Options(tokens=[1, 256], search_space=SPACE, portable=kind != "fp8-block")
    part = tune_shape(benchmarker, replace(SMALL, **KINDS[kind]), options, SearchHooks())
    print(kind, part.backend, [(row.floor_us, row.before_us, row.after_us) for row in part.rows])
    assert part.dropped == {}
    assert all(row.floor_us < row.after_us <= row.before_us for row in part.rows)


def test_the_down_projection_can_have_a_config_of_its_own(benchmarker):
    shape = replace(SMALL, hidden=4096, **KINDS["fp8-block"])
    part = tune_shape(benchmarker, shape, Options(tokens=[64, 2048], effort="quick"), SearchHooks())
    print([(row.speedup, row.after, row.down) for row in part.rows], part.dropped)
    assert part.down_configs
    config = FAST.with_down(FAST._replace(block_n=64, extra=(("USE_TMA", True),)))
    assert isinstance(benchmarker.run([BenchmarkRequest((config,), 64, 2)])[0][config], Timing)


@pytest.mark.parametrize(("routing", "expected"), [("both", 2), ("skewed", 1), ("uniform", 1)])
def test_only_the_chosen_routings_are_timed(benchmarker, routing, expected):
    benchmarker.load(BenchmarkSpec(SMALL, (64,), routing=Routing(routing)))
    assert len(benchmarker.run([BenchmarkRequest((FAST,), 64, 2)])[0][FAST].by_routing) == expected


def test_faults_on_the_gpu_cost_only_themselves(benchmarker):
    benchmarker.load(BenchmarkSpec(SMALL, (64,), expert_counts=(*[0] * 30, 5, 1)))
    configs = (FAST, faulty_timer.SKIPS_WORK, faulty_timer.KILLS_CONTEXT, FAST)
    outcomes = [
        benchmarker.run([BenchmarkRequest((config,), 64, 2)])[0][config] for config in configs
    ]
    before, skipped, killed, after = outcomes
    assert "wrong output" in skipped.reason
    assert "device-side assert" in killed.reason
    assert isinstance(before, Timing)
    assert isinstance(after, Timing)
