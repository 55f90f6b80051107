"""Calls vLLM's fused-MoE LoRA kernels as its experts do, and finds their baseline configs."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from inspect import signature
from typing import Any
from unittest.mock import patch

import torch
from vllm.config.lora import LoRAConfig
from vllm.lora.ops.triton_ops import utils
from vllm.lora.punica_wrapper.punica_gpu import PunicaWrapperGPU

from moetune._formats.vllm import LORA_MODULE
from moetune._kernel.config import Config, ConfigByTokens
from moetune._kernel.lora_config import KERNELS, LoraConfig, Tile
from moetune._kernel.setup import BenchmarkSpec, LoraKernelInfo
from moetune._plugin import lora as plugin
from moetune._worker.gpu.lora_workload import LoraWorkload
from moetune._worker.gpu.triton_cache import bare
from moetune._worker.gpu.workload import Batch
from moetune._worker.vllm.experts import expert_map

_ops: Any = import_module(LORA_MODULE)
FUNCTIONS = [
    bare(kernel)
    for name, kernel in vars(_ops).items()
    if name.startswith("_fused_moe_lora") and name.endswith("_kernel")
]
_LAUNCHERS = ("_fused_moe_lora_shrink", "_fused_moe_lora_expand")
_FUSED_LAUNCHERS = ("_run_fused_moe_lora_one_shot", "_run_fused_moe_lora_small_batch")
_PREFIX = "fused_moe_lora_"
# What vLLM takes for a key that is left out.
_LEFT_OUT = {"BLOCK_SIZE_M": 64, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 32}
_LEFT_OUT |= {"GROUP_SIZE_M": 8, "NUM_WARPS": 4, "NUM_STAGES": 3, "SPLIT_K": 1}
_SPARSITY = 8  # vLLM skips the sort while this many slots are left for each routed token.


class LoraKernels:
    def __init__(self, spec: BenchmarkSpec, adapters: LoraWorkload) -> None:
        assert spec.adapters is not None
        shape = self._shape = spec.shape
        self._weights = adapters
        self._count, self._rank = spec.adapters
        like, most = adapters.inner, spec.max_tokens
        self._up = like.new_zeros(most, shape.top_k, shape.up_width)
        self._down = like.new_zeros(most, shape.top_k, shape.hidden)
        self._enabled = torch.ones(self._count + 1, dtype=torch.int, device=like.device)
        self._expert_map = expert_map(shape, like.device)
        settings = LoRAConfig(max_loras=self._count)
        self._punica = PunicaWrapperGPU(
            max(most, self._count + 1), 1, like.device, lora_config=settings
        )
        # As when a server captures its graphs: with room for every adapter.
        everyone = torch.arange(-1, self._count, dtype=torch.int32, device=like.device)
        self._punica.token_mapping_meta.prepare_tensors(everyone)
        self._has_plugin = plugin.install()  # Without its key it changes nothing.

    def __call__(self, config: Config, batch: Batch, copy: int = 0) -> tuple[torch.Tensor, ...]:
        with patch.object(utils, "get_lora_op_configs", partial(_entry, LoraConfig.unpack(config))):
            return self.apply(batch, use_files=True)

    def apply(
        self, batch: Batch, *, use_files: bool, as_if_tokens: int | None = None
    ) -> tuple[torch.Tensor, ...]:
        """Run both projections. vLLM chooses its configs for `as_if_tokens`, if that is given."""
        shape, weights, tokens = self._shape, self._weights, len(batch.inputs)
        up, down = self._up[:tokens], self._down[:tokens]
        w1, w2 = (torch.empty(size, device="meta") for size in shape.weight_sizes)
        common = {
            "w1": w1,
            "w2": w2,
            "topk_weights": batch.expert_weights,
            "num_tokens": as_if_tokens or tokens,
            "top_k": shape.top_k,
            "top_k_num": shape.top_k,
            "max_loras": self._count,
            "adapter_enabled": self._enabled,
            "fully_sharded": False,
            "use_tuned_config": use_files,
        }
        sorted_ids, expert_ids, padded, mapping = self._punica.add_lora_w13(
            *(up, batch.inputs, weights.up_a, weights.up_b, batch.expert_ids),
            expert_map=self._expert_map,
            local_num_experts=shape.experts,
            num_slices=shape.lora_slices,
            token_lora_mapping=batch.adapters,
            **common,
        )
        self._punica.add_lora_w2(
            *(down, weights.inner[: tokens * shape.top_k], weights.down_a, weights.down_b),
            sorted_token_ids_lora=sorted_ids,
            expert_ids_lora=expert_ids,
            num_tokens_post_padded_lora=padded,
            token_lora_mapping=mapping,
            tp_rank=0,
            **common,
        )
        return up, down

    def poison(self, tokens: int) -> None:
        """Zero the outputs, since the kernels add to them."""
        self._up[:tokens].zero_()
        self._down[:tokens].zero_()

    def baseline(self) -> ConfigByTokens:
        """Return the configs that vLLM uses when the folder variable is not set."""
        batch, launch = self._weights.uneven.head(1), signature(self._punica.add_lora_fused_moe)
        entries: list[Mapping[str, int]] = []

        def record(*args: Any, **kwargs: Any) -> None:
            given = launch.bind(*args, **kwargs).arguments
            entries.extend((given["shrink_config"], given["expand_config"]))

        def launched(tokens: int) -> Config:
            entries.clear()
            self.apply(batch, use_files=False, as_if_tokens=tokens)
            return _config_of(entries)

        # Through the server's own call path, since the heuristic's arguments change by version.
        with (
            patch.object(self._punica, "add_lora_fused_moe", record),
            patch.object(self._punica, "moe_lora_align_block_size", lambda *_, **__: (None,) * 4),
        ):
            return ConfigByTokens.probed(launched)

    def kernel_info(self, tokens: Iterable[int]) -> LoraKernelInfo:
        shape = self._shape
        without_lora_files = _config_of(
            utils.get_lora_op_configs(_PREFIX + name, self._count, 1, shape.hidden, self._rank, 1)
            for name in KERNELS
        )
        last_naive = shape.experts * self._count // (shape.top_k * _SPARSITY)
        last_tiled = getattr(utils, "FUSED_MOE_LORA_TWO_KERNEL_MAX_TOKENS", 0)
        return LoraKernelInfo(
            without_lora_files=without_lora_files,
            uses_tiles=tuple(
                count for count in tokens if self._uses_tiles(without_lora_files, count)
            ),
            steps=(last_naive + 1, last_tiled + 1),
            last_naive=last_naive if self._has_plugin and not shape.remote_experts else None,
        )

    def _uses_tiles(self, config: Config, tokens: int) -> bool:
        """Try out whether the two-kernel path runs. The fused kernel takes only block_m."""
        with ExitStack() as patches:
            shrink, *_ = [
                patches.enter_context(patch.object(_ops, name, create=True))
                for name in (*_LAUNCHERS, *_FUSED_LAUNCHERS)
            ]
            self(config, self._weights.uneven.head(tokens))
        return bool(shrink.called)


def _entry(config: LoraConfig, op_type: str, **_: object) -> dict[str, int]:
    return config.entry(op_type.removeprefix(_PREFIX))


def _config_of(entries: Iterable[Mapping[str, int]]) -> Config:
    settings = [_LEFT_OUT | utils._normalize_lora_config_keys(each) for each in entries]
    a, b, c, d = (Tile(*(each[key] for key in list(_LEFT_OUT)[1:])) for each in settings)
    return LoraConfig(settings[0]["BLOCK_SIZE_M"], (a, b, c, d)).pack()
