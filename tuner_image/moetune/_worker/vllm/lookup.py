"""Asks vLLM which configs it uses without moetune, and makes it use ours for a benchmark."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from typing import Any
from unittest.mock import patch

from vllm.model_executor.layers.fused_moe.experts import triton_moe
from vllm.model_executor.layers.fused_moe.oracle import fp8, int_wna16

from moetune._base.errors import MoetuneError
from moetune._formats.vllm import KERNEL_MODULE, dtype_tag
from moetune._kernel.config import DOWN_OFF, Config, ConfigByTokens, Extra, Settings
from moetune._kernel.setup import BaselineSource
from moetune._kernel.shape import Shape

_vllm: Any = import_module(KERNEL_MODULE)
KERNELS = (_vllm.fused_moe_kernel, _vllm.fused_moe_kernel_gptq_awq)


def file_name(shape: Shape) -> str:
    sizes = shape.experts, shape.intermediate, dtype_tag(shape)
    return str(_vllm.get_config_file_name(*sizes, shape.scale_block))


def baseline(shape: Shape) -> tuple[ConfigByTokens, BaselineSource]:
    by_tokens = ConfigByTokens.probed(partial(chosen_config, shape))
    tag, block = dtype_tag(shape), shape.scale_block
    bundled = _vllm.get_moe_configs(shape.experts, shape.intermediate, tag, *(block or (0, 0)))
    return by_tokens, "bundled file" if bundled else "heuristic"


def heuristic(shape: Shape) -> ConfigByTokens:
    with patch.object(_vllm, "get_moe_configs", lambda *args, **kwargs: None):
        return ConfigByTokens.probed(partial(chosen_config, shape))


def down_baseline(shape: Shape) -> ConfigByTokens | None:
    """Return the bundled `_down` file, or None if this vLLM has none for such weights."""
    loader = _vllm.get_moe_configs
    if not shape.block_shape or "down_moe" not in inspect.signature(loader).parameters:
        return None
    sizes = (shape.experts, shape.intermediate, dtype_tag(shape), *shape.block_shape)
    table = loader(*sizes, down_moe=True) or {1: DOWN_OFF}
    return ConfigByTokens.nearest({n: Config.from_settings(each) for n, each in table.items()})


def chosen_config(shape: Shape, tokens: int) -> Config:
    up, down = shape.weight_sizes
    tag, block = dtype_tag(shape), shape.scale_block
    settings = _vllm.try_get_optimal_moe_config(up, down, shape.top_k, tag, tokens, block)
    plain = {key: value for key, value in settings.items() if key != "SPLIT_K"}
    return Config.from_settings(plain | dict(needed_keys(shape)))


def needed_keys(shape: Shape) -> Extra:
    """Return SPLIT_K for grouped weights, whose launcher alone does not set it."""
    return (("SPLIT_K", 1),) if shape.group_size else ()


def optional_keys(shape: Shape) -> Extra:
    """Return the optional keys that this version takes. An older one would crash on them."""
    launcher = inspect.getsource(_vllm.invoke_fused_moe_triton_kernel)
    return (("USE_TMA", False),) if shape.block_shape and '"USE_TMA"' in launcher else ()


def check_support(shape: Shape) -> None:
    """Raise if the installed code, whatever its version, cannot serve the shape with Triton."""
    finer = shape.block_shape and min(shape.block_shape) < 128
    if finer and not hasattr(fp8, "refine_fp8_moe_block_shape"):
        raise MoetuneError(
            f"This vLLM cannot cut fp8 blocks finer, so it cannot serve {shape}. "
            "Use fewer ranks, expert parallelism or a newer vLLM."
        )
    if shape.group_size and not hasattr(int_wna16.WNA16MoEBackend, "TRITON"):
        raise MoetuneError(
            f"This vLLM would apply a file for {shape.dtype} to a CUDA kernel, which moetune "
            "does not time. It needs a vLLM with a Triton backend for these weights."
        )


@contextmanager
def as_if_in_file(config: Config) -> Iterator[None]:
    """Make vLLM use a config as if its files held it.

    `override_config` would also turn off the bundled `_down` file, which a server uses.
    """
    with ExitStack() as patches:
        for module, settings in ((_vllm, config.settings()), (triton_moe, dict(config.down))):
            if settings:
                loader = partial(_one_entry, settings)
                patches.enter_context(patch.object(module, "get_moe_configs", loader))
        yield


def _one_entry(settings: Settings, *args: object, **kwargs: object) -> dict[int, Settings]:
    return {1: settings}
