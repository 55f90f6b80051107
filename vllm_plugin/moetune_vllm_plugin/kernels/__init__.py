"""The plugin's kernels. The tuner, the operator and the hook know them only through `KERNELS`."""

from .decode import Decode
from .grouped import Grouped
from .kernel import Kernel, Parameters

__all__ = ["KERNELS", "Kernel", "Parameters"]

KERNELS: dict[str, Kernel] = {each.name: each for each in (Decode(), Grouped())}
