"""Imports the real SGLang on a CPU, and tells it that it has a Hopper GPU."""

import sys
from functools import partial
from importlib import import_module
from unittest.mock import MagicMock

import torch
import transformers.utils
from interpreted import sort_by_expert

# SGLang imports torchvision for its vision models, and would take vLLM's CUDA ops on a CPU.
assert not transformers.utils.is_torchvision_available()
for module in ("", ".io", ".transforms", ".transforms.functional", ".transforms.v2"):
    sys.modules[f"torchvision{module}"] = MagicMock()
sys.modules["vllm"] = None

_UTILS = "sglang.srt.layers.moe.moe_runner.triton_utils"
fused_moe = import_module(f"{_UTILS}.fused_moe")
loader = import_module(f"{_UTILS}.fused_moe_triton_config")


def pretend(device_name):
    torch.cuda.get_device_name = loader.get_device_name = lambda *args: device_name
    torch.cuda.get_device_capability = lambda *args: (9, 0)
    loader.get_moe_configs.cache_clear()


def run_on_cpu():
    """Its own Python and Triton run. Only the CUDA sort has a stand-in."""
    on_cuda = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
    op = torch.ops.sglang.outplace_fused_experts.default
    fused_moe.outplace_fused_experts = partial(op.redispatch, on_cuda)
    fused_moe.moe_align_block_size = lambda ids, block_m, experts: sort_by_expert(
        ids, block_m, range(-1, experts)
    )
