"""Makes vLLM honour `naive_block_assignment` in the fused-MoE LoRA config files."""

import functools
import inspect
from collections.abc import Mapping
from importlib import import_module, metadata
from typing import Any

from .log_lines import log_once

KEY = "naive_block_assignment"
_CHOICE = "_moetune_naive"
_KNOWN_VERSIONS = ("0.26", "0.35", "0.36")  # Unlike a kernel, the key is not checked at start-up.


def install() -> bool:
    """Return whether the key is honoured."""
    if ".".join((version := metadata.version("vllm")).split(".")[:2]) not in _KNOWN_VERSIONS:
        log_once(f"moetune's plugin does not honour {KEY} in vLLM {version}.")
        return False
    wrapper = import_module("vllm.lora.punica_wrapper.punica_gpu").PunicaWrapperGPU
    if not hasattr(wrapper, _CHOICE):
        _wrap(wrapper)
        log_once(f"moetune's plugin honours {KEY}.")
    return True


def _wrap(wrapper: Any) -> None:
    add, align = wrapper.add_lora_w13, wrapper.moe_lora_align_block_size
    names = list(inspect.signature(add).parameters)[1:]

    @functools.wraps(add)
    def add_lora_w13(self: Any, *args: Any, **kwargs: Any) -> Any:
        setattr(self, _CHOICE, _choice(dict(zip(names, args, strict=False)) | kwargs))
        try:
            return add(self, *args, **kwargs)
        finally:
            setattr(self, _CHOICE, None)

    @functools.wraps(align)
    def moe_lora_align_block_size(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (choice := getattr(self, _CHOICE)) is not None:
            kwargs[KEY] = choice
        return align(self, *args, **kwargs)

    setattr(wrapper, _CHOICE, None)
    wrapper.add_lora_w13 = add_lora_w13
    wrapper.moe_lora_align_block_size = moe_lora_align_block_size


def _choice(call: Mapping[str, Any]) -> bool | None:
    """Return whether to skip the sort, or None to leave that to vLLM's rule."""
    # Without the sort, the kernels know nothing of other ranks' experts or shards.
    if not call["use_tuned_config"] or call["fully_sharded"] or call["expert_map"] is not None:
        return None
    config = import_module("vllm.lora.ops.triton_ops.utils").get_lora_op_configs(
        op_type="fused_moe_lora_w13_shrink",
        max_loras=call["max_loras"],
        batch=call["num_tokens"],
        hidden_size=call["x"].shape[-1],
        rank=call["lora_a_stacked"][0].shape[-2],
        num_slices=call["num_slices"],
        moe_intermediate_size=call["lora_b_stacked"][0].shape[-2],
    )
    value = next((value for key, value in config.items() if key.lower() == KEY), None)
    return bool(value) if value in (True, False) else None
