"""Defines the interface of a refinement, and chooses the refinements of a tuning."""

from collections.abc import Sequence
from typing import Protocol

from moetune._kernel.config import Config
from moetune._kernel.setup import KernelInfo
from moetune._kernel.shape import Shape
from moetune._records.options import Effort, Options
from moetune._search.refine.compiler_options import CompilerOptions
from moetune._search.refine.down_projection import DownProjection
from moetune._search.refine.optional_keys import OptionalKeys
from moetune._search.refine.small_tiles import SmallTiles
from moetune._search.timings import SearchTimings, Trial


class Refinement(Protocol):
    """A local search from the best configs so far. Its trials come on top of the budget."""

    @property
    def steps(self) -> int: ...

    def trials(self, timings: SearchTimings, step: int) -> list[Trial]:
        """Return the trials of a step. Those that are timed already will be skipped."""


def refinements_for(
    shape: Shape, options: Options, kernel_info: KernelInfo, space: Sequence[Config]
) -> list[Refinement]:
    """Return the refinements in the order in which they run."""
    rooflines, down = kernel_info.rooflines, kernel_info.down
    # A user's own space says nothing of smaller tiles, further keys or the down projection.
    may_leave_space = options.search_space is None
    chosen: list[Refinement] = []
    if kernel_info.min_block_m and may_leave_space and options.effort is not Effort.QUICK:
        chosen.append(SmallTiles(shape, space, kernel_info.min_block_m, rooflines))
    if down and down.toggles:
        chosen.append(OptionalKeys(down.toggles))
    if may_leave_space:
        chosen.append(CompilerOptions(kernel_info.vendor))
    # vLLM's down projection gains under 1% from a config of its own.
    if down and down.independent and may_leave_space:
        chosen.append(DownProjection(down, shape, rooflines))
    return chosen
