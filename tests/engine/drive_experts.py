"""Drives vLLM's real TritonExperts with its CUDA work left out, and sees what it would launch."""

import json
import os
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from unittest.mock import MagicMock, patch

import hopper
import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.fused_moe import fused_moe, utils
from vllm.model_executor.layers.fused_moe.experts import triton_moe
from vllm.v1.worker.workspace import init_workspace_manager

from moetune._base.errors import MoetuneError
from moetune._formats.engine import down_name
from moetune._formats.vllm import file_name, file_text
from moetune._kernel.config import Config
from moetune._kernel.setup import BenchmarkSpec
from moetune._kernel.shape import Shape
from moetune._worker.gpu.workload import Workload
from moetune._worker.vllm import lookup
from moetune._worker.vllm.backend import serving_backend
from moetune._worker.vllm.experts import VllmExperts

WIDE = Shape(
    experts=16, top_k=2, hidden=4096, intermediate=128, dtype="fp8_w8a8", block_shape=(128, 128)
)
DEEPSEEK = replace(WIDE, experts=256, top_k=8, hidden=7168, intermediate=256)
MAIN = Config(32, 128, 128, 1, 4, 3)
DOWN = Config(32, 256, 128, 64, 8, 2, (("USE_TMA", True),))
TOKENS = (1, 2, 4, 64)


def layer(shape):
    workload = Workload(BenchmarkSpec(shape, TOKENS), torch.float8_e4m3fn, "cpu")
    return VllmExperts(shape, workload), workload.routings[0][0]


def read_at(shape, deep_gemm=True):
    with patch.object(triton_moe, "is_deep_gemm_e8m0_used", lambda: deep_gemm):
        experts, _ = layer(shape)
        return experts.down_file(TOKENS) and list(filter(experts.reads_down, TOKENS))


def launched(call):
    with (
        patch.object(triton_moe, "is_deep_gemm_e8m0_used", lambda: True),
        patch.object(triton_moe, "invoke_fused_moe_triton_kernel") as launch,
    ):
        call()
    return [str(Config.from_settings(each.args[11])) for each in launch.call_args_list]


def timed_and_served(candidate):
    """What is launched for a candidate, and then with the files that it would be written to."""
    experts, batch = layer(WIDE)
    timed = launched(lambda: experts(candidate, batch.head(64)))
    folder, name = Path(os.environ["HOME"]), file_name(WIDE, "NVIDIA H200")
    (folder / name).write_text(file_text({64: MAIN.settings()}, "3"))
    (folder / down_name(name)).write_text(file_text({64: DOWN.settings()}, "3"))
    os.environ["VLLM_TUNED_CONFIG_FOLDER"] = str(folder)
    fused_moe.get_moe_configs.cache_clear()
    with patch("moetune._worker.vllm.experts.as_if_in_file", MagicMock()):
        return [timed, launched(lambda: experts(None, batch.head(64)))]


def refusal(shape):
    try:
        lookup.check_support(shape)
    except MoetuneError as error:
        return str(error)


def quantise(x, group, *args, **kwargs):
    return x.to(torch.float8_e4m3fn), torch.ones(len(x), x.shape[1] // group)


hopper.pretend("NVIDIA H200")
with set_current_vllm_config(VllmConfig()), ExitStack() as stack:
    init_workspace_manager(torch.device("cpu"))
    ids = torch.zeros(256, dtype=torch.int32)
    ops = MagicMock(silu_and_mul_per_block_quant=lambda *a, **k: (None, None))
    for module, name, stand_in in [
        (torch.accelerator, "empty_cache", MagicMock()),
        (utils, "per_token_group_quant_fp8", quantise),
        (fused_moe, "moe_align_block_size", lambda *a, **k: (ids, ids, ids)),
        (triton_moe, "ops", ops),
        (triton_moe, "_silu_mul_quant_sorted_kernel", MagicMock()),
        (triton_moe.TritonExperts, "activation", MagicMock()),
    ]:
        stack.enter_context(patch.object(module, name, stand_in, create=True))
    bundled = lookup.down_baseline(DEEPSEEK)
    answers = {
        "wide": read_at(WIDE),
        "narrow": read_at(replace(WIDE, hidden=2048)),
        "expert parallel": read_at(replace(WIDE, remote_experts=16, ranks=2)),
        "finer blocks": read_at(replace(WIDE, block_shape=(64, 64))),
        "clamped": read_at(replace(WIDE, clamped=True)),
        "no DeepGEMM": read_at(WIDE, deep_gemm=False),
        "bundled": bundled and [(n, bool(config.block_n)) for n, config in bundled.steps],
        "optional keys": lookup.optional_keys(WIDE),
        "refusals": [
            refusal(WIDE),
            refusal(replace(WIDE, block_shape=(64, 64))),
            refusal(replace(WIDE, dtype="int4_w4a16", block_shape=None, group_size=128)),
        ],
        "backend": serving_backend(WIDE, "auto").name,
        "launches": timed_and_served(MAIN.with_down(DOWN if bundled else None)),
    }
    print(json.dumps(answers))
