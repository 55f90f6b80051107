"""Starts a private Ray that talks to nothing beyond this machine, or joins the user's."""

import logging
import os
import secrets
import shutil
import signal
import socket
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

from moetune._base.errors import EngineError, MoetuneError, summary
from moetune._runner.cpus import usable_cpus
from moetune._runner.process import WorkerEnv, engine_python, short_temp_folder

# A variable of this prefix holds the engine's value of one that differs for us.
ENGINE_PREFIX = "MOETUNE_ENGINE_ENV_"
_LEAST_OBJECT_STORE = 80 * 2**20  # that Ray takes. Only timings pass through.


def local_worker_env() -> WorkerEnv:
    """Return the workers' environment, with the variables that were changed for Ray restored."""
    engine_python()  # Fails here, and not in an actor, if there is none.
    env = {name: os.environ.get(name) for name in ("HOME", "PYTHONPATH")}
    for name, value in os.environ.items():
        if name.startswith(ENGINE_PREFIX):
            env[name.removeprefix(ENGINE_PREFIX)] = value
    return WorkerEnv(secrets.token_hex(8), env)


@contextmanager
def private_ray_home() -> Iterator[tuple[Path, dict[str, str]]]:
    """Yield a scratch folder, and the variables under which Ray keeps to this machine."""
    scratch = Path(tempfile.mkdtemp("", "mt", short_temp_folder()))
    # Without this file in its home, Ray asks cloud metadata addresses, statistics on or off.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}")
    user_packages = os.environ.get("PYTHONUSERBASE", os.path.expanduser("~/.local"))  # noqa: PTH111
    env = {
        "HOME": str(scratch),
        "PYTHONUSERBASE": user_packages,
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name: listen on loopback only.
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # vLLM looks for a GPU as it is imported.
    }
    try:
        yield scratch, env
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def local_ray() -> Iterator[Any]:
    # Ray reads its token once in a process's life, so it cannot lie in the scratch folder.
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    with private_ray_home() as (scratch, env):
        settings = {
            "num_cpus": usable_cpus(),
            "include_dashboard": False,
            "object_store_memory": _LEAST_OBJECT_STORE,
            "_temp_dir": str(scratch),
        }
        with _running("local", env, settings) as ray:
            yield ray


@contextmanager
def connected_ray(address: str) -> Iterator[Any]:
    if address != "auto":
        try:  # Ray itself would go on trying for minutes.
            place = urlsplit(address if "://" in address else f"//{address}")
            if not place.hostname or not place.port:
                raise ValueError("it must be HOST:PORT or auto")
            socket.create_connection((place.hostname, place.port), timeout=10).close()
        except (OSError, ValueError) as error:
            raise MoetuneError(f"Cannot reach Ray at {address}: {error}.") from None
    with _running(address, {"RAY_USAGE_STATS_ENABLED": "0"}, {}) as ray:
        yield ray


@contextmanager
def _running(address: str, env: Mapping[str, str], settings: Mapping[str, Any]) -> Iterator[Any]:
    # Otherwise Ray answers SIGTERM with a C++ stack trace.
    env = {**env, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1"}
    before = {name: os.environ.get(name) for name in env}
    with ExitStack() as cleanup:
        os.environ.update(env)
        try:
            ray = _start(address, settings, cleanup)
        finally:
            for name, value in before.items():
                if value is None:
                    del os.environ[name]
                else:
                    os.environ[name] = value
        yield ray


def _start(address: str, settings: Mapping[str, Any], cleanup: ExitStack) -> Any:
    import ray

    if ray.is_initialized():
        raise MoetuneError("moetune starts its own Ray, but this process is already using one.")
    cleanup.callback(ray.shutdown)
    try:
        with _signals_deferred():
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **settings)
    except Exception as error:
        raise EngineError(f"Ray did not start: {summary(error)}") from error
    return ray


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """Hold back SIGTERM and SIGHUP while Ray starts, and keep the handlers that we had.

    Ray cannot end the processes of a start that was interrupted. It also installs a handler of its
    own, which exits without any clean-up of ours.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []
    numbers = signal.SIGTERM, signal.SIGHUP
    ours = {n: signal.signal(n, lambda number, _: received.append(number)) for n in numbers}
    try:
        with patch("ray._private.utils.set_sigterm_handler", create=True):
            yield
    finally:
        for number, handler in ours.items():
            signal.signal(number, handler)
        for each in received:
            signal.raise_signal(each)
