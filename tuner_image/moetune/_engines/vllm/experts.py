"""vLLM's Triton experts, assembled as a server assembles them, less the communication."""

import math
from dataclasses import replace

import torch
from vllm.model_executor.layers.fused_moe import config as vllm_config
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.v1.worker.workspace import current_workspace_manager

from moetune._config import Config
from moetune._engines.vllm.lookup import as_if_in_file
from moetune._gpu.workload import Batch, Workload
from moetune._shape import Shape


def layer_config(shape: Shape, moe_backend: str) -> vllm_config.FusedMoEConfig:
    parallel = vllm_config.FusedMoEParallelConfig.make_no_parallel()
    if shape.remote_experts:
        parallel = replace(parallel, ep_size=shape.ranks, use_ep=True)
    else:
        parallel = replace(parallel, tp_size=shape.ranks)
    return vllm_config.FusedMoEConfig(
        num_experts=shape.routed_experts,
        num_logical_experts=shape.routed_experts,
        num_local_experts=shape.experts,
        experts_per_token=shape.top_k,
        hidden_dim=shape.hidden,
        intermediate_size=shape.intermediate * parallel.tp_size,
        activation=MoEActivation.from_str(shape.activation + ("" if shape.gated else "_no_mul")),
        device="cuda",
        routing_method=vllm_config.RoutingMethodType.Renormalize,
        moe_parallel_config=parallel,
        in_dtype=torch.float16 if shape.dtype == "float16" else torch.bfloat16,
        moe_backend=moe_backend,
    )


class VllmExperts:
    def __init__(self, shape: Shape, workload: Workload) -> None:
        self._shape, self._workload = shape, workload
        self._layer = layer_config(shape, "triton")
        quantisation = vllm_config.FUSED_MOE_UNQUANTIZED_CONFIG
        if shape.block_shape:
            quantisation = vllm_config.fp8_w8a8_moe_quant_config(
                workload.up.scales, workload.down.scales, block_shape=list(shape.block_shape)
            )
        self._kernel = FusedMoEKernel(
            maybe_make_prepare_finalize(self._layer, quantisation, allow_new_interface=True),
            TritonExperts(moe_config=self._layer, quant_config=quantisation),
        )
        self._expert_map = None
        if shape.remote_experts:
            self._expert_map = torch.arange(shape.routed_experts, dtype=torch.int32, device="cuda")
            self._expert_map[shape.experts :] = -1

    def __call__(self, config: Config, batch: Batch, copy: int = 0) -> torch.Tensor:
        up, down = self._workload.copies[copy]
        with as_if_in_file(config):
            return self._kernel.apply(
                hidden_states=batch.inputs,
                w1=up,
                w2=down,
                topk_weights=batch.expert_weights,
                topk_ids=batch.expert_ids,
                activation=self._layer.activation,
                global_num_experts=self._shape.routed_experts,
                expert_map=self._expert_map,
                apply_router_weight_on_input=False,
            )

    def poison(self, tokens: int) -> None:
        shape, dtype = self._shape, self._workload.dtype
        sizes = self._kernel.fused_experts.workspace_shapes(
            tokens,
            self._workload.up.values.shape[1],
            shape.hidden,
            shape.top_k,
            shape.routed_experts,
            shape.experts,
            None,
            self._layer.activation,
        )
        wanted = [((math.prod(size),), dtype) for size in sizes[:2]]
        for buffer in current_workspace_manager().get_simultaneous(*wanted):
            buffer.fill_(torch.nan)
