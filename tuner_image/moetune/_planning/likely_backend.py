"""Estimates which MoE backend an engine picks by itself. Only the Triton backend reads the files.

The table is that of vLLM 0.36. On a GPU, the tuner asks the installed engine instead.
"""

import re

from moetune._formats.engine import Feature
from moetune._formats.engines import ENGINES
from moetune._kernel.setup import Backend
from moetune._kernel.shape import Shape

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


def gpu_label(device_name: str) -> str | None:
    words = set(re.split(r"[^A-Z0-9]+", device_name.upper()))
    return next((label for label, names in GPUS.items() if words.intersection(names)), None)


def likely_backend(shape: Shape, gpu: str, engine: str, moe_backend: str = "auto") -> Backend:
    """Return the likely backend on the GPUs of one label of `GPUS`."""
    if moe_backend != "auto":
        name = moe_backend
    elif Feature.ASK in ENGINES[engine].features:
        name = _TABLE[_row(shape)][list(GPUS).index(gpu)]
    elif gpu in list(GPUS)[:3] and shape.gated and not shape.group_size:
        name = _T
    else:  # SGLang chooses by the model's architecture.
        return Backend(name="the model's own choice", reads_files=None)
    reads = name.lower() == _T.lower()
    refuses = shape.quant_method in ("gptq", "awq") or (shape.dtype == "fp8_w8a8" and gpu == "A100")
    flag = None if reads or refuses else ENGINES[engine].triton_flag
    return Backend(name=name, reads_files=reads, flag=flag)


def _row(shape: Shape) -> str:
    if shape.weight_bits == 16:
        return "16-bit"
    if shape.dtype != "fp8_w8a8":
        return "grouped" if shape.group_size else "int8"
    if shape.block_shape == (128, 128):
        return "blocks, EP" if shape.remote_experts else "blocks"
    if shape.per_channel and shape.quant_method == "compressed-tensors":
        return "channel"
    return "static" if shape.static_inputs else "dynamic"
