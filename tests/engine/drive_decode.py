"""Runs the decode kernel under Triton's interpreter: as the tuner does, and as a server does."""

import json
import os
import random
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import cpu_ops
import hopper
import interpreted
import torch
from vllm import envs, logger
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.plugins import load_general_plugins

from moetune._formats import vllm_decode
from moetune._kernel.benchmark import BenchmarkRequest
from moetune._kernel.config import Config
from moetune._kernel.decode_config import DecodeConfig, DecodeTile
from moetune._kernel.setup import BenchmarkSpec
from moetune._kernel.shape import Shape
from moetune._worker.gpu.reference import Reference
from moetune._worker.gpu.workload import Workload
from moetune._worker.vllm.decode import DecodeOrExperts
from moetune._worker.vllm.experts import VllmExperts
from moetune._worker.vllm.timer import VllmTimer

GPU = "NVIDIA H200"
SHAPE = Shape(experts=4, top_k=2, hidden=64, intermediate=32, dtype="float16")
CONFIG = DecodeConfig(DecodeTile(16, 32, 4), DecodeTile(16, 16, 4))
STOCK = Config(16, 32, 32, 1, 4, 2)
FP8 = {"dtype": "fp8_w8a8"}
WEIGHTS = {
    "bf16": {"dtype": "bfloat16"},
    "fp16": {"dtype": "float16"},
    "fp8 by tensor": FP8,
    "fp8 by tensor, static": FP8 | {"static_inputs": True},
    "fp8 by channel": FP8 | {"per_channel": True, "float16_inputs": True},
    "fp8 by block": FP8 | {"block_shape": (32, 32)},
}


def workload_of(shape, seed=0):
    return Workload(BenchmarkSpec(shape, (4,), seed=seed), torch.float8_e4m3fn, "cpu")


def random_case(seed, weights):
    """Return a random layer's error against float32, and how it treats repeats and padding."""
    pick = random.Random(seed).choice
    step = 32 if "block_shape" in weights else 16
    remote = (0, 5)[seed % 2]
    shape = Shape(
        experts=pick((5, 6, 8)),
        top_k=pick((1, 2, 3, 5)),
        hidden=step * pick((2, 3, 5)),
        intermediate=step * pick((1, 2, 3)),
        activation=("silu", "gelu", "gelu_tanh")[seed % 3],
        remote_experts=remote,
        ranks=2,
        **weights,
    )
    tiles = (DecodeTile(pick((8, 16)), pick((32, 64, 256)), 4) for _ in range(2))
    config, workload = DecodeConfig(*tiles).pack(), workload_of(shape, seed)
    kernel = DecodeOrExperts(shape, workload, VllmExperts(shape, workload))
    batch = workload.uneven.head(pick((2, 3, 4)))
    kernel.poison(len(batch.inputs))
    output = kernel(config, batch)
    error = Reference(shape, workload.up, workload.down, batch).error(output)
    padded = replace(batch, **{k: v.clone() for k, v in vars(batch).items() if v is not None})
    padded.expert_ids[-1], padded.inputs[-1], padded.expert_weights[-1] = -1, torch.nan, torch.nan
    again = kernel(config, padded)
    return {
        "error": error,
        "has bf16": output.dtype == torch.bfloat16,
        "is repeated": torch.equal(again[:-1], output[:-1]),
        "padding": again[-1].abs().max().item(),
    }


def in_the_timer():
    timer = VllmTimer(interpreted.gpu())
    clamped = timer.load(BenchmarkSpec(replace(SHAPE, clamped=True), (2,), with_decode=True))
    timer.load(BenchmarkSpec(SHAPE, (2,), with_decode=True))
    unfit = CONFIG._replace(down=DecodeTile(32, 16, 4))
    outcome = timer.run(BenchmarkRequest((STOCK, CONFIG.pack(), unfit.pack()), 2, 2))
    with patch("moetune._worker.vllm.plugin.decode_kernels.project_up"):
        outcome[None] = timer.run(BenchmarkRequest((CONFIG.pack(),), 2, 2))[CONFIG.pack()]
    reasons = [getattr(outcome[c], "reason", "right") for c in (STOCK, CONFIG.pack())]
    reasons += [outcome[c].reason.partition(":")[0] for c in (unfit.pack(), None)]
    return {"reasons": reasons, "clamped": clamped.why_no_decode}


