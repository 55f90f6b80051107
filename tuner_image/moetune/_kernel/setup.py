"""Defines what a timer is told of a shape, and what it tells in turn.

Imports only the standard library.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal

from moetune._kernel.config import DOWN_OFF, Config, ConfigByTokens, Extra, Settings
from moetune._kernel.lora_config import Adapters
from moetune._kernel.parameters import KEYS, Vendor, compiler_options
from moetune._kernel.shape import Shape

BaselineSource = Literal["bundled file", "heuristic"]
# Starts the reason of a backend that ran, but below its best, so that its times would mislead.
AUTOTUNER_FAILED = "its autotuner failed"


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
    reads_up_to: int = 0  # If it hands small batches to Triton: the most tokens of such a batch.


@dataclass(frozen=True)
class ServedLayer:
    """An engine's answer about one kind of MoE layer of a server, on one rank."""

    shape: Shape | None  # as the Triton backend holds it, or None if that cannot serve it
    backend: Backend  # that the server uses
    count: int = 1  # of such layers


@dataclass(frozen=True)
class Grid:
    """The token counts and configs of a recording, which are all that a replay can time."""

    tokens: tuple[int, ...]
    configs: Collection[Config]


class Routing(StrEnum):
    """How tokens spread over the experts while configs are timed."""

    BOTH = "both"
    UNIFORM = "uniform"
    SKEWED = "skewed"


@dataclass(frozen=True)
class BenchmarkSpec:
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
        """The largest batch, which leaves room to validate beyond the largest tuned count."""
        return max(self.tokens) * 3 // 2


@dataclass(frozen=True)
class DownFile:
    """A second file, in which the engine takes a config for the down projection alone."""

    baseline: ConfigByTokens
    # Each entry is a whole config, except for BLOCK_SIZE_M. No entry can then mean `off`.
    independent: bool = False
    off = Config.from_settings(DOWN_OFF)

    def served(self, config: Config, tokens: int) -> Config:
        """Return the down projection's config that goes with `config`."""
        down = config.down_config or self.baseline.at(tokens)
        if not self.independent:
            return down
        return config.with_down(None) if down == self.off else down._replace(block_m=config.block_m)

    def table(self, by_tokens: ConfigByTokens, keys: Iterable[int]) -> dict[int, Config]:
        """Return the file's content, or nothing if the engine does the same without the file."""
        starts = sorted({*by_tokens.starts, *self.baseline.starts})
        downs = ConfigByTokens.of((n, self.served(by_tokens.at(n), n)) for n in starts)
        bundled = self.baseline.steps != ((1, self.off),)  # That would pair with our main file.
        same = all(downs.at(n) == by_tokens.at(n).with_down(None) for n in starts)
        return {} if self.independent and same and not bundled else downs.table(keys)


@dataclass(frozen=True, kw_only=True)
class LoraKernelInfo:
    without_lora_files: Config  # what the engine takes when the folder is set and has no LoRA files
    uses_tiles: tuple[int, ...]  # the token counts at which more than block_m matters
    steps: tuple[int, ...]  # the token counts from which the engine runs other kernels
    last_naive: int | None  # The engine skips the sort up to here. None if that cannot be changed.


@dataclass(frozen=True, kw_only=True)
class KernelInfo:
    """What a timer knows of a shape once it has loaded it."""

    baseline: ConfigByTokens
    baseline_source: BaselineSource
    heuristic: ConfigByTokens | None = None  # where a bundled file keeps the engine from using it
    backend: Backend | None = None
    shared_memory: int | None = None
    needed_keys: Extra = ()  # in every config
    optional_keys: Extra = ()  # that a user's config may have
    vendor: Vendor = Vendor.NVIDIA
    warp_size: int = 32  # threads
    takes_small_tiles: bool = False  # Tiles smaller than the space's are worth trying.
    max_block_k: int | None = None  # Above it, the kernel computes wrong numbers.
    down: DownFile | None = None
    lora: LoraKernelInfo | None = None
    rooflines: Mapping[int, float] = field(default_factory=dict)  # microseconds, by token count
    # Token counts with the same number here run the same compiled kernels.
    specializations: Mapping[int, int] = field(default_factory=dict)
    shared_with: str | None = None  # signs of other work on the GPU
    grid: Grid | None = None

    def adapt(self, settings: Settings) -> Config:
        """Return a user's config with the keys that this kernel needs, and only those it takes."""
        taken = {*KEYS, *(row.name for row in compiler_options(self.vendor))}
        given = settings.items()
        # An optional key with any other value is at the engine's default, or unknown to it.
        optional = [pair for pair in self.optional_keys if pair in given]
        config = Config.from_settings({key: value for key, value in given if key in taken})
        return config.with_extra((*optional, *self.needed_keys))
