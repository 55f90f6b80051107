"""The files that vLLM reads: where, under which name, and in what form."""

import json
import re
from collections.abc import Mapping

from moetune._kernel.config import Settings
from moetune._kernel.shape import Shape

KERNEL_MODULE = "vllm.model_executor.layers.fused_moe.fused_moe"
LORA_MODULE = "vllm.lora.ops.triton_ops.fused_moe_lora_op"
FOLDER_VARIABLE = "VLLM_TUNED_CONFIG_FOLDER"
PACKAGE_FOLDER = "model_executor/layers/fused_moe/configs"  # of the bundled files
# Beside the usual six, the keys that vLLM's own configs have. Any other fails the launch.
EXTRA_KEYS = frozenset(
    {"SPLIT_K", "USE_TMA", "num_ctas", "waves_per_eu", "matrix_instr_nonkdim", "kpack"}
)
# In the `_down` file, USE_TMA says whether the rest of an entry counts.
DOWN_ON = {"USE_TMA": True}


def dtype_tag(shape: Shape) -> str | None:
    """int8 W8A8 has none, and so shares its file's name with bf16."""
    return shape.dtype if shape.dtype in ("fp8_w8a8", "int8_w8a16", "int4_w4a16") else None


def file_name(shape: Shape, device_name: str) -> str:
    device = re.sub(r"[\s/]+", "_", device_name)
    if "H200" in device.split("_"):
        device = "NVIDIA_H200"
    name = f"E={shape.experts},N={shape.intermediate},device_name={device}"
    if tag := dtype_tag(shape):
        name += f",dtype={tag}"
    if shape.block_shape:
        name += ",block_shape=[{},{}]".format(*shape.block_shape)
    return f"{name}.json"


def down_name(name: str) -> str:
    return name.removesuffix(".json") + "_down.json"


def file_text(table: Mapping[int, Settings], triton_version: str) -> str:
    """One line for each key, ascending: of two keys as near, vLLM takes the first in the file."""
    entries = [("triton_version", triton_version), *((str(n), table[n]) for n in sorted(table))]
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries)
    return "{\n" + ",\n".join(lines) + "\n}\n"


def loaded_files(log: str) -> list[str]:
    """The paths that vLLM's log says it took configs from."""
    return re.findall(r"Using configuration from (.+?\.json) for MoE layer", log)
