"""Real Ray and real processes, with faults put in."""

from contextlib import closing
from pathlib import Path

import pytest

from hack.paths import ROOT
from hack.processes import wait_for
from moetune import MoetuneError
from moetune._cli import task
from moetune._kernel.benchmark import BenchmarkRequest, Timing
from moetune._kernel.protocol import WorkerFactory, Workers
from moetune._kernel.setup import BenchmarkSpec
from moetune._records.options import Options
from moetune._records.task import TASK_VARIABLE, Task, TuneWork
from moetune._runner.process import EngineProcess, WorkerEnv
from moetune._runner.ray_benchmarker import open_benchmarker
from moetune._runner.workers import WORKERS
from tests import faulty_engine as faults
from tests.samples import SHAPE

FINE = Timing(((128.0,),))


@pytest.fixture(scope="module")
def benchmarker():
    factories = [WorkerFactory(faults.__name__, name) for name in ("Timer", "Compiler")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MOETUNE_ENGINE_ENV_PYTHONPATH", str(ROOT))
        with open_benchmarker(
            Workers(*factories, needs_gpu=False, timeout_seconds=3)
        ) as benchmarker:
            benchmarker.load(BenchmarkSpec(SHAPE, (8,)))
            yield benchmarker


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (faults.NO_COMPILE, "failed to compile: ValueError: PassManager::run failed"),
        (faults.COMPILER_DIES, "failed to compile: crashed"),
        (faults.COMPILER_HANGS, "failed to compile: crashed"),
        (faults.RAISES, "illegal memory access"),
        (faults.DIES, "crashed"),
        (faults.HANGS, "hung"),
    ],
)
def test_a_bad_candidate_costs_only_itself(benchmarker, bad, reason):
    requests = [
        BenchmarkRequest((config,), tokens, 1) for tokens in (1, 8) for config in (bad, faults.GOOD)
    ]
    first, good, again, also_good = benchmarker.run(requests)
    assert reason in first[bad].reason
    assert again == first
    assert good == also_good == {faults.GOOD: FINE}
    # It is not run again, so it cannot spoil an interleaved benchmark.
    assert benchmarker.run([BenchmarkRequest((faults.GOOD, bad), 8, 1)]) == [good | first]


def test_a_pod_on_a_gpu_with_nothing_to_tune_reports_that_and_succeeds(monkeypatch):
    reports = []
    work = TuneWork(shapes=[SHAPE], options=Options())
    workers = Workers(WorkerFactory(faults.__name__, "WithoutFp8"), None, needs_gpu=False)
    process = EngineProcess(WorkerEnv("test", {"PYTHONPATH": str(ROOT)}), workers.timer)
    spec = BenchmarkSpec(SHAPE, (8,))
    monkeypatch.setattr(
        task, "_tune_shapes", lambda *_: process.call("load", spec, timeout_seconds=60)
    )
    monkeypatch.setattr(task.Reporter, "_deliver", lambda self, data: reports.append(data))
    monkeypatch.setenv(TASK_VARIABLE, Task(namespace="a", report="b", work=work).model_dump_json())
    with closing(process):
        task.run_task()
    assert reports[-1]["skipped"] == "There is nothing to tune on this GPU."


def test_an_image_without_vllm_is_named():
    process = EngineProcess(WorkerEnv("test"), WORKERS["vllm"].timer)
    with pytest.raises(MoetuneError, match="vLLM is not installed"):
        process.call("environment", timeout_seconds=60)
    process.close()


def test_the_engines_process_ends_when_its_parent_is_gone():
    worker_env = WorkerEnv("test", {"PYTHONPATH": str(ROOT)})
    process = EngineProcess(worker_env, WorkerFactory(faults.__name__, "Timer"), forks=2)
    fork = str(process.call("pid", timeout_seconds=60))
    process._child.stdin.close()
    assert process._child.wait(30) == 0
    wait_for("the fork to end", lambda: not Path("/proc", fork, "cwd").exists(), 30)
    process.close()
