"""Starts the engine's processes before Ray, so that the two slow starts overlap."""

import os
from dataclasses import replace
from pathlib import Path

from moetune._kernel.protocol import Workers
from moetune._runner.cpus import usable_cpus
from moetune._runner.process import GPU_VARIABLES, EngineProcess, WorkerEnv

_MAX_COMPILERS = 32  # A batch has no more kernels than this, and each fork needs memory.


def compile_workers(cpus: int, timers: int) -> int:
    return min(max(cpus - timers, 1), _MAX_COMPILERS)


class PrestartedWorkers:
    """The processes that Ray's actors will probably need. An actor without one starts its own."""

    def __init__(self, worker_env: WorkerEnv, workers: Workers) -> None:
        # As Ray does for its actors. torch would start a thread for each of the node's CPUs.
        threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1")}
        self._worker_env = worker_env = replace(worker_env, env={**threads, **worker_env.env})
        # By the GPU that each sees.
        self.timers: dict[str | None, EngineProcess] = {}
        for gpu in _likely_gpus() if workers.needs_gpu else [None]:
            self.timers[gpu] = EngineProcess(worker_env.on_gpu(gpu), workers.timer)
        self.compiler = None
        if workers.compiler and self.timers:
            forks = compile_workers(usable_cpus(), 1)
            self.compiler = EngineProcess(worker_env, workers.compiler, forks)

    def close(self) -> None:
        for process in filter(None, [*self.timers.values(), self.compiler]):
            process.close()
        self._worker_env.clean_up()


def _likely_gpus() -> list[str]:
    for name in GPU_VARIABLES:
        if name in os.environ:
            return list(dict.fromkeys(filter(None, os.environ[name].split(","))))
    return [str(index) for index, _ in enumerate(Path("/dev").glob("nvidia[0-9]*"))]
