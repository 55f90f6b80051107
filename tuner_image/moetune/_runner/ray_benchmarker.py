"""Implements `Benchmarker` on Ray. A request is timed as soon as its kernels are compiled."""

import secrets
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property, partial
from typing import Any

from moetune._base.errors import EngineError, MoetuneError, summary
from moetune._formats.engines import describe
from moetune._kernel.benchmark import BenchmarkRequest, Failure, Outcome
from moetune._kernel.candidate import Prepared
from moetune._kernel.protocol import Kernel, Workers
from moetune._kernel.setup import BenchmarkSpec, Environment, KernelInfo
from moetune._runner.actors import CompileActor, TimingActor
from moetune._runner.prestart import PrestartedWorkers, compile_workers
from moetune._runner.process import EngineProcess, WorkerEnv
from moetune._runner.ray_runtime import connected_ray, local_ray, local_worker_env


@contextmanager
def open_benchmarker(
    workers: Workers, ray_address: str | None = None
) -> Iterator["RayBenchmarker"]:
    with ExitStack() as stack:
        if ray_address:  # On another machine, the engine is whatever that node's variables say.
            worker_env, ready = WorkerEnv(secrets.token_hex(8)), None
            ray = stack.enter_context(connected_ray(ray_address))
        else:
            worker_env = local_worker_env()
            ready = stack.enter_context(closing(PrestartedWorkers(worker_env, workers)))
            ray = stack.enter_context(local_ray())
        benchmarker = RayBenchmarker(ray, worker_env, workers, ready)
        stack.callback(benchmarker.stop)
        yield benchmarker


def probe(workers: Workers) -> Environment | None:
    """Return the environment without starting the timers, or None if that is not possible."""
    try:
        with closing(EngineProcess(local_worker_env(), workers.probe or workers.timer)) as process:
            environment: Environment = process.call(
                "environment", timeout_seconds=workers.timeout_seconds
            )
    except MoetuneError:
        return None
    return environment


class RayBenchmarker:
    def __init__(
        self, ray: Any, worker_env: WorkerEnv, workers: Workers, ready: PrestartedWorkers | None
    ) -> None:
        gpus = int(ray.available_resources().get("GPU", 0)) if workers.needs_gpu else 0
        if workers.needs_gpu and not gpus:
            if ray.cluster_resources().get("GPU"):
                raise MoetuneError("Every GPU of the Ray cluster is in use.")
            raise MoetuneError(
                "No GPU is visible, and tuning needs one. Check nvidia-smi and "
                "CUDA_VISIBLE_DEVICES, or in a pod the node's GPU driver and runtime class."
            )
        self._ray = ray
        timer = ray.remote(TimingActor).options(
            num_gpus=min(gpus, 1), num_cpus=0, allow_out_of_order_execution=True
        )
        self._timers = [timer.remote(worker_env, workers) for _ in range(max(gpus, 1))]
        self._nodes = self._start_timers(dict(ready.timers) if ready else {})
        compiler = ready.compiler if ready else None
        self._compilers = (
            self._start_compilers(worker_env, workers, compiler) if workers.compiler else {}
        )
        self._builds: dict[tuple[str, Kernel], Any] = {}
        self._timer_for: dict[int, int] = {}

    @cached_property
    def environment(self) -> Environment:
        found: list[Environment] = self._get([timer.environment.remote() for timer in self._timers])
        if len(kinds := set(map(describe, found))) > 1:
            raise MoetuneError(
                f"The GPUs differ ({'; '.join(sorted(kinds))}). "
                "Choose one type, as with CUDA_VISIBLE_DEVICES."
            )
        return found[0]

    def load(self, spec: BenchmarkSpec) -> KernelInfo:
        setups: list[KernelInfo] = self._get([timer.load.remote(spec) for timer in self._timers])
        return max(setups, key=lambda kernel_info: kernel_info.shared_with is not None)

    def run(self, requests: Sequence[BenchmarkRequest]) -> list[Outcome]:
        return self.start(requests)()

    def start(self, requests: Sequence[BenchmarkRequest]) -> Callable[[], list[Outcome]]:
        assigned = [(self._index(request.tokens), request) for request in requests]
        needs = [self._timers[index].kernels.remote(request) for index, request in assigned]
        runs = []
        for (index, request), need in zip(assigned, needs, strict=True):
            kernels = [(c, k) for c, kernels in self._get(need).items() for k in kernels]
            builds = [self._build(self._nodes[index], kernel) for _, kernel in kernels]
            runs.append(self._timers[index].run.remote(request, [c for c, _ in kernels], *builds))
        return partial(self._get, runs)

    def ask(self, method: str, *args: object) -> Any:
        return self._get(self._timers[0].ask.remote(method, *args))

    def prepare(self, backend: str) -> Prepared | Failure:
        found: list[Prepared | Failure] = self._get(
            [t.prepare.remote(backend) for t in self._timers]
        )
        return max(found, key=lambda each: isinstance(each, Failure))

    def release(self, backend: str) -> None:
        self._get([timer.release.remote(backend) for timer in self._timers])

    def stop(self) -> None:
        stops = [actor.stop.remote() for actor in [*self._timers, *self._compilers.values()]]
        self._ray.wait(stops, num_returns=len(stops), timeout=5)

    def _start_timers(self, ready: dict[str | None, EngineProcess]) -> list[str]:
        """Start the timers, and return the node of each."""
        places = self._get([timer.place.remote() for timer in self._timers])
        own = [ready.pop(gpu, None) for _, gpu in places]
        for unwanted in ready.values():
            unwanted.close()
        self._get([timer.start.remote(p) for timer, p in zip(self._timers, own, strict=True)])
        return [node for node, _ in places]

    def _start_compilers(
        self, worker_env: WorkerEnv, workers: Workers, ready: EngineProcess | None
    ) -> dict[str, Any]:
        """Start a compiler on each node that times, since the cache must be on that node."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        cpus = {node["NodeID"]: int(node["Resources"].get("CPU", 0)) for node in self._ray.nodes()}
        compilers = {}
        for node, timers in Counter(self._nodes).items():
            spare = compile_workers(cpus[node], timers)
            actor = self._ray.remote(CompileActor).options(
                num_cpus=0,  # A reservation could wait for ever on a cluster that others use.
                max_concurrency=spare,
                scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
            )
            compilers[node] = actor.remote(worker_env, workers, spare, ready)
        return compilers

    def _index(self, tokens: int) -> int:
        """Return a token count's one timer. Two GPUs differ by more than good configs do."""
        return self._timer_for.setdefault(tokens, len(self._timer_for) % len(self._timers))

    def _build(self, node: str, kernel: Kernel) -> Any:
        if (node, kernel) not in self._builds:
            self._builds[node, kernel] = self._compilers[node].compile.remote(kernel)
        return self._builds[node, kernel]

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
