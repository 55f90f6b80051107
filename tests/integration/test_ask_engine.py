"""A tuning that is given a server's arguments. The engine's answer is made up."""

from dataclasses import replace

import pytest

from hack.paths import ROOT
from moetune._base.errors import MoetuneError, NothingToTuneOnGpuError
from moetune._formats.vllm import ENGINE
from moetune._kernel.protocol import WorkerFactory
from moetune._kernel.setup import Backend, ServedLayer
from moetune._output.text import opening
from moetune._records.options import Options
from moetune._records.server import ServerWork, pack
from moetune._tuning.ask_engine import Question
from moetune._tuning.replay import read_recording, replay_workers
from moetune._tuning.run import RunContext, run
from tests.samples import H100_RECORDING, QWEN, SHAPE, TRITON

SERVER = ServerWork(flags=[()], packed_files=pack({"config.json": QWEN}))
OTHER = Backend(name="FLASHINFER", reads_files=False, flag="--moe-backend triton")
NARROW = replace(SHAPE, intermediate=384)


@pytest.fixture(autouse=True)
def _finds_the_stand_in(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


def asker(answer):
    return WorkerFactory("tests.asker", "Asker", (answer,))


def ask(answer, planned=(SHAPE,), server=SERVER):
    return Question(ENGINE, server, asker(answer)).answer(planned)


def test_the_engines_shape_and_backend_are_tuned_in_place_of_the_plans():
    options = Options(effort="quick")
    workers = replay_workers(options, read_recording(H100_RECORDING))
    workers = replace(workers, asker=asker({(): [ServedLayer(SHAPE, OTHER)]}))
    result = run([NARROW], options, RunContext(workers), SERVER)
    assert [(each.shape, each.backend) for each in result.shapes] == [(SHAPE, OTHER)]
    assert "than moetune plan, which finds E=128 N=384" in " ".join(opening(result))


def test_each_layout_is_asked_and_the_commonest_layer_gets_a_shared_file():
    rare = ServedLayer(replace(SHAPE, top_k=2), TRITON, 1)
    answers = {(): [rare, ServedLayer(SHAPE, TRITON, 47), ServedLayer(None, OTHER, 3)]}
    answers["--tensor-parallel-size=2",] = [ServedLayer(NARROW, TRITON)]
    server = SERVER.model_copy(update={"flags": tuple(answers)})
    answer = ask(answers, [SHAPE, NARROW], server)
    assert (answer.shapes, answer.planning.note) == ([SHAPE, NARROW], "")


def test_if_the_engine_cannot_answer_the_plan_is_tuned_and_that_is_said():
    answer = ask(ValueError("needs its own code"))
    assert (answer.shapes, answer.planning.source) == ((SHAPE,), "plan")
    assert "not asked for the server's layers: ValueError: needs its own" in answer.planning.note
    with pytest.raises(MoetuneError, match=r"No size\. vLLM was not asked"):
        ask(ValueError(), (), SERVER.model_copy(update={"plan_error": "No size."}))


@pytest.mark.parametrize(
    ("layers", "error", "why"),
    [
        ([], MoetuneError, "builds no mixture-of-experts layer"),
        ([ServedLayer(None, OTHER)], NothingToTuneOnGpuError, "with FLASHINFER, and its Triton"),
        ([ServedLayer(SHAPE, replace(TRITON, name="BATCHED_TRITON"))], MoetuneError, "batched"),
    ],
)
def test_a_server_with_nothing_to_tune_is_named(layers, error, why):
    with pytest.raises(error, match=why):
        ask({(): layers})
