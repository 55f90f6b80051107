"""A private Ray instance that talks to nothing beyond this machine."""

import logging
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from moetune._errors import EngineError, MoetuneError, summary
from moetune._measure.cpus import usable_cpus
from moetune._measure.process import Host

ENGINE_PYTHON = "MOETUNE_ENGINE_PYTHON"
# A variable of this prefix holds the engine's value of one that differs for us.
ENGINE_PREFIX = "MOETUNE_ENGINE_ENV_"
_LONGEST_TMP = 22  # Ray's sockets lie deep in the scratch folder, and have 107 bytes for a path.


@contextmanager
def local_ray() -> Iterator[tuple[Any, Host]]:
    """The started `ray` module, and how to start the engine beside it."""
    parent = tempfile.gettempdir()
    scratch = Path(tempfile.mkdtemp("", "mt", parent if len(parent) <= _LONGEST_TMP else "/tmp"))
    # Without this file in its home, Ray asks cloud metadata addresses, statistics on or off.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}")
    private = {
        "HOME": str(scratch),
        "PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE", os.path.expanduser("~/.local")),  # noqa: PTH111
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name: listen on loopback only.
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # vLLM looks for a GPU as it is imported.
    }
    # Ray reads its token once in a process's life, so it cannot lie in the scratch folder.
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    try:
        host = _engine_host(scratch)
        with _environment(private):
            ray = _start(scratch)
        try:
            yield ray, host
        finally:
            ray.shutdown()
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _engine_host(scratch: Path) -> Host:
    python = os.environ.get(ENGINE_PYTHON) or sys.executable
    if shutil.which(python) is None:
        raise MoetuneError(f"{ENGINE_PYTHON} is {python}, which is no program.")
    env: dict[str, str | None] = {
        "HOME": os.environ.get("HOME"),
        "PYTHONPATH": os.environ.get("PYTHONPATH"),
        # A cache of our own cannot be corrupt, and leaves no thousand kernels in the user's.
        "TRITON_CACHE_DIR": str(scratch / "triton"),
        "TRITON_STORE_BINARY_ONLY": "1",
    }
    for name, value in os.environ.items():
        if name.startswith(ENGINE_PREFIX):
            env[name.removeprefix(ENGINE_PREFIX)] = value
    return Host(python, env, scratch)


def _start(scratch: Path) -> Any:
    import ray

    if ray.is_initialized():
        raise MoetuneError("moetune starts its own Ray, but this process is already using one.")
    try:
        ray.init(
            address="local",
            num_cpus=usable_cpus(),
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            object_store_memory=80 * 2**20,  # the least that Ray takes; only timings pass through
            _temp_dir=str(scratch),
        )
    except Exception as error:
        raise EngineError(f"Ray did not start: {summary(error)}") from error
    return ray


@contextmanager
def _environment(changes: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
