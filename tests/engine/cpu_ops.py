"""Plain torch in place of the few CUDA ops that lie between vLLM's Triton kernels."""

import sys
from importlib import import_module
from unittest.mock import MagicMock

import torch
from interpreted import sort_by_expert
from vllm import _custom_ops as ops
from vllm.platforms import current_platform


def sort_by_adapter(ids, adapters, experts, block_m, count, rows, tiles, *outputs):
    sorted_ids, owners, padded, _, _, expert_map = outputs
    sorted_ids.fill_(ids.numel())
    for adapter in range(count):
        own = torch.where((adapters == adapter)[:, None], ids, -1)
        places, whose, (padded[adapter],) = sort_by_expert(own, block_m, range(experts))
        sorted_ids[adapter * rows :][: len(places)] = places
        owners[adapter * tiles :][: len(whose)] = whose if expert_map is None else expert_map[whose]


def quantise(x, scale=None, *args, use_per_token_if_dynamic=False, **kwargs):
    if scale is None:
        top = x.float().abs().amax(-1, keepdim=True)
        scale = (top if use_per_token_if_dynamic else top.max().view(1)) / 448
    return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def quantise_groups(x, group, *args, **kwargs):
    values, scales = quantise(x.reshape(-1, group), use_per_token_if_dynamic=True)
    return values.view(x.shape), scales.view(len(x), -1)


def silu_and_mul(self, activation, output, x, **kwargs):
    gate, value = x.chunk(2, dim=-1)
    output.copy_(torch.nn.functional.silu(gate) * value)


def sort_for_experts(ids, block_m, experts, expert_map=None, **kwargs):
    rows, owners, count = sort_by_expert(ids, block_m, range(experts))
    return rows, owners if expert_map is None else expert_map[owners], count


def install():
    moe = "vllm.model_executor.layers.fused_moe"
    fused, experts = (
        import_module(f"{moe}.{name}") for name in ("fused_moe", "experts.triton_moe")
    )
    fused.moe_align_block_size = experts.moe_align_block_size = sort_for_experts
    experts.TritonExperts.activation = silu_and_mul
    experts.TritonExperts.moe_sum = lambda self, x, out, *args: out.copy_(x.sum(1))
    experts.is_deep_gemm_e8m0_used = lambda: True  # which keeps it from a fused CUDA op
    ops.scaled_fp8_quant = quantise
    for name in ("scaled_mm_supports_fp8", "scaled_mm_supports_block_fp8", "group_gemm_supported"):
        setattr(torch.ops._C, f"cutlass_{name}", lambda capability: True)
    import_module(f"{moe}.utils").per_token_group_quant_fp8 = quantise_groups
    torch.accelerator.empty_cache = lambda: None
    ops.moe_lora_align_block_size = sort_by_adapter
    current_platform.__class__.num_compute_units = classmethod(lambda cls, device_id=0: 2)
    torch.accelerator.current_device_index = lambda: 0
    import_module("vllm.lora.ops.triton_ops.utils").get_max_shared_memory_bytes = lambda i: 232_448
    lora = import_module("vllm.lora.ops.triton_ops.fused_moe_lora_op")
    lora.supports_pdl = lora.supports_tma = lambda device: False
    lora.get_max_shared_memory_bytes = lambda index: 232_448
    lora.async_tensor_h2d = torch.tensor
    import_module("vllm.lora.punica_wrapper.punica_gpu").fused_moe_lora = lora._fused_moe_lora


def install_for_models():
    """Also replace what a whole model needs beside its experts."""

    def top_k(weights, ids, rows, logits, renormalize=False, *args, **kwargs):
        best = logits.float().softmax(-1).topk(ids.shape[1])
        weights.copy_(best.values / best.values.sum(-1, keepdim=True))
        ids.copy_(best.indices)

    ops.topk_softmax = top_k
    type(current_platform).dispatch_key = "CPU"  # of the operators that vLLM registers from now on
    ops.vocab_parallel_embedding = lambda ids, weight, *shard: weight[ids]
    torch.accelerator.max_memory_allocated = lambda *args: 0
    torch.cuda.Stream = torch.cuda.Event = MagicMock()
    sys.modules["vllm.model_executor.layers.fused_moe.router.bf16x3_router_gemm_sm90"] = MagicMock()
    attention = "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend"
    type(current_platform).get_attn_backend_cls = classmethod(lambda *_, **__: attention)
    import_module("vllm.model_executor.layers.attention").Attention.forward = lambda _, q, *kv: q
