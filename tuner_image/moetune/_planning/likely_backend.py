"""Estimates which MoE backend an engine picks by itself. Only the Triton backend reads the files.

The table is that of vLLM 0.36. On a GPU, the tuner asks the installed engine instead.
"""

import re

from moetune._formats.arguments import Role
from moetune._formats.engine import Feature
from moetune._formats.engines import ENGINES
from moetune._kernel.setup import Backend
from moetune._kernel.shape import Shape
from moetune._planning.server_args import ServerArgs

# By a label for the GPUs: the words that their names have.
GPUS = {
    "A100": ("A100", "A800", "A30", "A10", "A10G", "A40", "A4500", "A5000", "A6000", "3090"),
    "L4, L40S": ("L4", "L40", "L40S", "L20", "ADA", "4090"),
    "H100, H200": ("H100", "H200", "H800", "H20", "GH200"),
    "B200": ("B200", "B300", "GB200", "GB300"),
    "RTX PRO 6000, GB10": ("BLACKWELL", "GB10", "5090"),
    "MI300X": ("MI300X", "MI300A", "MI308X", "MI325X"),
}
_T, _FI, _MARLIN = "Triton", "FlashInfer", "Marlin"
_AITER, _WITHOUT_DEEP_GEMM = "VLLM_ROCM_USE_AITER", ("qwen3_5", "kolibri1")
_TABLE = {
    "16-bit": (_T, _T, _FI, _FI, _FI, _T),
    "blocks": (_MARLIN, _T, _T, _FI, "DeepGEMM", _T),
    "blocks, EP": (_MARLIN, _T, _FI, _FI, "DeepGEMM", _T),
    "dynamic": (_MARLIN, _T, _T, _T, _T, _T),
    "static": (_MARLIN, _T, _FI, _FI, _FI, _T),
    "channel": (_MARLIN, _T, "CUTLASS", "CUTLASS", _T, _T),
    "int8": (_T,) * 6,
    "grouped": (_MARLIN, _MARLIN, "Humming", _MARLIN, _MARLIN, _T),
}


def gpu_model(device_name: str) -> str | None:
    """Return the word by which a GPU is known, such as H100."""
    words = re.split(r"[^A-Z0-9]+", device_name.upper())
    return next((name for names in GPUS.values() for name in names if name in words), None)


def gpu_label(device_name: str) -> str | None:
    model = gpu_model(device_name)
    return next((label for label, names in GPUS.items() if model in names), None)


def likely_backend(shape: Shape, gpu: str, args: ServerArgs, family: str = "") -> Backend:
    """Return the likely backend on the GPUs of one label of `GPUS`. `family` is a model_type."""
    engine, pinned = args.engine, args.moe_backend or "auto"
    if why := args.why_no_file:
        return Backend(name=f"that of {why}", reads_files=False)
    if pinned != "auto":
        name = pinned
    elif Feature.ASK in ENGINES[engine].features:
        name = _of_vllm(shape, gpu, args, family)
    elif gpu in list(GPUS)[:3] and shape.gated and not shape.group_size:
        name = _T
    else:  # SGLang chooses by the model's architecture.
        return Backend(name="the model's own choice", reads_files=None)
    reads = name.lower() == _T.lower()
    refuses = shape.quant_method in ("gptq", "awq") or (shape.dtype == "fp8_w8a8" and gpu == "A100")
    flag = None if reads or refuses else ENGINES[engine].triton_flag
    return Backend(name=name, reads_files=reads, flag=flag)


def _of_vllm(shape: Shape, gpu: str, args: ServerArgs, family: str) -> str:
    def is_on(*names: str) -> bool | None:
        given = [value.lower() for name in names if (value := args.variables.get(name))]
        return all(value in ("1", "true") for value in given) if given else None

    row = _row(shape, is_online=args.get(Role.QUANTIZATION) == "fp8_per_channel")
    name = _TABLE[row][list(GPUS).index(gpu)]
    if args.is_on(Role.LORA):  # Few backends can apply adapters.
        is_trtllm = (gpu, shape.dtype, shape.intermediate % 128) == ("B200", "bfloat16", 0)
        return name if is_trtllm or name == _MARLIN else _MARLIN if name == "Humming" else _T
    if gpu == "MI300X":
        has_aiter = is_on(_AITER) and is_on(f"{_AITER}_MOE") is not False
        return "AITER" if has_aiter and shape.gated and row not in ("int8", "grouped") else name
    if row.startswith("blocks") and gpu in list(GPUS)[2:]:
        wanted = is_on("VLLM_USE_DEEP_GEMM", "VLLM_MOE_USE_DEEP_GEMM")
        is_off = wanted is False or family.startswith(_WITHOUT_DEEP_GEMM)
        return "DeepGEMM" if wanted else _T if is_off and name == "DeepGEMM" else name
    avoids_cutlass = row == "16-bit" and args.number(Role.DATA) != 1
    return _T if avoids_cutlass and gpu == "RTX PRO 6000, GB10" else name


def _row(shape: Shape, *, is_online: bool) -> str:
    if shape.weight_bits == 16:
        return "16-bit"
    if shape.dtype != "fp8_w8a8":
        return "grouped" if shape.group_size else "int8"
    if shape.block_shape == (128, 128):
        return "blocks, EP" if shape.remote_experts else "blocks"
    if shape.per_channel and (is_online or shape.quant_method == "compressed-tensors"):
        return "channel"
    return "static" if shape.static_inputs else "dynamic"
