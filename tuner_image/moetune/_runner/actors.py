"""The Ray actors: one that times on each GPU, and one that compiles on the other CPUs."""

from dataclasses import replace
from typing import Any

from moetune._base.errors import EngineError, MoetuneError
from moetune._kernel.benchmark import BenchmarkRequest, Failure, Outcome
from moetune._kernel.candidate import Candidate, Prepared
from moetune._kernel.protocol import Kernel, Workers
from moetune._kernel.setup import BenchmarkSpec, Environment, KernelInfo
from moetune._runner.process import START_SECONDS, EngineProcess, WorkerEnv


class TimingActor:
    """Drives one timer process. After a crash or a hang it starts another, and loads again."""

    def __init__(self, worker_env: WorkerEnv, workers: Workers) -> None:
        self._worker_env, self._workers = worker_env, workers
        self._process: EngineProcess
        self._loaded: BenchmarkSpec | None = None
        self._fatal: dict[Candidate, Failure] = {}
        self._backends: list[str] = []  # that are prepared

    def place(self) -> tuple[str, str | None]:
        """Return the actor's node and GPU."""
        import ray

        # Not from Ray's variables, which vLLM's ROCm image tells it to leave unset.
        context = ray.get_runtime_context()
        return str(context.get_node_id()), next(iter(context.get_accelerator_ids()["GPU"]), None)

    def start(self, ready: EngineProcess | None = None) -> None:
        _, gpu = self.place()
        self._process = ready or EngineProcess(self._worker_env.on_gpu(gpu), self._workers.timer)

    def environment(self) -> Environment:
        environment: Environment = self._process.call("environment")
        return environment

    def load(self, spec: BenchmarkSpec) -> KernelInfo:
        if spec != self._loaded:
            self._loaded, self._fatal = spec, {}
        self._backends = []
        kernel_info: KernelInfo = self._process.call("load", spec)
        return kernel_info

    def kernels(self, request: BenchmarkRequest) -> dict[Candidate, list[Kernel]]:
        reply = self._attempt("kernels", request, {})
        return {} if isinstance(reply, Failure) else reply

    def run(
        self, request: BenchmarkRequest, owners: list[Candidate], *builds: Failure | None
    ) -> Outcome:
        """Run a request, once Ray has finished `builds`, the compilations for `owners`."""
        failed = {c: build for c, build in zip(owners, builds, strict=True) if build}
        reply = self._attempt("run", request, failed)
        ran = dict.fromkeys(request.configs, reply) if isinstance(reply, Failure) else reply
        outcome = ran | failed | self._fatal
        return {config: outcome[config] for config in request.configs}

    def ask(self, method: str, *args: object) -> Any:
        """Call the timer with a long timeout, since another backend may build its kernels first."""
        try:
            return self._process.call(method, *args)
        except EngineError as error:
            self._restart()
            return Failure(str(error))
        except MoetuneError as error:
            return Failure(str(error))

    def prepare(self, backend: str) -> Prepared | Failure:
        prepared: Prepared | Failure = self.ask("prepare", backend)
        self._backends += [] if isinstance(prepared, Failure) else [backend]
        return prepared

    def release(self, backend: str) -> None:
        if backend in self._backends:
            self._backends.remove(backend)
            self.ask("release", backend)

    def stop(self) -> None:
        self._process.close()
        self._worker_env.clean_up()

    def _attempt(
        self, method: str, request: BenchmarkRequest, failed: dict[Candidate, Failure]
    ) -> Any:
        configs = tuple(c for c in request.configs if c not in failed and c not in self._fatal)
        if not configs:
            return {}
        try:
            rest = replace(request, configs=configs)
            return self._process.call(method, rest, timeout_seconds=self._workers.timeout_seconds)
        except EngineError as error:
            failure = Failure(str(error))
        if len(configs) == 1:  # Among several, the culprit is not known.
            self._fatal[configs[0]] = failure
        self._restart()
        return failure

    def _restart(self) -> None:
        assert self._loaded is not None
        self._process.close()
        self.start()
        self._process.call("load", self._loaded)
        for backend in self._backends:
            self._process.call("prepare", backend)


class CompileActor:
    """Compiles kernels, with a thread and a forked worker for each of its CPUs."""

    def __init__(
        self, worker_env: WorkerEnv, workers: Workers, cpus: int, ready: EngineProcess | None
    ) -> None:
        assert workers.compiler is not None
        self._process = ready or EngineProcess(worker_env, workers.compiler, forks=cpus)
        self._worker_env, self._timeout_seconds = worker_env, workers.timeout_seconds

    def compile(self, kernel: Kernel) -> Failure | None:
        try:
            self._process.call(
                "compile", kernel, timeout_seconds=self._timeout_seconds, wait=START_SECONDS
            )
        except EngineError as error:
            return Failure(f"failed to compile: {error}")
        return None

    def stop(self) -> None:
        self._process.close()
        self._worker_env.clean_up()
