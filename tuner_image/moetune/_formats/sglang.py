"""The files that SGLang reads: where, under which name, and in what form."""

import json
import re
from collections.abc import Mapping

from moetune._kernel.config import Settings
from moetune._kernel.shape import Shape

KERNEL_MODULE = "sglang.kernels.ops.moe.fused_moe_triton_kernels"
FOLDER_VARIABLE = "SGLANG_MOE_CONFIG_DIR"
# In the package. It has the bundled `configs`, and the variable takes its place.
PACKAGE_FOLDER = "srt/layers/moe/moe_runner/triton_utils"
# Beside the usual six. Any other fails the launch, as vLLM's SPLIT_K would.
EXTRA_KEYS = frozenset({"USE_TMA", "num_ctas", "waves_per_eu", "matrix_instr_nonkdim", "kpack"})


def dtype_tag(shape: Shape) -> str | None:
    return None if shape.weight_bits == 16 else shape.dtype


def stored_width(shape: Shape) -> int:
    """The server takes N from the down weights, packed as they are."""
    _, down = shape.weight_sizes
    return down[-1]


def file_name(shape: Shape, device_name: str) -> str:
    device = re.sub(r"[ /]", "_", device_name)
    name = f"E={shape.experts},N={stored_width(shape)},device_name={device}"
    if tag := dtype_tag(shape):
        name += f",dtype={tag}"
    if shape.block_shape:
        name += f",block_shape={list(shape.block_shape)}"
    return name + (",per_channel_quant=True" if shape.per_channel else "") + ".json"


def subfolder(triton_version: str) -> str:
    # Looking for any file that it lacks, SGLang reads each such folder's name as numbers.
    if not re.fullmatch(r"[0-9]{1,4}(\.[0-9]{1,4}){1,3}", triton_version):
        raise ValueError(f"SGLang would crash on a folder for Triton {triton_version[:40]!r}")
    return f"configs/triton_{triton_version.replace('.', '_')}/"


def file_text(table: Mapping[int, Settings], triton_version: str) -> str:
    """Token counts alone, ascending: of two as near, SGLang takes the first in the file."""
    lines = (f'  "{count}": {json.dumps(table[count])}' for count in sorted(table))
    return "{\n" + ",\n".join(lines) + "\n}\n"
