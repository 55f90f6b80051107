"""Moves Triton's compiling out of the timing process.

The timer notes which specialisations a call would compile. Other processes build those into the
disk cache, where the timer's real call then finds them.
"""

from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from moetune._kernel.protocol import Kernel


@contextmanager
def noting_kernels(functions: Collection[Any]) -> Iterator[list[Kernel]]:
    """Skip each launch of these functions that needs compiling, and list its kernel.

    The launches after it are skipped too, since they might index by what it did not write.
    """
    noted: list[Kernel] = []

    def note(*, fn: Any, compile: dict[str, Any], **_: object) -> bool:
        function = fn.jit_function
        if not any(function is wanted for wanted in functions):
            return False
        gpu = triton.runtime.driver.active.get_current_target()
        target = (gpu.backend, gpu.arch, gpu.warp_size)
        noted.append(Kernel(fn.module, function.__name__, compile["specialization_data"], target))
        return True

    def run(function: Any, *args: Any, warmup: bool, **kwargs: Any) -> Any:
        return type(function).run(function, *args, warmup=warmup or bool(noted), **kwargs)

    before, triton.knobs.runtime.jit_cache_hook = triton.knobs.runtime.jit_cache_hook, note
    for function in functions:
        function.run = partial(run, function)
    try:
        yield noted
    finally:
        triton.knobs.runtime.jit_cache_hook = before
        for function in functions:
            vars(function).pop("run", None)


@contextmanager
def warming_up(*, driver: bool) -> Iterator[None]:
    """Let Triton hash its library and build its driver in the background, as a launch would.

    A failure here is ignored, since it happens again at the launch. CUDA is not started, because
    that imports under a lock.
    """
    with ThreadPoolExecutor() as beside:
        beside.submit(lambda: import_module("triton.runtime.cache").triton_key())
        if driver:
            beside.submit(lambda: triton.runtime.driver.active)
        yield


class TritonCompiler:
    def __init__(self, module: str) -> None:
        """Import the kernel's module once, so that no fork has to."""
        with warming_up(driver=False):
            import_module(module)

    def compile(self, kernel: Kernel) -> None:
        triton.runtime.driver.set_active(_NoDevice(GPUTarget(*kernel.target)))
        bare(getattr(import_module(kernel.module), kernel.name)).preload(kernel.specialisation)


def bare(kernel: Any) -> Any:
    """Return the function that is compiled, without any wrapper for heuristics."""
    return kernel.fn if isinstance(kernel, triton.runtime.Heuristics) else kernel


class _NoDevice:
    """A driver that can only compile. A real one would put a CUDA context in each fork."""

    def __init__(self, target: GPUTarget) -> None:
        self._target = target

    def get_current_device(self) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return self._target
