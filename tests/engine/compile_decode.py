"""Compiles the decode kernel at real shapes, as a compile worker would."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from moetune._worker.gpu.triton_cache import TritonCompiler, noting_kernels
from moetune._worker.vllm.plugin.decode_files import Tile
from moetune._worker.vllm.plugin.decode_kernels import KERNELS, Experts, Projection


def projection(rows, columns, weights):
    if weights == "bf16":
        return Projection(
            torch.empty(2, rows, columns, dtype=torch.bfloat16), None, (rows, columns)
        )
    block = (1, columns) if weights == "channel" else (64, 64)
    return Projection(
        torch.empty(2, rows, columns, dtype=torch.float8_e4m3fn), torch.ones(1), block
    )


def compiled(arch, weights, activation, has_map):
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
    )
    triton.runtime.driver.set_active(driver)
    up, down = projection(2 * 192, 2880, weights), projection(2880, 192, weights)
    ids, inputs = torch.zeros(2, 10, dtype=torch.int32), torch.empty(2, 2880, dtype=torch.bfloat16)
    experts = Experts(up, down, activation, ids[0] if has_map else None, has_pdl=arch >= 90)
    for kernel in KERNELS:
        kernel.device_caches.clear()
    with noting_kernels(KERNELS) as noted:
        experts(inputs, ids, ids.float(), (Tile(4, 1024, 4), Tile(8, 128, 4)))
    builds = []

    def note(*, metadata, metadata_group, **_):
        files = {Path(name).suffix: Path(path) for name, path in metadata_group.items()}
        ptx = files[".ptx"].read_text()
        builds.append(
            {"arch": metadata["arch"], "binary": ".cubin" in files, "early": metadata["launch_pdl"]}
            | {"waits": "griddepcontrol" in ptx, "atomics": "atom." in ptx or "red.global" in ptx}
        )

    triton.knobs.compilation.listener = note
    for kernel in noted:
        TritonCompiler(kernel.module).compile(kernel)
    return builds


print(json.dumps([compiled(*case) for case in json.loads(sys.argv[1])]))
