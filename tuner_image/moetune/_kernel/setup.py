"""What the search asks of whatever does the timing. Imports only the standard library."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Literal

from moetune._kernel.config import Config, Extra, Schedule
from moetune._kernel.lora_config import Adapters
from moetune._kernel.shape import Shape

BaselineSource = Literal["bundled file", "heuristic"]


@dataclass(frozen=True, kw_only=True)
class Environment:
    """Everything beside the shape that a timing depends on."""

    device_name: str
    engine: str
    engine_version: str
    triton_version: str
    torch_version: str
    kernel_digest: str
    recording: str | None = None  # its digest, in a replay


@dataclass(frozen=True, kw_only=True)
class Backend:
    """The MoE backend that the engine would serve a shape with."""

    name: str
    reads_files: bool | None  # None where that is not known, or holds only for some batches
    flag: str | None = None  # makes the engine read the files


@dataclass(frozen=True)
class Grid:
    """All that can be timed, where that is limited."""

    tokens: tuple[int, ...]
    configs: tuple[Config, ...]

    @cached_property
    def members(self) -> frozenset[Config]:
        return frozenset(self.configs)


class Routing(StrEnum):
    """How tokens spread over the experts while configs are timed."""

    BOTH = "both"
    UNIFORM = "uniform"
    SKEWED = "skewed"


@dataclass(frozen=True)
class Load:
    """What a timer needs to get ready for a shape."""

    shape: Shape
    tokens: tuple[int, ...]
    moe_backend: str = "auto"
    expert_counts: tuple[int, ...] | None = None
    seed: int = 0  # of the weights, inputs and routings
    routing: Routing = Routing.BOTH
    with_lora: bool = False  # The server enables it, which changes its choices.
    adapters: Adapters | None = None  # Time the LoRA kernels, in place of the experts.

    @property
    def max_tokens(self) -> int:
        """Half as much again, since a winner is also raced beyond its own token count."""
        return max(self.tokens) * 3 // 2


@dataclass(frozen=True, kw_only=True)
class DownFile:
    """A second file, in which the engine takes a config for the down projection alone."""

    baseline: Schedule
    tokens: tuple[int, ...]  # those of the load's at which the engine heeds it
    switch_on: Extra = ()  # in each config that it is to heed
    off: Config  # makes it use the main config
    # Each entry is a whole config, free of the main one but for its height. `off` has no spelling.
    apart: bool = False
    toggles: tuple[Extra, ...] = ()  # worth trying on either projection alone

    def served(self, config: Config, tokens: int) -> Config:
        """The file's entry that goes with `config`."""
        down = config.down_config or self.baseline.at(tokens)
        if not self.apart:
            return down
        return config.with_down(None) if down == self.off else down._replace(block_m=config.block_m)

    def table(self, schedule: Schedule, keys: Iterable[int]) -> dict[int, Config]:
        """Empty where the engine does the same without the file."""
        starts = sorted({*schedule.starts, *self.baseline.starts})
        downs = Schedule.of((n, self.served(schedule.at(n), n)) for n in starts)
        bundled = self.baseline.steps != ((1, self.off),)  # That would pair with our main file.
        same = all(downs.at(n) == schedule.at(n).with_down(None) for n in starts)
        return {} if self.apart and same and not bundled else downs.table(keys)


@dataclass(frozen=True, kw_only=True)
class LoraSetup:
    unfiled: Config  # what the engine takes when the folder is set and has no LoRA files
    tiled: tuple[int, ...]  # the load's token counts at which more than the height is heeded
    steps: tuple[int, ...]  # the token counts from which the engine runs other kernels
    last_naive: int | None  # The engine skips the sort up to here. None if that cannot be changed.


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What a timer knows of a shape once it has loaded it."""

    baseline: Schedule
    baseline_source: BaselineSource
    heuristic: Schedule | None = None  # where a bundled file keeps the engine from using it
    backend: Backend | None = None
    shared_memory: int | None = None
    needed_keys: Extra = ()  # in every config
    optional_keys: tuple[Extra, ...] = ()  # worth trying on the leaders
    low_tile: int | None = None  # the lowest BLOCK_SIZE_M, where small blocks are worth a walk
    max_block_k: int | None = None  # Above it, the kernel computes wrong numbers.
    down: DownFile | None = None
    lora: LoraSetup | None = None
    floors: Mapping[int, float] = field(default_factory=dict)  # microseconds, by token count
    # Token counts with the same number here run the same compiled kernels.
    families: Mapping[int, int] = field(default_factory=dict)
    shared_with: str | None = None  # signs of other work on the GPU
    grid: Grid | None = None
