"""`moetune export` beside the real engines' packages."""

import pytest

from hack.paths import SGLANG, VLLM
from moetune import MoetuneError
from moetune._export.run import export
from moetune._export.targets import Target, locate
from tests.samples import result


@pytest.fixture(autouse=True)
def _engines(monkeypatch):
    monkeypatch.setenv("MOETUNE_ENGINE_PYTHON", str(VLLM / "bin" / "python"))
    monkeypatch.setenv("MOETUNE_ENGINE_ENV_PYTHONPATH", str(SGLANG))


@pytest.mark.parametrize(
    ("target", "bundled", "version"),
    [(Target.VLLM, "E=*.json", "0.36.0"), (Target.SGLANG, "configs/triton_*/E=*.json", "1.0.1")],
)
def test_the_engines_own_folder_is_found(target, bundled, version):
    folder, installed = locate(target, None)
    assert len(list(folder.glob(bundled))) > 100
    assert installed.engine_version == version


def test_a_run_of_another_build_stays_out():
    with pytest.raises(MoetuneError, match=r"here is another build: 0\.36\.0 with Triton"):
        export([result()], Target.VLLM)
