"""The advice that follows from a comparison of backends."""

import json

import pytest

from moetune._output.html import render_report
from moetune._records.backend_comparison import BackendComparison, advise
from moetune._records.options import Options
from tests.samples import QWEN, result, write_json
from tests.world import World


def comparison(**times):
    by_count = {name: dict(enumerate(each, 1)) for name, each in times.items()}
    return BackendComparison(times=by_count, not_run={}, permutes={})


def test_a_slight_lead_changes_neither_the_lead_nor_the_flag():
    close = comparison(triton=[100, 100, 100], marlin=[99.5, 97, 100.5])
    assert close.leads == {1: "triton", 2: "marlin"}
    assert comparison(triton=[6], marlin=[5.5]).leads == {1: "triton"}
    assert str(advise([close])) == (
        "Recommended: --moe-backend triton (the best other, marlin, is 1.01x as fast)."
    )


def test_a_backend_that_refuses_one_shape_is_not_recommended():
    first = comparison(triton=[100], marlin=[50], cutlass=[80])
    assert advise([first]).backend == "marlin"
    assert advise([first, comparison(triton=[100], cutlass=[80])]).backend == "cutlass"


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
