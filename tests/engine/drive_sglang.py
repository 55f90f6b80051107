"""Runs SGLang's real loader on our files, and its real kernels under Triton's interpreter."""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import interpreted
import real_sglang
from real_sglang import loader

from benchmarks.sglang_choices import Choices
from moetune._formats import sglang as files
from moetune._formats.engine import down_name
from moetune._kernel.benchmark import BenchmarkRequest
from moetune._kernel.config import Config
from moetune._kernel.setup import BenchmarkSpec
from moetune._kernel.shape import Shape
from moetune._worker.sglang import lookup
from moetune._worker.sglang.timer import SglangTimer

DEVICE, TOKENS = "NVIDIA H200", [*range(1, 300), 1000, 3000, 20000]
TMA = (("USE_TMA", True),)
UP, DOWN = Config(32, 64, 64, 1, 4, 5), Config(32, 32, 64, 8, 8, 2, TMA)
KIMI = Shape(experts=16, top_k=6, hidden=2048, intermediate=1408)
FP8 = {"dtype": "fp8_w8a8", "float16_inputs": True}
LOADED = {
    "no file": KIMI,
    "bundled": replace(KIMI, experts=128, intermediate=768),
    "bundled down": replace(KIMI, experts=257, intermediate=256, block_shape=(128, 128), **FP8),
    "per channel": replace(KIMI, per_channel=True, **FP8),
    "int8": replace(KIMI, dtype="int8_w8a8", per_channel=True),
    "int4": replace(KIMI, dtype="int4_w4a16", group_size=32),
}
SMALL = Shape(experts=3, top_k=2, hidden=128, intermediate=64, dtype="float16")
RUN = {
    "plain": {},
    "shared": {"shared_experts": 1},
    "expert parallel": {"remote_experts": 3, "ranks": 2},
    "gpt-oss": {"activation": "swigluoai", "bias": True},
    "blocks": FP8 | {"block_shape": (64, 64)},
    "finer blocks": FP8 | {"block_shape": (32, 128), "down_block_shape": (128, 32)},
    "int4": {"dtype": "int4_w4a16", "group_size": 32, "zero_points": True, "float16_inputs": True},
}


def launches(shape, folder):
    """What the loader gives each projection. Not through `lookup`, whose mistakes would hide."""
    os.environ.pop(files.FOLDER_VARIABLE, None)
    os.environ.update({files.FOLDER_VARIABLE: str(folder)} if folder else {})
    real_sglang.pretend(DEVICE)
    pack = 2 if shape.dtype == "int4_w4a16" else 1
    up = shape.experts, shape.up_width, shape.hidden // pack
    down = shape.experts, shape.hidden, shape.intermediate // pack
    tag = loader.get_config_dtype_str(
        None, **{f"use_{shape.dtype}": True} if "w" in shape.dtype else {}
    )
    block = [0, shape.group_size] if shape.group_size else shape.block_shape
    answers = {}
    for count in TOKENS:
        main, (other, _) = loader.try_get_optimal_moe_config(
            up, down, shape.top_k, tag, count, False, block, shape.per_channel, True
        )
        defaults = {"num_warps": 4, "num_stages": 3, "USE_TMA": False}
        answers[count] = [defaults | each for each in (main, other or main)]
    return answers


def through_files(shape, winner):
    """The token counts at which our files change anything, what they give there, and the files."""
    without, folder = launches(shape, None), Path(os.environ["HOME"], f"{hash((shape, winner))}")
    assert lookup.file_name(shape) == files.file_name(shape, DEVICE)
    by_tokens = lookup.baseline(shape)[0].replace(49, 80, winner)
    name = files.subfolder("3.6.0") + files.file_name(shape, DEVICE)
    downs = lookup.down_file(shape).table(by_tokens, [64])
    for path, table in {name: by_tokens.table([64]), down_name(name): downs}.items():
        if table:
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            settings = {count: config.settings() for count, config in table.items()}
            (folder / path).write_text(files.file_text(settings, "3.6.0"))
    given = launches(shape, folder)
    del os.environ[files.FOLDER_VARIABLE]
    changed = [count for count in TOKENS if given[count] != without[count]]
    ((ours, theirs, _),) = Choices().at(shape, [64], str(folder))
    audited = [str(ours), ours == theirs]
    return {"changed": changed, "at 64": given[64], "down file": bool(downs), "audited": audited}


def merged(folder):
    bundled, kimi = LOADED["bundled down"], launches(KIMI, folder)[8][0]
    return {"bundled kept": launches(bundled, folder) == launches(bundled, None), "ours": kimi}


def outcomes(timer, changes):
    kernel_info = timer.load(BenchmarkSpec(replace(SMALL, **changes), (4,)))
    plain = Config(16, 64, 64, 1, 4, 3)
    configs = {"theirs": kernel_info.baseline.at(4), "deep": plain._replace(block_k=128)}
    if kernel_info.optional_keys:
        configs["apart"] = plain.with_down(plain._replace(block_n=32, extra=TMA))
    outcome = timer.run(BenchmarkRequest(tuple(configs.values()), 4, 2))
    return {
        name: getattr(outcome[c], "reason", "right").split(":")[0] for name, c in configs.items()
    }


def finer_blocks():
    from sglang.srt.layers.moe.utils import MoeRunnerBackend
    from sglang.srt.layers.quantization.fp8 import _tp_refined_moe_block_sizes

    sizes = {"weight_block_size": [128, 128], "hidden_size": 2048, "activation": "silu"}
    sizes["runner_backend"] = MoeRunnerBackend.TRITON
    return {
        tp: _tp_refined_moe_block_sizes(
            intermediate_size_per_partition=768 // tp, moe_tp_size=tp, **sizes
        )
        for tp in (1, 2, 4, 8)
    }


real_sglang.pretend(DEVICE)
real_sglang.run_on_cpu()
timer = SglangTimer(interpreted.gpu())
answers = {"runs": {name: outcomes(timer, changes) for name, changes in RUN.items()}}
answers["TMA"] = [name for name, s in LOADED.items() if lookup.optional_keys(s)]
answers["apart"] = {name: through_files(s, UP.with_down(DOWN)) for name, s in LOADED.items()}
answers["alone"] = {name: through_files(LOADED[name], UP) for name in ("no file", "bundled down")}
print(json.dumps(answers | {"merged": merged(sys.argv[1]), "blocks": finer_blocks()}))
