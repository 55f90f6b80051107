"""Defines what each kernel tells the tuner and the table."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from functools import cached_property
from importlib import import_module
from typing import Any

from ..layer import Layer

Parameters = dict[str, int]
# Parts that hardly interact, so that a search can vary each alone. A part lists values for some of
# the parameters, the likeliest first. One choice from each part makes a candidate.
Space = list[list[Parameters]]


class Kernel(ABC):
    """A way to compute a MoE layer. Its Triton code is in the module `<name>_triton`."""

    name: str
    max_tokens: int | None = None  # With more, it cannot win.
    values: Mapping[str, Collection[int]]  # that each parameter may have

    def why_not(self, layer: Layer) -> str | None:
        """Return why the kernel cannot compute this layer, or None if it can."""
        return layer.why_unreadable()

    def check(self, layer: Layer, parameters: Mapping[str, int]) -> None:
        """Raise a ValueError unless the kernel can safely be launched like this."""
        why = self.why_not(layer) or self._why_invalid(parameters)
        if why := why or self.why_unfit(layer, parameters):
            raise ValueError(f"the {self.name} kernel cannot run: {why}")

    def why_unfit(self, layer: Layer, parameters: Mapping[str, int]) -> str | None:
        """Return why values that are each valid do not suit this layer, or each other."""
        return None

    @abstractmethod
    def tolerance(self, layer: Layer) -> float:
        """Return the largest error of a token's output that rounding explains, as a fraction."""

    @abstractmethod
    def space(self, layer: Layer, tokens: int) -> Space:
        """Return what is worth timing at a token count, if anything. All of it passes `check`."""

    @cached_property
    def code(self) -> Any:
        """The module with `launch` and the Triton `FUNCTIONS`. Importing it imports torch."""
        return import_module(f".{self.name}_triton", __package__)

    def _why_invalid(self, parameters: Mapping[str, int]) -> str | None:
        if parameters.keys() != self.values.keys():
            return f"its parameters are {', '.join(self.values)}"
        for name, value in parameters.items():
            if type(value) is not int or value not in self.values[name]:
                return f"{name} is {value!r}, and not one of {tuple(self.values[name])}"
        return None


def powers_of_two(least: int, most: int) -> tuple[int, ...]:
    return tuple(1 << bits for bits in range(least.bit_length() - 1, most.bit_length()))


def next_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()
