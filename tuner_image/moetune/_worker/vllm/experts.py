"""vLLM's Triton experts, assembled as a server assembles them, less the communication."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
from vllm.model_executor.layers.fused_moe import config as vllm_config
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.experts import triton_moe
from vllm.model_executor.layers.fused_moe.experts.triton_moe import (
    TritonExperts,
    TritonWNA16Experts,
)
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.v1.worker.workspace import current_workspace_manager

from moetune._formats.vllm import DOWN_ON
from moetune._kernel.config import Config
from moetune._kernel.setup import DownFile
from moetune._kernel.shape import Shape
from moetune._worker.gpu.reference import SITU_BETA
from moetune._worker.gpu.weights import Matrix, input_dtype, static_scales
from moetune._worker.gpu.workload import Batch, Workload
from moetune._worker.vllm.lookup import as_if_in_file, down_baseline

# A limit changes the backend and the kernels that run, but its value changes no timing.
_NEVER_REACHED = 1000.0


def layer_config(
    shape: Shape, moe_backend: str, with_lora: bool = False
) -> vllm_config.FusedMoEConfig:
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
        in_dtype=input_dtype(shape),
        has_bias=shape.bias,
        is_lora_enabled=with_lora,
        moe_backend=moe_backend,
        swiglu_limit=_NEVER_REACHED if shape.clamped else None,
        **({"activation_situ_beta": SITU_BETA} if shape.activation == "situ" else {}),
    )


def expert_map(shape: Shape, device: torch.device) -> torch.Tensor | None:
    if not shape.remote_experts:
        return None
    ids = torch.arange(shape.routed_experts, dtype=torch.int32, device=device)
    return torch.where(ids < shape.experts, ids, -1)


def _quant_config(shape: Shape, up: Matrix, down: Matrix) -> vllm_config.FusedMoEQuantConfig:
    biases = {"w1_bias": up.bias, "w2_bias": down.bias}
    if up.scales is None or down.scales is None:
        return vllm_config.FusedMoEQuantConfig.make(**biases)
    scales = (up.scales, down.scales)
    if shape.input_bits == 16:
        make = getattr(vllm_config, f"{shape.dtype}_moe_quant_config")
        if shape.group_size:
            return make(*scales, up.zeros, down.zeros, block_shape=[0, shape.group_size], **biases)
        return make(*(each.squeeze(-1) for each in scales), None, None, **biases)
    if not (shape.block_shape or shape.per_channel):
        scales = (up.scales.flatten(), down.scales.flatten())
    static = static_scales(shape, up)
    return vllm_config.FusedMoEQuantConfig.make(
        up.values.dtype,
        per_act_token_quant=shape.per_channel,
        per_out_ch_quant=shape.per_channel,
        block_shape=list(shape.block_shape) if shape.block_shape else None,
        **dict(
            zip(("w1_scale", "w2_scale", "a1_scale", "a2_scale"), (*scales, *static), strict=False)
        ),
        **biases,
    )


class VllmExperts:
    def __init__(self, shape: Shape, workload: Workload, with_lora: bool = False) -> None:
        self._shape, self._workload = shape, workload
        # With LoRA, vLLM reads no `_down` file.
        self._down_is_off = with_lora and down_baseline(shape) is not None
        self._layer = layer_config(shape, "triton")
        quantisation = _quant_config(shape, workload.up, workload.down)
        experts = TritonWNA16Experts if shape.group_size else TritonExperts
        self.kernel = FusedMoEKernel(
            maybe_make_prepare_finalize(self._layer, quantisation, allow_new_interface=True),
            experts(moe_config=self._layer, quant_config=quantisation),
        )
        self._expert_map = expert_map(shape, workload.up.values.device)

    def __call__(self, config: Config, batch: Batch, copy: int = 0) -> torch.Tensor:
        if self._down_is_off:
            config = config.with_down(DownFile.off)
        with as_if_in_file(config):
            return self.apply(batch, copy)

    def apply(self, batch: Batch, copy: int = 0) -> torch.Tensor:
        return self.kernel.apply(**self.arguments(batch, copy))

    def arguments(self, batch: Batch, copy: int = 0) -> dict[str, Any]:
        up, down = self._workload.copies[copy]
        return {
            "hidden_states": batch.inputs,
            "w1": up,
            "w2": down,
            "topk_weights": batch.expert_weights,
            "topk_ids": batch.expert_ids,
            "activation": self._layer.activation,
            "global_num_experts": self._shape.routed_experts,
            "expert_map": self._expert_map,
            "apply_router_weight_on_input": False,
        }

    def down_file(self, tokens: Iterable[int]) -> DownFile | None:
        """Return the `_down` file if a trial launch shows that vLLM reads one."""
        baseline = down_baseline(self._shape)
        return DownFile(baseline) if baseline and any(map(self.reads_down, tokens)) else None

    def reads_down(self, tokens: int) -> bool:
        main = Config(16, 64, 128, 1, 4, 3)
        marked = main._replace(stages=2, extra=tuple(DOWN_ON.items()))
        with patch.object(triton_moe, "invoke_fused_moe_triton_kernel") as launch:
            self(main.with_down(marked), self._workload.routings[0][0].head(tokens))
        given = (*launch.call_args.args, *launch.call_args.kwargs.values())
        launch.reset_mock()  # It holds on to the tensors.
        return any(isinstance(each, dict) and each.get("num_stages") == 2 for each in given)

    def poison(self, tokens: int) -> None:
        shape, dtype = self._shape, self._workload.dtype
        sizes = self.kernel.fused_experts.workspace_shapes(
            tokens,
            shape.up_width,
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
