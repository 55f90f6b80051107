"""The files that vLLM reads: where, under which name, and in what form."""

import json
import re
from collections.abc import Mapping

from moetune._config import Settings
from moetune._shape import Shape

FOLDER_VARIABLE = "VLLM_TUNED_CONFIG_FOLDER"
# Beside the usual six, the keys that vLLM's bundled files have. Any other fails the launch.
EXTRA_KEYS = frozenset({"num_ctas", "waves_per_eu", "matrix_instr_nonkdim", "kpack"})


def file_name(shape: Shape, device_name: str) -> str:
    device = re.sub(r"[\s/]+", "_", device_name)
    if "H200" in device.split("_"):
        device = "NVIDIA_H200"
    name = f"E={shape.experts},N={shape.intermediate},device_name={device}"
    if shape.dtype == "fp8_w8a8":
        name += f",dtype={shape.dtype}"
    if shape.block_shape:
        name += ",block_shape=[{},{}]".format(*shape.block_shape)
    return f"{name}.json"


def file_text(table: Mapping[int, Settings], triton_version: str) -> str:
    """One line for each key, ascending: of two keys as near, vLLM takes the first in the file."""
    entries = [("triton_version", triton_version), *((str(n), table[n]) for n in sorted(table))]
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries)
    return "{\n" + ",\n".join(lines) + "\n}\n"
