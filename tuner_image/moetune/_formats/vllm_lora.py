"""Renders the four files that vLLM's fused-MoE LoRA kernels read."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from moetune._formats.engine import TunedLora
from moetune._kernel.config import exact_keys
from moetune._kernel.lora_config import KERNELS, LoraConfig


def lora_file_name(kernel: str, device_name: str) -> str:
    """Return a LoRA file's name. Unlike the experts' file, it keeps each kind of H200 apart."""
    return f"{re.sub(r'[ /-]', '_', device_name)}_FUSED_MOE_LORA_{kernel.upper()}.json"


def lora_files(
    tuned: Sequence[TunedLora], tokens: Iterable[int], device_name: str
) -> dict[str, str]:
    if not tuned:
        return {}
    # Token counts nest above rank and shape, so all need the same keys.
    keys = exact_keys(tokens, {start for *_, by_tokens in tuned for start in by_tokens.starts})
    return {
        lora_file_name(kernel, device_name): json.dumps(
            _nested(kernel, tuned, keys), separators=(",", ":"), sort_keys=True
        )
        + "\n"
        for kernel in KERNELS
    }


def _nested(kernel: str, tuned: Sequence[TunedLora], keys: Sequence[int]) -> dict[int, Any]:
    """Return one file's content. Keys are numbers, so that they are sorted as vLLM needs."""
    whole: dict[int, Any] = {}
    for shape, adapters, by_tokens in tuned:
        # Both layouts are written, since vLLM crashes on one that is missing.
        widths = {1: shape.up_width, 2: shape.intermediate}
        for slices, width in widths.items() if "w13" in kernel else [(1, shape.intermediate)]:
            for count in keys:
                node = whole
                for key in (adapters.max_loras, slices, count, adapters.rank, shape.hidden):
                    node = node.setdefault(key, {})
                node[width] = LoraConfig.unpack(by_tokens.at(count)).entry(kernel)
    return whole
