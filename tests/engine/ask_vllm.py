"""Puts the questions to vLLM and Triton that need no GPU."""

import copy
import json
import os
import subprocess
from dataclasses import asdict, fields, replace
from pathlib import Path
from types import SimpleNamespace
from typing import get_args
from unittest.mock import Mock, patch

import hopper
import torch
import triton
from triton.backends.compiler import GPUTarget
from vllm import envs
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.config.kernel import InTreeMoEBackend
from vllm.config.lora import LoRAConfig
from vllm.config.parallel import All2AllBackend
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.fused_moe import fused_moe
from vllm.model_executor.layers.fused_moe.oracle.fp8 import refine_fp8_moe_block_shape
from vllm.platforms import current_platform

from moetune._base.errors import MoetuneError, NothingToTuneOnGpuError
from moetune._kernel.config import Config
from moetune._kernel.parameters import Vendor
from moetune._kernel.setup import BenchmarkSpec
from moetune._kernel.shape import Shape
from moetune._runner.process import LEAN_COMPILING
from moetune._worker.gpu import timer
from moetune._worker.gpu.reference import Reference
from moetune._worker.gpu.roofline import rated_bandwidth
from moetune._worker.gpu.triton_cache import TritonCompiler, noting_kernels
from moetune._worker.gpu.workload import Workload
from moetune._worker.vllm.backend import serving_backend
from moetune._worker.vllm.experts import layer_config
from moetune._worker.vllm.timer import VllmTimer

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


def batched_backends():
    """The names of all-to-all and MoE backends under which vLLM uses its batched kernel."""
    plain = layer_config(BF16, "auto")

    def with_all2all(name):
        parallel = replace(plain.moe_parallel_config, dp_size=2, ep_size=2, use_ep=True)
        # A copy, since some backends refuse to be constructed without their own libraries.
        layer = copy.copy(plain)
        layer.moe_parallel_config = replace(parallel, all2all_backend=name)
        return layer

    layers = {name: with_all2all(name) for name in get_args(All2AllBackend)}
    layers |= {name: layer_config(BF16, name) for name in get_args(InTreeMoEBackend)}
    return [name for name, layer in layers.items() if layer.use_batched_activation_format]


def lora_flags():
    """The switches that turn LoRA on, and all of its switches."""
    model = Path(os.environ["HOME"])
    switches = [field.name for field in fields(EngineArgs) if "bool" in str(field.type)]
    enabling = [s for s in switches if EngineArgs(model=str(model), **{s: True}).enable_lora]
    return {"enabling": enabling, "all": [f.name for f in fields(LoRAConfig) if f.type is bool]}


def variables():
    return list(envs.environment_variables)


def other_gpus():
    def shared_with(integrated):
        with patch.multiple(
            torch.cuda,
            get_device_properties=lambda index: SimpleNamespace(is_integrated=integrated),
            mem_get_info=lambda: (100 * 2**30, 120 * 2**30),
        ):
            return timer._other_work()

    with patch.object(type(current_platform), "supports_fp8", lambda *args: False):
        try:
            VllmTimer._load_experts(SimpleNamespace(), BenchmarkSpec(FP8, (1,)))
        except NothingToTuneOnGpuError as error:
            without_fp8 = str(error)
    return {
        "fp8 on an A100": without_fp8,
        "shared": [shared_with(integrated) for integrated in (False, True)],
        "TB/s": {
            "H200": round(rated_bandwidth(Vendor.NVIDIA, 3_201_000, 6016) / 1e6, 1),
            "MI300X": round(rated_bandwidth(Vendor.AMD, 1_300_000, 8192) / 1e6, 1),
        },
    }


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
    questions = (backends, batched_backends, lora_flags, variables, other_gpus)
    questions += (blocks, cache_hits, machine_code, reference)
    print(json.dumps({f.__name__: f() for f in questions}))
