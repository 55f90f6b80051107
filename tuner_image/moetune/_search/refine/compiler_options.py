"""Tries the options that Triton's compiler has for one vendor, such as AMD's waves_per_eu."""

from moetune._kernel.parameters import Vendor, compiler_options
from moetune._search.timings import SearchTimings, Trial


class CompilerOptions:
    """Searches by coordinate descent: each step tries one option's values on the best configs."""

    def __init__(self, vendor: Vendor) -> None:
        self._options = compiler_options(vendor)
        self.steps = len(self._options)

    def trials(self, timings: SearchTimings, step: int) -> list[Trial]:
        option = self._options[step]
        return [
            (config.with_extra(((option.name, value),)), tokens)
            for tokens, config in timings.best().items()
            for value in option.values
            if value != config.settings().get(option.name, option.default)
        ]
