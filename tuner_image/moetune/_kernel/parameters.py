"""The table of the kernel's parameters. Imports only the standard library.

The search space, the surrogate and the checks of users' files all read this table, so a new
parameter is one more row.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from math import log2, sqrt
from typing import Any

MMA_ROWS = 16  # Triton pads a smaller BLOCK_SIZE_M to this. Its older versions refuse one.
MIN_BLOCK_M = 4  # the smallest that the search tries, and so that a user may ask for


class Vendor(StrEnum):
    NVIDIA = "nvidia"
    AMD = "amd"


@dataclass(frozen=True)
class Parameter:
    name: str
    # The values that the search tries, ascending. Adjacent values are neighbours. A parameter
    # without any is accepted in users' files, and then left to the engine.
    values: tuple[int, ...]
    limits: tuple[int, int]  # of the values in a user's search space
    default: int  # about what the engine takes when the key is left out
    # The surrogate's coordinate of a value. Configs one unit apart have little in common.
    encode: Callable[[int], float] = lambda value: 0
    power_of_two: bool = False
    vendors: frozenset[Vendor] = frozenset(Vendor)
    # Triton's compiler takes it for any kernel. Otherwise only the engine knows if it is taken.
    compiler_option: bool = False
    aliases: Mapping[int, int] = field(default_factory=dict)  # old values, and what they meant

    @property
    def is_switch(self) -> bool:
        """Whether files give it as true or false."""
        return self.limits == (0, 1)

    def check(self, value: int) -> None:
        """Raise a ValueError unless a search space may hold the value."""
        if self.power_of_two and (value < 1 or value & (value - 1)):
            raise ValueError(f"is {value}, which is no power of two")
        if not self.limits[0] <= value <= self.limits[1]:
            raise ValueError("is {}, and must be from {} to {}".format(value, *self.limits))


def _log(weight: float) -> Callable[[int], float]:
    return lambda value: weight * log2(value)


def _linear(weight: float) -> Callable[[int], float]:
    return lambda value: weight * value


def pipeline_buffers(stages: int) -> float:
    """Return how many tiles of each operand a block keeps in shared memory."""
    return max(stages - 1, 0.5)


_TILES = (16, 32, 64, 128, 256)
_NVIDIA, _AMD = frozenset({Vendor.NVIDIA}), frozenset({Vendor.AMD})
_ROWS = (
    Parameter("BLOCK_SIZE_M", _TILES, (MIN_BLOCK_M, 512), 16, _log(0.5), power_of_two=True),
    Parameter("BLOCK_SIZE_N", _TILES, (16, 512), 64, _log(0.35), power_of_two=True),
    Parameter("BLOCK_SIZE_K", _TILES[1:], (16, 512), 32, _log(0.3), power_of_two=True),
    # Whether to group at all matters more than the size of a group.
    Parameter("GROUP_SIZE_M", (1, 8, 16, 32, 64), (1, 1024), 1, lambda n: 0.3 * sqrt(log2(n))),
    Parameter("num_warps", (2, 4, 8), (1, 32), 4, _log(0.3), power_of_two=True),
    # Up to Triton 3.1, ROCm's pipelining was turned on by 0 stages. It is now turned on by 2.
    Parameter(
        *("num_stages", (2, 3, 4, 5, 6, 8), (1, 16), 3),
        encode=lambda stages: 0.3 * log2(pipeline_buffers(stages)),
        aliases={0: 2},
    ),
    Parameter("USE_TMA", (0, 1), (0, 1), 1, _linear(0.2), vendors=_NVIDIA),
    Parameter("waves_per_eu", (0, 1, 2, 4), (0, 8), 0, _linear(0.1), False, _AMD, True),
    Parameter("matrix_instr_nonkdim", (16, 32), (0, 32), 0, _linear(0.01), False, _AMD, True),
    Parameter("kpack", (1, 2), (1, 4), 1, _linear(0.1), False, _AMD, True),
    Parameter("SPLIT_K", (), (1, 1024), 1),
    Parameter("num_ctas", (), (1, 16), 1),
)
PARAMETERS: Mapping[str, Parameter] = {row.name: row for row in _ROWS}
KEYS = tuple(PARAMETERS)[:6]  # every whole config has these, and they are the fields of `Config`
_SPELLING = {name.lower(): name for name in PARAMETERS}


def spelled(key: object) -> str:
    """Return a key of a user's file in the table's letter case, if the table has it."""
    return _SPELLING.get(str(key).strip().lower(), str(key))


def current_value(name: str, value: Any) -> Any:
    """Return what a value in a user's file stands for today."""
    row = PARAMETERS.get(name)
    return row.aliases.get(value, value) if row and type(value) is int else value


def compiler_options(vendor: Vendor) -> list[Parameter]:
    """Return the rows beyond `KEYS` that every kernel takes on a vendor's GPUs."""
    return [row for row in _ROWS if row.compiler_option and vendor in row.vendors]
