"""A CPU in a GPU's place. Triton's interpreter runs the real kernels, and nothing is timed."""

from unittest.mock import MagicMock

import torch
import triton.language as tl
from triton.runtime import interpreter

from moetune._worker.gpu.roofline import Roofline
from moetune._worker.gpu.timer import Gpu

_convert_float = interpreter._convert_float


class GraphTimer:
    def capture(self, work):
        return work

    def time_interleaved(self, graphs, repetitions):
        for graph in graphs[:1] + graphs[-1:]:
            graph.prepare()
        return [[100.0] * repetitions for _ in graphs]


def round_like_a_gpu(values, source, target, mode):
    """The interpreter loses a carry into fp8, making 1.0 of 1.97. Right kernels then seem wrong."""
    if target != tl.float8e4nv or source not in (tl.float32, tl.float16):
        return _convert_float(values, source, target, mode)
    return torch.tensor(values).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).numpy()


def gpu():
    torch.set_grad_enabled(False)
    torch.cuda.synchronize = torch.cuda.empty_cache = lambda *args: None
    interpreter.InterpretedFunction.device_caches = MagicMock()
    interpreter._convert_float = round_like_a_gpu
    return Gpu("cpu", GraphTimer(), Roofline(1e6, 1e9), 232_448, None)


def sort_by_expert(ids, block_m, experts):
    """What the engines' CUDA kernels do: each expert's rows, padded to whole tiles."""
    flat, rows, owners = ids.flatten(), [], []
    for expert in experts:
        own = (flat == expert).nonzero().flatten().tolist()
        own += [len(flat)] * (-len(own) % block_m)
        rows += own
        owners += [expert] * (len(own) // block_m)
    return [torch.tensor(each, dtype=torch.int32) for each in (rows, owners, [len(rows)])]
