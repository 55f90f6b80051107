"""vLLM's choice of config: what it is without us, and how to put ours in its place."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from itertools import pairwise
from typing import Any

from moetune._bench import BaselineSource
from moetune._config import Config, Schedule
from moetune._engines.vllm.files import file_name
from moetune._engines.vllm.workers import KERNEL_MODULE
from moetune._errors import MoetuneError
from moetune._shape import Shape

_vllm: Any = import_module(KERNEL_MODULE)
KERNEL = _vllm.fused_moe_kernel
# The heuristic's last step is at 129 tokens for each expert, and it takes under 1,024 experts.
_PROBES = (*range(1, 1024), *range(1024, 2**18, 128))


def check_file_name(shape: Shape, device_name: str) -> None:
    """A file of another name would be ignored without a word."""
    theirs = _vllm.get_config_file_name(shape.experts, shape.intermediate, *_tags(shape))
    if theirs != (ours := file_name(shape, device_name)):
        raise MoetuneError(
            f"This vLLM looks for {theirs}, but moetune would write {ours}. "
            "This version of vLLM is not supported."
        )


def baseline(shape: Shape) -> tuple[Schedule, BaselineSource]:
    choice = partial(chosen_config, shape)
    steps = [(1, choice(1))]
    for previous, probe in pairwise(_PROBES):
        if choice(probe) != steps[-1][1]:
            steps += [(tokens, choice(tokens)) for tokens in range(previous + 1, probe + 1)]
    tag, block = _tags(shape)
    bundled = _vllm.get_moe_configs(shape.experts, shape.intermediate, tag, *(block or (0, 0)))
    return Schedule.of(steps), "bundled file" if bundled else "heuristic"


def chosen_config(shape: Shape, tokens: int) -> Config:
    up = (shape.experts, shape.intermediate * (2 if shape.gated else 1), shape.hidden)
    down = (shape.experts, shape.hidden, shape.intermediate)
    tag, block = _tags(shape)
    settings = _vllm.try_get_optimal_moe_config(up, down, shape.top_k, tag, tokens, block)
    # The launcher overwrites SPLIT_K, and older versions refuse it.
    return Config.from_settings({k: v for k, v in settings.items() if k != "SPLIT_K"})


@contextmanager
def as_if_in_file(config: Config) -> Iterator[None]:
    """Not `override_config`, which also turns off the bundled `_down` file that a server uses."""
    table = {1: config.settings()}
    loader, _vllm.get_moe_configs = _vllm.get_moe_configs, lambda *args, **kwargs: table
    try:
        yield
    finally:
        _vllm.get_moe_configs = loader


def _tags(shape: Shape) -> tuple[str | None, list[int] | None]:
    tag = shape.dtype if shape.dtype == "fp8_w8a8" else None
    return tag, list(shape.block_shape) if shape.block_shape else None
