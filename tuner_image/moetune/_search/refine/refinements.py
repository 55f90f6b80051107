"""Chooses the refinements of a tuning, and has the two that only add keys to the best configs.

A refinement is a generator of batches, whose trials come on top of the search's budget. Each batch
is in the timings before the next is asked for, and a trial that is timed already is skipped.
"""

from collections.abc import Iterator, Sequence

from moetune._kernel.config import Config, Extra
from moetune._kernel.parameters import Vendor, compiler_options
from moetune._kernel.setup import KernelInfo
from moetune._kernel.shape import Shape
from moetune._records.options import Effort, Options
from moetune._search.refine.small_tiles import SmallTiles
from moetune._search.timings import SearchTimings, Trial

Refinement = Iterator[list[Trial]]


def refinements_for(
    shape: Shape,
    options: Options,
    kernel_info: KernelInfo,
    space: Sequence[Config],
    timings: SearchTimings,
) -> dict[str, Refinement]:
    """Return the refinements by name, in the order in which they run."""
    # A user's own space says nothing of smaller tiles or further keys.
    may_leave_space = options.search_space is None
    chosen: dict[str, Refinement] = {}
    if kernel_info.takes_small_tiles and may_leave_space and options.effort is not Effort.QUICK:
        chosen["SmallTiles"] = SmallTiles(shape, space, kernel_info.rooflines).batches(timings)
    chosen["OptionalKeys"] = _optional_keys(kernel_info.optional_keys, timings)
    if may_leave_space:
        chosen["CompilerOptions"] = _compiler_options(kernel_info.vendor, timings)
    return chosen


def _optional_keys(keys: Extra, timings: SearchTimings) -> Refinement:
    """Try the keys that are off by default, such as SGLang's USE_TMA."""
    best = timings.best().items()
    yield [(config.with_extra(((key, on),)), n) for key, on in keys if on for n, config in best]


def _compiler_options(vendor: Vendor, timings: SearchTimings) -> Refinement:
    """Try the options of Triton's compiler one after another, such as AMD's waves_per_eu."""
    for option in compiler_options(vendor):
        yield [
            (config.with_extra(((option.name, value),)), tokens)
            for tokens, config in timings.best().items()
            for value in option.values
            if value != config.settings().get(option.name, option.default)
        ]
