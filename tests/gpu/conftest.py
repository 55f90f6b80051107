import shutil
from importlib.util import find_spec

import pytest


@pytest.fixture(autouse=True, scope="module")
def _needs_gpu(request):
    engine = getattr(request.module, "ENGINE", "vllm")
    if not (shutil.which("nvidia-smi") and find_spec(engine)):
        pytest.skip(f"needs a GPU and {engine}")
