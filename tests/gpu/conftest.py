import shutil

import pytest


@pytest.fixture(autouse=True, scope="session")
def _needs_gpu():
    if not shutil.which("nvidia-smi"):
        pytest.skip("needs a GPU and an engine")
