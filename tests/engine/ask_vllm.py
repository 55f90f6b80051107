"""Puts the questions to vLLM and Triton that need no GPU."""

import json
import os
import subprocess
from dataclasses import asdict, replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, patch

import hopper
import torch
import triton
from triton.backends.compiler import GPUTarget
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.fused_moe import fused_moe
from vllm.model_executor.layers.fused_moe.oracle.fp8 import refine_fp8_moe_block_shape

from moetune._base.errors import MoetuneError
from moetune._kernel.config import Config
from moetune._kernel.setup import BenchmarkSpec
from moetune._kernel.shape import Shape
from moetune._runner.process import LEAN_COMPILING
from moetune._worker.gpu.reference import Reference
from moetune._worker.gpu.triton_cache import TritonCompiler, noting_kernels
from moetune._worker.gpu.workload import Workload
from moetune._worker.vllm.backend import serving_backend

BF16 = Shape(experts=128, top_k=8, hidden=2048, intermediate=768)
FP8 = replace(BF16, dtype="fp8_w8a8", block_shape=(128, 128))


def backends():
    def ask(shape, flag="auto"):
        try:
            return asdict(serving_backend(shape, flag))
        except MoetuneError as error:
            return str(error)

    answers = {"bf16 alone": ask(BF16), "fp8": ask(FP8), "fp8 on marlin": ask(FP8, "marlin")}
    int4 = replace(BF16, dtype="int4_w4a16", group_size=128)
    answers |= {"int4": ask(int4), "batched": ask(BF16, "batched_triton")}
    answers["typo"] = ask(BF16, "tritn")
    cutedsl = "vllm.model_executor.layers.fused_moe.experts.flashinfer_cutedsl_sm90_moe"
    with patch(f"{cutedsl}.has_flashinfer_cutedsl_moe_bf16", return_value=True):
        answers |= {"bf16 with FlashInfer": ask(BF16), "bf16 on triton": ask(BF16, "triton")}
    return answers


def blocks():
    def refined(tp):
        layer = SimpleNamespace(
            intermediate_size_per_partition=768 // tp, tp_size=tp, hidden_dim=2048
        )
        return refine_fp8_moe_block_shape(layer, [128, 128]) or [128, 128]

    return {tp: refined(tp) for tp in (1, 2, 3, 4, 6, 8, 12)}


def cache_hits():
    """Whether the timer's real compilation finds what a compile worker built."""
    x, w, out = (torch.zeros(s, dtype=torch.bfloat16) for s in ((1, 64), (4, 64, 64), (1, 1, 64)))
    ids = torch.zeros(1, dtype=torch.int32)

    def launch():
        settings = Config(16, 32, 32, 1, 4, 2).settings()
        fused_moe.invoke_fused_moe_triton_kernel(
            *(x, w, out, None, None, None, None, ids, ids, False, 1, settings),
            *(triton.language.bfloat16, False, False, False, False, False),
        )

    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    triton.runtime.driver.set_active(driver)
    with noting_kernels([fused_moe.fused_moe_kernel]) as noted:
        launch()
    cache = Path(os.environ["HOME"], ".triton")
    built_early = any(cache.rglob("*.cubin"))
    lean = cache.with_name("lean")
    for env in ({}, {"TRITON_CACHE_DIR": str(lean), **LEAN_COMPILING}):
        if (worker := os.fork()) == 0:
            os.environ.update(env)
            TritonCompiler(noted[0].module).compile(noted[0])
            os._exit(0)
        os.waitpid(worker, 0)
    hits = []
    triton.knobs.compilation.listener = lambda *, cache_hit, **_: hits.append(cache_hit)
    with patch.multiple("triton.compiler.CompiledKernel", _init_handles=Mock(), run=Mock()):
        launch()
    return {"noted": len(noted), "built_early": built_early, "hits": hits}


def machine_code():
    """Of the two builds that `cache_hits` has left."""
    home, disassembler = Path(os.environ["HOME"]), triton.knobs.nvidia.nvdisasm.path
    return [
        {"bytes": file.stat().st_size, "code": subprocess.getoutput(f"{disassembler} -c {file}")}
        for folder in (".triton", "lean")
        for file in (home / folder).rglob("*.cubin")
    ]


def reference():
    """Errors against it: of a token-by-token computation, and of that with one tile spoiled."""
    shape = replace(FP8, experts=3, remote_experts=1, top_k=2, hidden=256, intermediate=192)
    work = Workload(
        BenchmarkSpec(replace(shape, block_shape=(64, 64)), (22,)), torch.float8_e4m3fn, "cpu"
    )
    batch = work.routings[-1][0].head(32)
    check = Reference(shape, work.up, work.down, batch)
    output = torch.zeros(32, 256)
    for token, x in enumerate(batch.inputs.float()):
        for expert, weight in zip(
            batch.expert_ids[token], batch.expert_weights[token], strict=True
        ):
            if expert < 3:
                up, down = (
                    m.values[expert].float() * torch.kron(m.scales[expert], torch.ones(64, 64))
                    for m in (work.up, work.down)
                )
                gate, value = (up @ x).split(192)
                output[token] += weight * (down @ (gate * gate.sigmoid() * value))
    spoiled, poisoned = output.clone(), output.clone()
    spoiled[7, :16], poisoned[7, 0] = 0, torch.nan
    outputs = {"right": output, "head": output[:5], "spoiled": spoiled, "poisoned": poisoned}
    return {name: check.error(each) <= check.tolerance for name, each in outputs.items()}


hopper.pretend()
with set_current_vllm_config(VllmConfig()):
    questions = (backends, blocks, cache_hits, machine_code, reference)
    print(json.dumps({f.__name__: f() for f in questions}))
