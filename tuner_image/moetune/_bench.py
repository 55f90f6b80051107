"""What the search asks of whatever does the timing. Imports only the standard library."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import partial
from typing import Literal, Protocol

from moetune._config import Config, Extra, Schedule
from moetune._shape import Shape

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

    @property
    def max_tokens(self) -> int:
        """Half as much again, since a winner is also raced beyond its own token count."""
        return max(self.tokens) * 3 // 2


@dataclass(frozen=True, kw_only=True)
class DownFile:
    """A second file, in which the engine takes a config for the down projection alone."""

    baseline: Schedule
    tokens: tuple[int, ...]  # those of the load's at which the engine heeds it
    switch_on: Extra  # in each config that it is to heed
    off: Config  # makes it use the main config


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What a timer knows of a shape once it has loaded it."""

    baseline: Schedule
    baseline_source: BaselineSource
    backend: Backend | None = None
    shared_memory: int | None = None
    needed_keys: Extra = ()  # in every config
    optional_keys: tuple[Extra, ...] = ()  # worth trying on the leaders
    down: DownFile | None = None
    floors: Mapping[int, float] = field(default_factory=dict)  # microseconds, by token count
    # Token counts with the same number here run the same compiled kernels.
    families: Mapping[int, int] = field(default_factory=dict)
    shared_with: str | None = None  # signs of other work on the GPU
    grid: Grid | None = None


@dataclass(frozen=True)
class Heat:
    """Configs to check and then time in turns, at one token count."""

    configs: tuple[Config, ...]
    tokens: int
    rounds: int
    fresh: bool = False  # on routings that no choice has been made on


@dataclass(frozen=True)
class Timing:
    """Microseconds for one call, by routing and then by round."""

    by_routing: tuple[tuple[float, ...], ...]

    @property
    def rounds(self) -> list[float]:
        return [sum(times) / len(times) for times in zip(*self.by_routing, strict=True)]


@dataclass(frozen=True)
class Failure:
    reason: str


Outcome = dict[Config, Timing | Failure]


class Bench(Protocol):
    def run(self, heats: Sequence[Heat]) -> list[Outcome]: ...

    def start(self, heats: Sequence[Heat]) -> Callable[[], list[Outcome]]:
        """Returns what waits for the outcomes. A bench that can, works on them meanwhile."""
        return partial(self.run, heats)
