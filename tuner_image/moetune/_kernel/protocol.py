"""What crosses between an actor and its child process. Imports only the standard library."""

from dataclasses import dataclass
from typing import Any, Protocol

from moetune._kernel.benchmark import Heat, Outcome
from moetune._kernel.config import Config
from moetune._kernel.setup import Environment, Load, Setup


@dataclass(frozen=True)
class Kernel:
    """One specialisation of a kernel, as another process can compile it."""

    module: str
    name: str
    specialisation: str
    target: tuple[str, int | str, int]


class Timer(Protocol):
    def environment(self) -> Environment: ...

    def load(self, load: Load) -> Setup: ...

    def kernels(self, heat: Heat) -> dict[Config, list[Kernel]]:
        """What must be compiled before the heat can run."""

    def run(self, heat: Heat) -> Outcome:
        """Raises only if this process can time no more."""


class Compiler(Protocol):
    def compile(self, kernel: Kernel) -> None:
        """Build into a cache that the timers read."""


@dataclass(frozen=True)
class Recipe:
    """How the child builds its `Timer` or `Compiler`. By name, as the parent cannot import it."""

    module: str
    factory: str
    args: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Workers:
    timer: Recipe
    compiler: Recipe | None
    needs_gpu: bool
    # Has only `environment`, for where the timer is slow to start.
    probe: Recipe | None = None
    # Seconds after which one heat or one compilation counts as hung.
    patience: float = 60


@dataclass(frozen=True)
class Refusal:
    """The reply to a call that raised."""

    message: str
    for_user: bool
