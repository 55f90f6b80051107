"""An engine's description alone decides how it is planned, checked and mounted."""

from dataclasses import replace
from importlib.util import find_spec

import pytest

from moetune import MoetuneError, plan
from moetune._export.targets import Target
from moetune._formats.engines import ENGINES, EngineName
from moetune._records.options import Options
from moetune_operator._injection.inject import inject
from tests.samples import IMAGE, QWEN_FP8, SHAPE, write_json
from tests.world import World


@pytest.fixture
def _vllm_described_as_sglang(monkeypatch):
    monkeypatch.setitem(ENGINES, "vllm", replace(ENGINES["sglang"], name="vllm", title="Other"))


def test_every_engine_has_a_name_a_worker_package_and_an_export_target():
    assert list(ENGINES) == list(EngineName)
    for name, engine in ENGINES.items():
        assert find_spec(f"{engine.worker_package}.start")
        assert Target(name).engines == [engine]


@pytest.mark.usefixtures("_vllm_described_as_sglang")
def test_planning_and_options_go_by_the_description_and_not_by_the_name(tmp_path):
    model = write_json(tmp_path / "config.json", QWEN_FP8)
    assert plan(model, tp=8)[0].down_block_shape == (128, 32)
    with pytest.raises(MoetuneError, match="Other's data parallelism"):
        plan(model, dp=2)
    with pytest.raises(MoetuneError, match="not for Other"):
        Options(compare_backends=True).check([SHAPE])


@pytest.mark.usefixtures("_vllm_described_as_sglang")
def test_mounting_goes_by_the_description_and_not_by_the_name():
    world = World()
    world.succeed()
    spec = inject({"containers": [{"name": "s", "image": IMAGE}]}, "qwen3", world.status).spec
    assert spec["containers"][0]["env"][0]["name"] == "SGLANG_MOE_CONFIG_DIR"
    assert 'find_spec("vllm")' in spec["initContainers"][0]["command"][3]
