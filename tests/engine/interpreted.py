"""A CPU in a GPU's place. Triton's interpreter runs the real kernels, and nothing is timed."""

import gc
from unittest.mock import MagicMock

import torch
import triton.language as tl
from triton.runtime import interpreter

from moetune._worker.gpu.roofline import Roofline
from moetune._worker.gpu.timer import Gpu

_TYPES = {"fp8e4nv": torch.float8_e4m3fn, "bf16": torch.bfloat16, "int8": torch.int8}
_TYPES |= {"fp16": torch.float16, "fp32": torch.float32}


class GraphTimer:
    def capture(self, work):
        return work

    def time_interleaved(self, graphs, repetitions):
        for graph in graphs[:1] + graphs[-1:]:
            graph.prepare()
        return [[100.0] * repetitions for _ in graphs]


def round_like_a_gpu(values, source, target, mode):
    """The interpreter loses a carry into fp8, making 1.0 of 1.97. Right kernels then seem wrong."""
    floats = torch.tensor(values).view(_TYPES[source.name]).float()
    floats = floats.clamp(-448, 448) if target == tl.float8e4nv else floats
    bits = getattr(torch, f"uint{target.primitive_bitwidth}")
    return floats.to(_TYPES[target.name]).view(bits).numpy()


def dot(builder, a, b, sums, *options):
    """The interpreter multiplies the bits of bfloat16 as integers."""
    a, b = (torch.tensor(each.data).view(_TYPES[each.dtype.scalar.name]) for each in (a, b))
    product = (a.double() @ b.double()).numpy().astype(sums.data.dtype)
    return interpreter.TensorHandle(product + sums.data, sums.dtype.scalar)


def launch(executor, *args, original=interpreter.GridExecutor.__call__, **options):
    _patched_for.clear()  # The end of a launch undoes the patches.
    return original(executor, *args, **options)


def call(function, *args, original=interpreter.InterpretedFunction.__call__, **options):
    """The interpreter patches `tl` again for each call of a function, which is most of its time."""
    if function.fn.__module__ in _patched_for:
        return function.rewrite()(*args, **options)
    _patched_for.add(function.fn.__module__)
    return original(function, *args, **options)


_patched_for = set()
interpreter.GridExecutor.__call__, interpreter.InterpretedFunction.__call__ = launch, call
# Outside debug mode, it computes each check for an overflow and then ignores it.
interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)


def gpu():
    torch.set_grad_enabled(False)
    torch.cuda.synchronize = torch.cuda.empty_cache = lambda *args: None
    interpreter.InterpretedFunction.device_caches = MagicMock()
    interpreter._convert_float = round_like_a_gpu
    interpreter.InterpreterBuilder.create_dot = dot
    gc.freeze()  # As in a worker, since a timer collects garbage often.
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
