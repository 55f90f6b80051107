"""Compares made-up backends, on real Ray and real processes."""

import json
from dataclasses import replace

import pytest

from hack.paths import ROOT
from moetune import MoetuneError, Result
from moetune._cli.tuning import _finish
from moetune._kernel.protocol import WorkerFactory, Workers
from moetune._output.html import render_report
from moetune._records.options import Options
from moetune._records.search_space import SearchSpace
from moetune._records.server import ServerWork
from moetune._tuning import run as tuning
from tests import faulty_engine
from tests.samples import FAST, SHAPE
from tests.whole_engine import WORKERS

CONTEXT = tuning.RunContext(
    Workers(WorkerFactory(faulty_engine.__name__, "BackendTimer"), None, needs_gpu=False)
)


OPTIONS = Options(tokens=(1, 64, 512, 4096), search_space=SearchSpace(configs=[FAST.settings()]))


@pytest.fixture(scope="module")
def compared():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MOETUNE_ENGINE_ENV_PYTHONPATH", str(ROOT))
        done = tuning.run([SHAPE], OPTIONS.model_copy(update={"compare_backends": True}), CONTEXT)
        yield Result.model_validate_json(done.model_dump_json())


def test_a_backend_that_is_missing_or_crashes_costs_only_itself(compared):
    found = compared.shapes[0].standings
    assert found.times == {
        "triton": {1: 128, 64: 128, 512: 128, 4096: 128},
        "cutlass": {1: 160, 64: 160, 512: 64, 4096: 64},
    }
    assert found.not_run["absent"] == "not installed"
    assert found.not_run["fatal"].startswith("crashed")


def test_it_says_who_leads_where_and_what_to_use(compared, capsys):
    _finish(compared, None, as_json=False)
    shown = capsys.readouterr().out
    for text in (
        "triton leads at first, cutlass from 512 tokens.",
        "Not run: absent: not installed.",
        "Permute: Triton leads at first, CUDA from 64 tokens.",
        "Unpermute: CUDA leads throughout.",
        "Recommended: --moe-backend cutlass (1.26x as fast as tuned Triton).",
    ):
        assert text in shown
        assert text in render_report(compared)
    _finish(compared, None, as_json=True)
    data = json.loads(capsys.readouterr().out)
    assert data["recommended"]["flag"] == "--moe-backend cutlass"
    assert data["shapes"][0]["leads"] == {"1": "triton", "512": "cutlass"}


def test_an_earlier_tuning_is_compared_only_on_its_own_engine(compared):
    other = replace(compared.environment, triton_version="9")
    with pytest.raises(MoetuneError, match=r"is of simulated, vLLM 0, Triton 9.*Tune again"):
        tuning.compare(compared.model_copy(update={"environment": other}), CONTEXT)


def test_a_tuning_is_reused_without_its_comparison(compared):
    again = tuning.run([SHAPE], OPTIONS, replace(CONTEXT, earlier=[compared]))
    assert (again.shapes[0].reused, again.advice) == (True, None)


def test_every_tuning_times_the_servers_own_backend_once_within_its_limit(monkeypatch, capsys):
    monkeypatch.setenv("MOETUNE_ENGINE_ENV_PYTHONPATH", str(ROOT))
    options, context = OPTIONS.model_copy(update={"tokens": None}), tuning.RunContext(WORKERS)
    server = ServerWork(token_limit=64)
    done = tuning.run([SHAPE], options, context, server)
    assert (done.options, done.shapes[0].rows[-1].tokens) == (options, 64)
    _finish(done, None, as_json=False)
    assert (
        "VLLM_CUTLASS: 1.25x in the MoE layer, with --moe-backend=triton" in capsys.readouterr().out
    )

    monkeypatch.setattr(tuning, "open_benchmarker", None)
    again = tuning.run([SHAPE], options, replace(context, earlier=[done]), server)
    assert (again.shapes[0].reused, again.shapes[0].default) == (True, done.shapes[0].default)
