"""The four files that vLLM's fused-MoE LoRA kernels read."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from moetune._kernel.config import Schedule, exact_keys
from moetune._kernel.lora_config import KERNELS, Adapters, LoraConfig
from moetune._kernel.shape import Shape

Tuned = tuple[Shape, Adapters, Schedule]


def lora_file_name(kernel: str, device_name: str) -> str:
    """Unlike the experts' file, with hyphens replaced, and each kind of H200 by its own name."""
    return f"{re.sub(r'[ /-]', '_', device_name)}_FUSED_MOE_LORA_{kernel.upper()}.json"


def lora_files(tuned: Sequence[Tuned], tokens: Iterable[int], device_name: str) -> dict[str, str]:
    if not tuned:
        return {}
    # Token counts nest above rank and shape, so all need the same keys.
    keys = exact_keys(tokens, {start for *_, schedule in tuned for start in schedule.starts})
    return {
        lora_file_name(kernel, device_name): json.dumps(
            _nested(kernel, tuned, keys), separators=(",", ":"), sort_keys=True
        )
        + "\n"
        for kernel in KERNELS
    }


def _nested(kernel: str, tuned: Sequence[Tuned], keys: Sequence[int]) -> dict[int, Any]:
    """Sorted as numbers: of two keys as near, vLLM takes the first in the file."""
    whole: dict[int, Any] = {}
    for shape, adapters, schedule in tuned:
        # Both layouts, since vLLM crashes on one that is missing.
        widths = {1: shape.up_width, 2: shape.intermediate}
        for slices, width in widths.items() if "w13" in kernel else [(1, shape.intermediate)]:
            for count in keys:
                node = whole
                for key in (adapters.max_loras, slices, count, adapters.rank, shape.hidden):
                    node = node.setdefault(key, {})
                node[width] = LoraConfig.unpack(schedule.at(count)).entry(kernel)
    return whole
