"""The Ray actors: one that times on each GPU, and one that compiles on the other CPUs."""

import os
from dataclasses import replace
from typing import Any

from moetune._base.errors import EngineError, MoetuneError
from moetune._kernel.benchmark import Failure, Heat, Outcome
from moetune._kernel.config import Config
from moetune._kernel.protocol import Kernel, Workers
from moetune._kernel.setup import Environment, Load, Setup
from moetune._runner.prestart import GPU_VARIABLE
from moetune._runner.process import START_SECONDS, EngineProcess, Host


class TimingActor:
    """Outlives its process: after a crash or a hang it starts another and loads the shape again."""

    def __init__(self, host: Host, workers: Workers) -> None:
        self._host, self._workers = host, workers
        self._process: EngineProcess
        self._loaded: Load | None = None
        self._fatal: dict[Config, Failure] = {}

    def place(self) -> tuple[str, str | None]:
        """Its node and its GPU."""
        import ray

        gpu = os.environ.get(GPU_VARIABLE) if self._workers.needs_gpu else None
        return str(ray.get_runtime_context().get_node_id()), gpu

    def start(self, ready: EngineProcess | None = None) -> None:
        self._process = ready or EngineProcess(self._host, self._workers.timer)

    def environment(self) -> Environment:
        environment: Environment = self._process.call("environment", patience=START_SECONDS)
        return environment

    def load(self, load: Load) -> Setup:
        if load != self._loaded:
            self._loaded, self._fatal = load, {}
        setup: Setup = self._process.call("load", load, patience=START_SECONDS)
        return setup

    def kernels(self, heat: Heat) -> dict[Config, list[Kernel]]:
        reply = self._attempt("kernels", heat, {})
        return {} if isinstance(reply, Failure) else reply

    def run(self, heat: Heat, owners: list[Config], *builds: Failure | None) -> Outcome:
        """Ray calls this once `builds`, the compilations for `owners`, have ended."""
        failed = {c: build for c, build in zip(owners, builds, strict=True) if build}
        reply = self._attempt("run", heat, failed)
        ran = dict.fromkeys(heat.configs, reply) if isinstance(reply, Failure) else reply
        outcome = ran | failed | self._fatal
        return {config: outcome[config] for config in heat.configs}

    def ask(self, method: str, *args: object) -> Any:
        """With much patience, since another backend may build its kernels first."""
        try:
            return self._process.call(method, *args, patience=START_SECONDS)
        except EngineError as error:
            self._restart()
            return Failure(str(error))
        except MoetuneError as error:
            return Failure(str(error))

    def stop(self) -> None:
        self._process.close()
        self._host.clean_up()

    def _attempt(self, method: str, heat: Heat, failed: dict[Config, Failure]) -> Any:
        configs = tuple(c for c in heat.configs if c not in failed and c not in self._fatal)
        if not configs:
            return {}
        try:
            rest = replace(heat, configs=configs)
            return self._process.call(method, rest, patience=self._workers.patience)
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
        self.load(self._loaded)


class CompileActor:
    """Has a thread and a forked worker for each of its CPUs."""

    def __init__(
        self, host: Host, workers: Workers, cpus: int, ready: EngineProcess | None
    ) -> None:
        assert workers.compiler is not None
        self._process = ready or EngineProcess(host, workers.compiler, forks=cpus)
        self._host, self._patience = host, workers.patience

    def compile(self, kernel: Kernel) -> Failure | None:
        try:
            self._process.call("compile", kernel, patience=self._patience, wait=START_SECONDS)
        except EngineError as error:
            return Failure(f"failed to compile: {error}")
        return None

    def stop(self) -> None:
        self._process.close()
        self._host.clean_up()
