"""Says which workers tune each engine."""

from collections.abc import Mapping

from moetune._formats.engine import Engine, Feature
from moetune._formats.engines import ENGINES
from moetune._kernel.protocol import WorkerFactory, Workers


def _workers_of(engine: Engine) -> Workers:
    compiler = "moetune._worker.gpu.triton_cache", "TritonCompiler"
    asker = WorkerFactory(f"{engine.worker_package}.start", "start_asker")
    server = WorkerFactory(f"{engine.worker_package}.start", "start_server")
    return Workers(
        timer=WorkerFactory(f"{engine.worker_package}.start", "start_timer"),
        compiler=WorkerFactory(*compiler, (engine.kernel_module,)),
        needs_gpu=True,
        probe=WorkerFactory("moetune._worker.probe", "Probe", (engine.name,)),
        asker=asker if Feature.ASK in engine.features else None,
        server=server if Feature.VERIFY in engine.features else None,
        timeout_seconds=engine.timeout_seconds,
    )


WORKERS: Mapping[str, Workers] = {name: _workers_of(engine) for name, engine in ENGINES.items()}