def who_runs(shape, tokens=2, with_lora=False, offloaded=None, **changes):
    workload = workload_of(shape)
    experts, batch = VllmExperts(shape, workload), workload.uneven.head(tokens)
    experts.kernel.moe_config.is_lora_enabled = with_lora
    arguments = experts.arguments(batch) | changes
    if offloaded:
        arguments[offloaded]._vllm_is_uva_offloaded = True
    with patch.object(TritonExperts, "apply", return_value=None) as stock:
        output = experts.kernel.apply(**arguments)
    if stock.called:
        return "vLLM"
    error = Reference(shape, workload.up, workload.down, batch).error(output)
    return "plugin" if error < 0.01 else "wrong"


def in_a_server():
    folder, stock = Path(os.environ["HOME"]), FusedMoEKernel.apply
    os.environ["VLLM_TUNED_CONFIG_FOLDER"] = str(folder)
    one = replace(SHAPE, top_k=1)
    elsewhere, cut, unfit = (replace(SHAPE, experts=count) for count in (5, 6, 7))
    for shape, gpu, edit in (
        (SHAPE, GPU, lambda text: "\ufeff" + text.replace("\n", "\r\n")),
        (one, GPU, str),
        (elsewhere, f"{GPU} NVL", str),
        (cut, GPU, lambda text: text[:-9]),
        (unfit, GPU, lambda text: text.replace('"rows": 16', '"rows": 12')),
    ):
        text = edit(vllm_decode.file_text(shape, gpu, {2: CONFIG}))
        (folder / vllm_decode.file_name(shape, gpu)).write_text(text)
    plugin = import_module("moetune_vllm_plugin")
    with patch.object(envs, "VLLM_BATCH_INVARIANT", True, create=True):
        plugin.register()
    with patch("importlib.metadata.version", return_value="0.99.0"):
        plugin.register()
    is_untouched = FusedMoEKernel.apply is stock
    load_general_plugins()
    import_module("moetune_vllm_plugin.decode")._has_pdl = lambda: False
    with patch.object(torch.compiler, "is_compiling", return_value=True):
        traced = who_runs(SHAPE)
    return is_untouched, {
        "tuned": who_runs(SHAPE),
        "tuned, top-1": who_runs(one),
        "other count": who_runs(SHAPE, 3),
        "other hidden size": who_runs(replace(SHAPE, hidden=128)),
        "other activation": who_runs(replace(SHAPE, activation="gelu")),
        "expert parallel": who_runs(replace(SHAPE, remote_experts=4, ranks=2)),
        "other GPU": who_runs(elsewhere),
        "cut file": who_runs(cut),
        "unfit tile": who_runs(unfit),
        "bias": who_runs(replace(SHAPE, bias=True)),
        "clamp": who_runs(replace(SHAPE, clamped=True)),
        "LoRA": who_runs(SHAPE, with_lora=True),
        "offloaded": who_runs(SHAPE, offloaded="w2"),
        "weighted inputs": who_runs(one, apply_router_weight_on_input=True),
        "traced": traced,
    }


hopper.pretend(GPU)
cpu_ops.install()
logger._configure_vllm_root_logger()  # as an engine does
import_module("moetune._worker.vllm.plugin.decode")._has_pdl = lambda: False
answers = {"timer": in_the_timer(), "random": {}}
for number, (name, weights) in enumerate(WEIGHTS.items()):
    seeds = range(number, number + int(os.environ["SEEDS"]))
    answers["random"] |= {f"{name}, seed {seed}": random_case(seed, weights) for seed in seeds}
answers["is untouched"], answers["runs"] = in_a_server()
print(json.dumps(answers))
