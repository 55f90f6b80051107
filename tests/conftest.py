import os
import signal
import subprocess
import sys

import pytest

from tests.hub import serve_hub

# Before any test imports them: these libraries would otherwise look beyond this machine.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    HF_ENDPOINT="http://127.0.0.1:1",
    HF_HUB_DISABLE_TELEMETRY="1",
    OPENBLAS_NUM_THREADS="1",
)
# A run that is killed must still end the servers that its fixtures started.
signal.signal(signal.SIGTERM, signal.default_int_handler)


@pytest.fixture
def moetune(tmp_path):
    """Runs the command as a user does."""

    def run(*args, **env):
        return subprocess.run(
            [sys.executable, "-m", "moetune", *map(str, args)],
            env=os.environ | {"HF_HOME": str(tmp_path / "hf")} | env,
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )

    return run


@pytest.fixture(scope="session")
def hub():
    with serve_hub() as endpoint:
        yield endpoint
