"""Stands in for SGLang's compiled package, on a machine whose torch it was not built for.

The two functions that the MoE layer takes from it are served by SGLang's own other versions of
them, one in Triton and one that it builds with nvcc. Anything else can be imported, and not called.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

_MOE = "sglang.kernels.ops.moe"


def moe_sum_reduce(*args: Any) -> None:
    import_module(f"{_MOE}.fused_moe_triton_kernels").moe_sum_reduce_triton(*args)


def moe_align_block_size(*args: Any) -> None:
    import_module(f"{_MOE}.moe_align").moe_align_block_size(*args)


def __getattr__(name: str) -> Callable[..., None]:
    if name.startswith("__"):
        raise AttributeError(name)

    def absent(*args: object, **kwargs: object) -> None:
        raise NotImplementedError(f"sgl_kernel.{name} has no stand-in")

    return absent
