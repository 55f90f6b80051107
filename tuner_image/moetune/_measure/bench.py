"""The `Bench` on Ray: a heat is timed as soon as its kernels are compiled."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from moetune._bench import Environment, Heat, Outcome, Setup
from moetune._errors import EngineError, MoetuneError, summary
from moetune._measure.actors import CompileActor, TimingActor
from moetune._measure.local_ray import local_ray
from moetune._measure.process import Host
from moetune._measure.protocol import Kernel, Workers
from moetune._shape import Shape

_MAX_COMPILERS = 32  # A batch has no more kernels than this, and each fork needs memory.


@contextmanager
def open_bench(workers: Workers) -> Iterator["RayBench"]:
    with local_ray() as (ray, host):
        bench = RayBench(ray, host, workers)
        try:
            yield bench
        finally:
            bench.stop()


class RayBench:
    def __init__(self, ray: Any, host: Host, workers: Workers) -> None:
        resources = ray.cluster_resources()
        gpus = int(resources.get("GPU", 0)) if workers.needs_gpu else 0
        if workers.needs_gpu and not gpus:
            raise MoetuneError(
                "No GPU is visible here, and tuning needs one. Check nvidia-smi and "
                "CUDA_VISIBLE_DEVICES, or in a pod the node's GPU driver and runtime class."
            )
        self._ray = ray
        timer = ray.remote(TimingActor).options(
            num_gpus=min(gpus, 1), num_cpus=0, allow_out_of_order_execution=True
        )
        self._timers = [timer.remote(host, workers) for _ in range(max(gpus, 1))]
        self._compiler = None
        if workers.compiler:
            cpus = min(max(int(resources["CPU"]) - len(self._timers), 1), _MAX_COMPILERS)
            compiler = ray.remote(CompileActor).options(num_cpus=cpus, max_concurrency=cpus)
            self._compiler = compiler.remote(host, workers.compiler, cpus, workers.patience)
        self._builds: dict[Kernel, Any] = {}
        self._timer_for: dict[int, Any] = {}
        self._environment: Environment | None = None

    @property
    def environment(self) -> Environment:
        if self._environment is None:
            found = self._get([timer.environment.remote() for timer in self._timers])
            if len(names := sorted({each.device_name for each in found})) > 1:
                raise MoetuneError(
                    f"The visible GPUs differ ({', '.join(names)}). "
                    "Choose one type with CUDA_VISIBLE_DEVICES."
                )
            self._environment = found[0]
        return self._environment

    def load(self, shape: Shape, max_tokens: int, moe_backend: str) -> Setup:
        loads = [timer.load.remote(shape, max_tokens, moe_backend) for timer in self._timers]
        setup: Setup = self._get(loads)[0]
        return setup

    def run(self, heats: Sequence[Heat]) -> list[Outcome]:
        timers = [self._timer(heat.tokens) for heat in heats]
        needs = [timer.kernels.remote(heat) for timer, heat in zip(timers, heats, strict=True)]
        runs = []
        for timer, heat, need in zip(timers, heats, needs, strict=True):
            kernels = [(c, k) for c, kernels in self._get(need).items() for k in kernels]
            builds = [self._build(kernel) for _, kernel in kernels]
            runs.append(timer.run.remote(heat, [config for config, _ in kernels], *builds))
        outcomes: list[Outcome] = self._get(runs)
        return outcomes

    def stop(self) -> None:
        actors = [*self._timers, *filter(None, [self._compiler])]
        stops = [actor.stop.remote() for actor in actors]
        self._ray.wait(stops, num_returns=len(stops), timeout=5)

    def _timer(self, tokens: int) -> Any:
        """A token count stays on one GPU, since two of a type differ by more than rivals do."""
        turn = self._timers[len(self._timer_for) % len(self._timers)]
        return self._timer_for.setdefault(tokens, turn)

    def _build(self, kernel: Kernel) -> Any:
        assert self._compiler is not None
        if kernel not in self._builds:
            self._builds[kernel] = self._compiler.compile.remote(kernel)
        return self._builds[kernel]

    def _get(self, references: Any) -> Any:
        try:
            return self._ray.get(references)
        except self._ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None)
            if isinstance(cause, EngineError):
                raise EngineError(f"The engine failed: {cause}") from None
            if isinstance(cause, MoetuneError):
                raise cause from None
            raise EngineError(f"Ray failed: {summary(cause or error)}") from error
