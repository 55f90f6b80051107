"""Runs vLLM's real LoRA code on our files, with the kernels under Triton's interpreter."""

import json
import os
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from unittest.mock import patch

import cpu_ops
import hopper
import interpreted
from vllm.lora.ops.triton_ops import utils
from vllm.lora.punica_wrapper.punica_gpu import PunicaWrapperGPU
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins

from moetune._formats.vllm_lora import lora_files
from moetune._kernel.benchmark import BenchmarkRequest
from moetune._kernel.lora_config import NAIVE, Adapters, LoraConfig, Tile
from moetune._kernel.setup import BenchmarkSpec
from moetune._kernel.shape import Shape
from moetune._plugin import lora as plugin
from moetune._worker.gpu.lora_workload import LoraWorkload
from moetune._worker.vllm.lora import LoraKernels
from moetune._worker.vllm.timer import VllmTimer

SHAPE = Shape(experts=4, top_k=2, hidden=64, intermediate=32, dtype="float16")
SPEC = BenchmarkSpec(
    SHAPE, (1, 3, 66), adapters=Adapters(4, 16)
)  # vLLM's rule sorts from 2 tokens.
TILES = (
    Tile(16, 32, 1, 4, 3, 2),
    Tile(32, 16, 1, 2, 2),
    Tile(16, 64, 1, 8, 4),
    Tile(64, 16, 1, 4, 5),
)
TOKENS = (1, 2, 3, 4, 5, 32, 33, 64, 65, 97)
FOLDER = Path(os.environ["HOME"])


def served(kernels, spec, *, use_files, tokens=TOKENS):
    """By token count: the settings that each projection is launched with, and if it is sorted."""
    for cached in (utils.load_lora_op_config, utils.get_lora_op_configs):
        cached.cache_clear()
    batch, answers = LoraWorkload(spec, "cpu").uneven, {}
    for count in tokens:
        with patch("vllm.lora.punica_wrapper.punica_gpu.fused_moe_lora") as launch:
            kernels.apply(batch.head(count), use_files=use_files)
        calls = [call.args for call in launch.call_args_list]
        answers[count] = {"tiles": [c[14:28] for c in calls], "sorted": calls[0][5] is not None}
    return answers


def write(spec, by_tokens, spelling=NAIVE):
    files = lora_files([(spec.shape, spec.adapters, by_tokens)], [3], "NVIDIA H200 NVL-X")
    for name, text in files.items():
        (FOLDER / name).write_text(text.replace(NAIVE, spelling))


def sorts(kernels, spec):
    return [
        count for count, each in served(kernels, spec, use_files=True).items() if each["sorted"]
    ]


def through_files():
    with patch.object(plugin, "install"):  # so that this is stock vLLM
        kernels = LoraKernels(SPEC, LoraWorkload(SPEC, "cpu"))
        split = replace(SPEC, shape=replace(SHAPE, remote_experts=4, ranks=2))
        split_kernels = LoraKernels(split, LoraWorkload(split, "cpu"))
        joined = replace(SPEC, shape=replace(SHAPE, joined_lora=True))
        joined_kernels = LoraKernels(joined, LoraWorkload(joined, "cpu"))
    baseline = kernels.baseline()
    without = served(kernels, SPEC, use_files=False)
    os.environ["VLLM_TUNED_CONFIG_FOLDER"] = str(FOLDER)
    answers = {"without": without, "unfiled": served(kernels, SPEC, use_files=True)}
    forced = LoraConfig.unpack(baseline.at(1))._replace(naive=False).pack()
    by_tokens = baseline.replace(3, 4, LoraConfig(32, TILES, True).pack()).replace(1, 1, forced)
    write(SPEC, by_tokens)
    answers["with"] = served(kernels, SPEC, use_files=True)
    answers["other layout"] = served(joined_kernels, joined, use_files=True)

    with patch.object(metadata, "version", lambda name: "0.99.0"):
        plugin.install()
    sorting = {"unknown version": sorts(kernels, SPEC)}
    load_general_plugins()  # by its entry point, from the wheel
    sorting |= {"plugin": sorts(kernels, SPEC), "expert parallel": sorts(split_kernels, split)}
    write(SPEC, by_tokens, NAIVE.upper())
    sorting["upper case"] = sorts(kernels, SPEC)
    write(SPEC, baseline)
    sorting["no key"] = sorts(kernels, SPEC)
    del os.environ["VLLM_TUNED_CONFIG_FOLDER"]
    for cached in (utils.load_lora_op_config, utils.get_lora_op_configs):
        cached.cache_clear()
    return answers | {"sorting": sorting}


def at_a_real_shape():
    """By token count: our baseline, and what is launched without files, on an H200's 132 SMs."""
    tokens = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024)
    shape = Shape(experts=128, top_k=8, hidden=2048, intermediate=768)
    spec = BenchmarkSpec(shape, tokens, adapters=Adapters(8, 8))
    kernels = LoraKernels(spec, LoraWorkload(spec, "cpu"))
    with (
        patch.object(type(current_platform), "num_compute_units", lambda *args: 132),
        patch.object(PunicaWrapperGPU, "moe_lora_align_block_size", return_value=(None,) * 4),
    ):
        baseline, launched = (
            kernels.baseline(),
            served(kernels, spec, use_files=False, tokens=tokens),
        )
    ours = {count: LoraConfig.unpack(baseline.at(count)) for count in tokens}
    return {
        count: [
            [n for tile in config.tiles for n in (config.block_m, *tile)],
            [n for projection in launched[count]["tiles"] for n in projection],
        ]
        for count, config in ours.items()
    }


def outcomes(timer, shape, tokens):
    kernel_info = timer.load(replace(SPEC, shape=shape))
    configs = kernel_info.baseline.at(tokens), LoraConfig(16, TILES, True).pack()
    outcome = timer.run(BenchmarkRequest(configs[: 2 if tokens < 9 else 1], tokens, 2))
    with patch.object(PunicaWrapperGPU, "add_lora_w2"):
        outcome[None] = timer.run(BenchmarkRequest(configs[:1], 3, 2))[configs[0]]
    reasons = [getattr(each, "reason", "right").split(":")[0] for each in outcome.values()]
    return {
        "reasons": reasons,
        "tiled": kernel_info.lora.uses_tiles,
        "last naive": kernel_info.lora.last_naive,
    }


hopper.pretend("NVIDIA H200 NVL-X")
cpu_ops.install()
timer = VllmTimer(interpreted.gpu())
answers = through_files() | {"version": metadata.version("vllm"), "qwen3": at_a_real_shape()}
answers["runs"] = {
    "plain": outcomes(timer, SHAPE, 3),
    "joined": outcomes(timer, replace(SHAPE, joined_lora=True), 66),
    "expert parallel": outcomes(timer, replace(SHAPE, remote_experts=4, ranks=2), 3),
}
print(json.dumps(answers))
