"""Tunes the engines' fused-MoE Triton kernels. Only the names in `__all__` are public.

They load on first use, because the engine's process imports this package with none of its
dependencies: there, every third-party package is the serving image's own.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from moetune._base.version import VERSION

if TYPE_CHECKING:
    from moetune._base.errors import MoetuneError
    from moetune._kernel.shape import Shape
    from moetune._planning.plan import plan
    from moetune._records.result import Result
    from moetune._tuning.run import tune

__all__ = ["MoetuneError", "Result", "Shape", "plan", "tune"]
__version__ = VERSION

_MODULES = {
    "MoetuneError": "_base.errors",
    "Result": "_records.result",
    "Shape": "_kernel.shape",
    "plan": "_planning.plan",
    "tune": "_tuning.run",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
