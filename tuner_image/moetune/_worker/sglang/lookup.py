"""Asks SGLang which configs and backend it uses without moetune."""

from collections.abc import Mapping
from typing import Any

import torch
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe_triton_config as loader

from moetune._formats.sglang import ENGINE, dtype_tag, stored_width
from moetune._kernel.config import Config, ConfigByTokens, Extra, Settings
from moetune._kernel.setup import Backend, BaselineSource, DownFile
from moetune._kernel.shape import Shape

_FLAG = ENGINE.triton_flag


def file_name(shape: Shape) -> str:
    sizes = shape.experts, stored_width(shape), dtype_tag(shape)
    return str(loader.get_config_file_name(*sizes, shape.scale_block, shape.per_channel))


def baseline(shape: Shape) -> tuple[ConfigByTokens, BaselineSource]:
    source: BaselineSource = "bundled file" if _bundled(shape, down=False) else "heuristic"
    return ConfigByTokens.probed(lambda tokens: _whole(_chosen(shape, tokens))), source


def chosen_pair(shape: Shape, tokens: int) -> tuple[Config, Config]:
    """Return SGLang's configs for the up and the down projection."""
    up, (down, _) = _chosen(shape, tokens, return_down_config=True)
    return _whole(up), _whole(down or up)


def down_file(shape: Shape) -> DownFile:
    by_tokens = ConfigByTokens.always(DownFile.off)
    if table := _bundled(shape, down=True):
        by_tokens = ConfigByTokens.probed(
            lambda n: _whole(table[min(table, key=lambda k: abs(k - n))])
        )
    return DownFile(by_tokens, independent=True)


def optional_keys(shape: Shape) -> Extra:
    # TMA reads the down projection's rows in sorted order, which only block scales follow.
    is_safe = not shape.group_size and (shape.input_bits == 16 or shape.block_shape)
    has_tma = not torch.version.hip and _capability() >= 9
    return (("USE_TMA", True),) if has_tma and is_safe else ()


def serving_backend(shape: Shape, pinned: str) -> Backend:
    """Estimate the backend. SGLang chooses by the model's architecture, which a shape lacks."""
    if pinned == "triton":
        return Backend(name="triton", reads_files=True)
    if pinned != "auto":
        return Backend(name=pinned, reads_files=False, flag=_FLAG)
    usual = shape.gated and not shape.group_size and shape.activation != "situ"
    if usual and not torch.version.hip and _capability() < 10:
        return Backend(name="triton", reads_files=True)
    return Backend(name="the model's own choice", reads_files=None, flag=_FLAG)


def _chosen(shape: Shape, tokens: int, *, return_down_config: bool = False) -> Any:
    return loader.try_get_optimal_moe_config(
        *(*shape.weight_sizes, shape.top_k, dtype_tag(shape), tokens),
        block_shape=shape.scale_block,
        per_channel_quant=shape.per_channel,
        return_down_config=return_down_config,
    )


def _bundled(shape: Shape, *, down: bool) -> Mapping[int, Settings] | None:
    table: Mapping[int, Settings] | None = loader.get_moe_configs(
        *(shape.experts, stored_width(shape), dtype_tag(shape), *(shape.scale_block or (0, 0))),
        per_channel_quant=shape.per_channel,
        down_moe=down,
        reuse_up_config=False,
    )
    return table


def _whole(settings: Settings) -> Config:
    """Return the config with Triton's defaults filled in, and without a USE_TMA that is off."""
    given = {key: value for key, value in settings.items() if (key, value) != ("USE_TMA", False)}
    defaults = {"num_warps": 4, "num_stages": 2 if torch.version.hip else 3}
    return Config.from_settings(defaults | given)


def _capability() -> int:
    return int(torch.cuda.get_device_capability(0)[0])
