"""Defines the calls from an actor to the engine's process. Imports only the standard library."""

from dataclasses import dataclass
from typing import Any, Protocol

from moetune._base.errors import MoetuneError
from moetune._kernel.benchmark import BenchmarkRequest, Outcome
from moetune._kernel.candidate import Candidate
from moetune._kernel.setup import BenchmarkSpec, Environment, KernelInfo


@dataclass(frozen=True)
class Kernel:
    """One specialisation of a kernel, as another process can compile it."""

    module: str
    name: str
    specialisation: str
    target: tuple[str, int | str, int]


class Timer(Protocol):
    def environment(self) -> Environment: ...

    def load(self, spec: BenchmarkSpec) -> KernelInfo: ...

    def kernels(self, request: BenchmarkRequest) -> dict[Candidate, list[Kernel]]:
        """Return the kernels that must be compiled before the request can run."""

    def run(self, request: BenchmarkRequest) -> Outcome:
        """Check and time the configs. Raise only if this process can time no more."""


@dataclass(frozen=True)
class WorkerFactory:
    """Names the function that builds a worker, since the parent process cannot import it."""

    module: str
    factory: str
    args: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Workers:
    timer: WorkerFactory
    compiler: WorkerFactory | None
    needs_gpu: bool
    # A worker that only tells the environment, and starts much faster than the timer.
    probe: WorkerFactory | None = None
    asker: WorkerFactory | None = None  # tells a server's layers
    server: WorkerFactory | None = None  # runs the whole engine
    # The seconds after which one benchmark or one compilation counts as hung.
    timeout_seconds: float = 60


@dataclass(frozen=True)
class WorkerError:
    """The reply to a call that raised."""

    message: str
    kind: type[MoetuneError]  # what the caller raises
