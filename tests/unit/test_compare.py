"""Real Ray and real processes, with made-up backends."""

import json
from dataclasses import replace

import pytest

from hack.paths import ROOT
from moetune import MoetuneError, Result
from moetune._cli.tuning import _finish
from moetune._kernel.protocol import Recipe, Workers
from moetune._output.html import render_report
from moetune._records.backend_comparison import Standings, advise
from moetune._records.options import Options, SearchSpace
from moetune._tuning import run as tuning
from tests import faulty_engine
from tests.samples import FAST, QWEN, SHAPE, result, write_json
from tests.unit.world import World

MEANS = tuning.Means(Workers(Recipe(faulty_engine.__name__, "Rivals"), None, needs_gpu=False))
OPTIONS = Options(tokens=(1, 64, 512, 4096), search_space=SearchSpace(configs=[FAST.settings()]))


@pytest.fixture(scope="module")
def compared():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MOETUNE_ENGINE_ENV_PYTHONPATH", str(ROOT))
        done = tuning.run([SHAPE], OPTIONS.model_copy(update={"compare_backends": True}), MEANS)
        yield Result.model_validate_json(done.model_dump_json())


def standings(**times):
    by_count = {name: dict(enumerate(each, 1)) for name, each in times.items()}
    return Standings(times=by_count, not_run={}, permutes={})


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
        tuning.compare(compared.model_copy(update={"environment": other}), MEANS)


def test_a_tuning_is_reused_without_its_comparison(compared):
    again = tuning.run([SHAPE], OPTIONS, replace(MEANS, earlier=[compared]))
    assert (again.shapes[0].reused, again.advice) == (True, None)


def test_a_slight_lead_changes_neither_the_lead_nor_the_flag():
    close = standings(triton=[100, 100, 100], marlin=[99.5, 97, 100.5])
    assert close.leads == {1: "triton", 2: "marlin"}
    assert standings(triton=[6], marlin=[5.5]).leads == {1: "triton"}
    assert str(advise([close])) == (
        "Recommended: --moe-backend triton (the best other, marlin, is 1.01x as fast)."
    )


def test_a_backend_that_refuses_one_shape_is_not_recommended():
    first = standings(triton=[100], marlin=[50], cutlass=[80])
    assert advise([first]).backend == "marlin"
    assert advise([first, standings(triton=[100], cutlass=[80])]).backend == "cutlass"


def test_a_reason_stays_text_in_the_page():
    assert "<b>no" not in render_report(result(options=Options(compare_backends=True)))


def test_the_status_recommends_a_flag_that_no_pod_is_given():
    world = World(tuning={"compareBackends": True})
    world.succeed()
    (device,) = world.status.devices
    assert device.recommended_flag == "--moe-backend cutlass"
    assert "triton leads at first, cutlass from 512 tokens" in device.comparison
    assert "Recommended: --moe-backend cutlass" in world.status.message
    assert "cutlass" not in json.dumps([m.manifest() for m in world.status.mounts])


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "Name a model"),
        (["config.json", "--configs", "."], "--configs takes no model"),
        (["--configs", ".", "--tp", "2"], "--configs takes no model"),
        (["--configs", "absent"], "Cannot read absent"),
        (["--configs", "."], "is a replay"),
    ],
)
def test_bad_input_is_refused_before_any_work(moetune, tmp_path, args, message):
    write_json(tmp_path / "config.json", QWEN)
    result(replay=True).write(tmp_path)
    done = moetune("compare", *args)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, message in line) == (2, True)
