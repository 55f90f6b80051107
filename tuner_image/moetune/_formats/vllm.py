"""Describes vLLM, and the names and form of the files that it reads."""

import json
import math
import re
from collections.abc import Mapping

from moetune._formats.engine import Block, Engine, Feature, LogFormat, RefinedBlocks
from moetune._formats.vllm_arguments import ARGUMENTS
from moetune._formats.vllm_lora import lora_files
from moetune._kernel.config import Settings
from moetune._kernel.parameters import KEYS, PARAMETERS
from moetune._kernel.shape import Shape

KERNEL_MODULE = "vllm.model_executor.layers.fused_moe.fused_moe"
LORA_MODULE = "vllm.lora.ops.triton_ops.fused_moe_lora_op"
FOLDER_VARIABLE = "VLLM_TUNED_CONFIG_FOLDER"

# In the `_down` file, USE_TMA says whether the rest of an entry counts.
DOWN_ON = {"USE_TMA": True}
TRITON_FLAG = "--moe-backend triton"
_LOG = LogFormat(
    arguments=r"non-default args: ",
    loaded=r"Using configuration from (.+?\.json) for MoE layer",
    missing=r"Using default MoE config\..{0,60} Config file not found at (.+\.json)",
    backend_table=r"Backends selected for ",
    started=r"Application startup complete|Starting vLLM (API )?server \d* ?on",
)


def dtype_tag(shape: Shape) -> str | None:
    """Return the type in a file's name. int8 W8A8 has none, and so shares its name with bf16."""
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


def file_text(table: Mapping[int, Settings], triton_version: str) -> str:
    """Render a file. Keys ascend, since of two equally near keys vLLM takes the first."""
    entries = [("triton_version", triton_version), *((str(n), table[n]) for n in sorted(table))]
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries)
    return "{\n" + ",\n".join(lines) + "\n}\n"


def loaded_files(log: str) -> list[str]:
    """Return the paths that vLLM's log says it took configs from."""
    return re.findall(_LOG.loaded, log)


def _refine_blocks(block: Block, width: int, whole_width: int, hidden: int) -> RefinedBlocks:
    """Cut both sides of a block finer. The file is named by the finer block."""
    finer = math.gcd(*block, width, hidden)
    return RefinedBlocks(finer, (finer, finer))


ENGINE = Engine(
    name="vllm",
    title="vLLM",
    features=frozenset(Feature)
    - {Feature.SHARED_EXPERT_FUSION, Feature.PARTIAL_EXPERT_PARALLELISM, Feature.INT8_BLOCKS},
    refine_blocks=_refine_blocks,
    folder_variable=FOLDER_VARIABLE,
    package_folder="model_executor/layers/fused_moe/configs",
    file_name=file_name,
    file_text=file_text,
    lora_files=lora_files,
    extra_keys=frozenset(PARAMETERS) - set(KEYS),
    batched_backends=(
        *("batched_triton", "deepep_low_latency", "nixl_ep", "mooncake_ep", "alltoall_batched"),
        "pplx",  # in older versions
    ),
    arguments=ARGUMENTS,
    triton_flag=TRITON_FLAG,
    log=_LOG,
    tested_versions=("0.26", "0.35", "0.36"),
    worker_package="moetune._worker.vllm",
    kernel_module=KERNEL_MODULE,
    kernel_sources=(
        "model_executor/layers/fused_moe/fused_moe.py",
        "model_executor/layers/fused_moe/experts/triton_moe.py",
    ),
    install_hint="install moetune with the extra 'gpu'",
)
