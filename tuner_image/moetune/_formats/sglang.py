"""Describes SGLang, and the names and form of the files that it reads."""

import json
import math
import re
from collections.abc import Mapping

from moetune._formats.arguments import Arguments, Flag, Kind, Role, config_flags
from moetune._formats.engine import Block, Engine, Feature, LogFormat, RefinedBlocks
from moetune._kernel.config import Settings
from moetune._kernel.parameters import KEYS, PARAMETERS
from moetune._kernel.shape import Shape

KERNEL_MODULE = "sglang.kernels.ops.moe.fused_moe_triton_kernels"
FOLDER_VARIABLE = "SGLANG_MOE_CONFIG_DIR"
_ARGUMENTS = Arguments(
    programs=("sglang",),
    modules=("sglang.launch_server", "dynamo.sglang"),
    flags=(
        Flag("model-path", Role.MODEL, Kind.PATH, aliases=("model",)),
        Flag("revision", Role.REVISION, Kind.PATH),
        Flag("tp-size", Role.TENSOR, Kind.NUMBER, "1", ("tp", "tensor-parallel-size")),
        Flag("ep-size", Role.EXPERT_SIZE, Kind.NUMBER, "1", ("ep", "expert-parallel-size")),
        Flag("ep-num-redundant-experts", Role.REDUNDANT_EXPERTS, Kind.NUMBER, "0"),
        Flag("dtype", Role.DTYPE, Kind.DTYPE, "auto"),
        Flag("quantization", Role.QUANTIZATION, Kind.WORD),
        Flag("moe-runner-backend", Role.MOE_BACKEND, Kind.WORD, "auto"),
        Flag("moe-a2a-backend", Role.ALL_TO_ALL, Kind.WORD, "none"),
        Flag("speculative-algorithm", Role.DRAFT, Kind.WORD),
        Flag("speculative-draft-model-path", Role.DRAFT_MODEL, Kind.PATH),
        Flag("enforce-shared-experts-fusion", Role.FUSION, Kind.SWITCH),
        Flag("disable-shared-experts-fusion", Role.NO_FUSION, Kind.SWITCH),
        Flag("enable-lora", Role.LORA, Kind.SWITCH),
        Flag("lora-paths", Role.LORA, Kind.PRESENCE),
        Flag("moe-dp-size", Role.CONFIG, Kind.OPAQUE, "1", ("moe-data-parallel-size",)),
        *(Flag(name, Role.CONFIG, Kind.OPAQUE) for name in ("modelopt-quant", "kt-weight-path")),
        Flag("enable-paged-experts", Role.CONFIG, Kind.OPAQUE),
        Flag("dwdp-size", Role.CONFIG, Kind.OPAQUE, "1"),
        *config_flags("json-model-override-args", "text_config."),
        Flag("enable-deterministic-inference", Role.NO_FILES, Kind.SWITCH),
        Flag("rl-on-policy-target", Role.NO_FILES, Kind.WORD),
        Flag("disaggregation-mode", Role.PHASE, Kind.WORD, "null"),
        Flag("nnodes", Role.NODES, Kind.NUMBER, "1"),
        Flag("config", Role.FILE, Kind.OPAQUE),
    ),
    variables=("SGLANG_ENABLE_JIT_DEEPGEMM", "SGLANG_USE_AITER", "SGLANG_MOE_PADDING"),
    all_to_all_implies_expert=True,
)


def dtype_tag(shape: Shape) -> str | None:
    return None if shape.weight_bits == 16 else shape.dtype


def stored_width(shape: Shape) -> int:
    """Return the N of a file's name, which SGLang takes from the packed down weights."""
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
    # When SGLang lacks a file, it parses the name of every such folder as numbers.
    if not re.fullmatch(r"[0-9]{1,4}(\.[0-9]{1,4}){1,3}", triton_version):
        raise ValueError(f"SGLang would crash on a folder for Triton {triton_version[:40]!r}")
    return f"configs/triton_{triton_version.replace('.', '_')}/"


def file_text(table: Mapping[int, Settings], triton_version: str) -> str:
    """Render a file. Keys ascend, since of two equally near keys SGLang takes the first."""
    lines = (f'  "{count}": {json.dumps(table[count])}' for count in sorted(table))
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _refine_blocks(block: Block, width: int, whole_width: int, hidden: int) -> RefinedBlocks:
    """Cut only the side that the ranks divide. The file is named by the up projection's block."""
    rows, columns = block
    finer = math.gcd(columns, width)
    is_whole = math.gcd(whole_width, hidden) % math.lcm(rows, columns) == 0
    return RefinedBlocks(finer if is_whole else 0, (math.gcd(rows, width), columns), (rows, finer))


ENGINE = Engine(
    name="sglang",
    title="SGLang",
    features=frozenset(
        {Feature.SHARED_EXPERT_FUSION, Feature.PARTIAL_EXPERT_PARALLELISM, Feature.INT8_BLOCKS}
    ),
    refine_blocks=_refine_blocks,
    folder_variable=FOLDER_VARIABLE,
    package_folder="srt/layers/moe/moe_runner/triton_utils",
    hidden_folder="configs",
    file_name=file_name,
    file_text=file_text,
    subfolder=subfolder,
    extra_keys=frozenset(PARAMETERS) - {*KEYS, "SPLIT_K"},  # That key would fail the launch.
    takes_whole_configs=True,
    independent_down=True,
    arguments=_ARGUMENTS,
    triton_flag="--moe-runner-backend triton",
    log=LogFormat(
        arguments=r"server_args=",
        loaded=r"Using MoE kernel config from (.+?\.json)",
        # It then takes its defaults, or the file of another version of Triton.
        missing=r"Config file not found at (.+?\.json)",
        started=r"The server is fired up",
    ),
    tested_versions=("1.0",),
    worker_package="moetune._worker.sglang",
    kernel_module=KERNEL_MODULE,
    kernel_sources=(
        "kernels/ops/moe/fused_moe_triton_kernels.py",
        "srt/layers/moe/moe_runner/triton_utils/fused_moe.py",
    ),
    timeout_seconds=180,  # SGLang builds its CUDA kernels with nvcc when it first needs each.
)
