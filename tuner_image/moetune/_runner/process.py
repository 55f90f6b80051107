"""Starts the engine's process, calls it, and ends it."""

import contextlib
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Client
from pathlib import Path
from typing import Any

from moetune._base.errors import EngineError, MoetuneError
from moetune._kernel.protocol import WorkerError, WorkerFactory

START_SECONDS = 900  # An engine's first import from a cold disk can take minutes.
ENGINE_PYTHON = "MOETUNE_ENGINE_PYTHON"
# These make compiling cheaper, and leave the machine code as it is.
LEAN_COMPILING = {"TRITON_STORE_BINARY_ONLY": "1", "TRITON_DISABLE_LINE_INFO": "1"}
GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
_LONGEST_TMP = 22  # Ray's sockets lie deep in the scratch folder, and have 107 bytes for a path.


def short_temp_folder() -> str:
    folder = tempfile.gettempdir()
    return folder if len(folder) <= _LONGEST_TMP else "/tmp"


def engine_python() -> str:
    python = os.environ.get(ENGINE_PYTHON) or sys.executable
    if shutil.which(python) is None:
        raise MoetuneError(f"{ENGINE_PYTHON} is {python}, which is no program.")
    return python


@dataclass(frozen=True)
class WorkerEnv:
    """What the engine's processes of one run have in common, on any node."""

    secret: str
    # Changes to the actor's own variables; None removes one.
    env: Mapping[str, str | None] = field(default_factory=dict)

    @property
    def cache(self) -> Path:
        """The run's own Triton cache, which keeps a thousand kernels out of the user's."""
        return Path(tempfile.gettempdir(), f"moetune-triton-{self.secret}")

    def on_gpu(self, gpu: str | None) -> "WorkerEnv":
        """Return the environment of a process that is to see only this GPU, of either vendor."""
        return replace(self, env={**self.env, **dict.fromkeys(GPU_VARIABLES, gpu)}) if gpu else self

    def clean_up(self) -> None:
        shutil.rmtree(self.cache, ignore_errors=True)


class EngineProcess:
    """A child process in the engine's Python. A pickled copy can call and close it too."""

    def __init__(self, worker_env: WorkerEnv, factory: WorkerFactory, forks: int = 0) -> None:
        # Private, since what arrives on the socket is unpickled.
        self._folder = Path(tempfile.mkdtemp("", "moetune-", short_temp_folder()))
        self._address, self._log = str(self._folder / "socket"), self._folder / "log"
        triton = {"TRITON_CACHE_DIR": str(worker_env.cache), **LEAN_COMPILING}
        env = {k: v for k, v in {**os.environ, **triton, **worker_env.env}.items() if v is not None}
        child = Path(__file__).parents[1] / "_worker" / "main.py"
        with socket.socket(socket.AF_UNIX) as listener, self._log.open("wb") as log:
            listener.bind(self._address)
            listener.listen(1024)
            process = subprocess.Popen(
                [engine_python(), "-P", child, str(listener.fileno())],
                env=env,
                stdin=subprocess.PIPE,  # Its end tells the child that we are gone.
                stdout=log,
                stderr=log,
                pass_fds=[listener.fileno()],
                process_group=0,
            )
        self._child: subprocess.Popen[bytes] | None = process
        self._pid, self._end, self._closed = process.pid, self._folder / "end", False
        threading.Thread(target=self._note_end, daemon=True).start()
        assert process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # The first call reports an early death.
            pickle.dump((factory, forks), process.stdin)
            process.stdin.flush()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_child": None}

    def call(
        self, method: str, *args: object, timeout_seconds: float = START_SECONDS, wait: float = 0
    ) -> Any:
        """Call a method of the worker. `wait` allows for the seconds before it begins."""
        try:
            with Client(self._address) as connection:
                connection.send((method, args, timeout_seconds))
                if not connection.poll(timeout_seconds + wait):
                    raise EngineError(f"hung: no answer in {timeout_seconds:g} s")
                reply = connection.recv()
        except (EOFError, OSError):
            raise EngineError(f"crashed: {self._last_log_line()}") from None
        if isinstance(reply, WorkerError):
            raise reply.kind(reply.message)
        return reply

    def close(self) -> None:
        if self._closed:  # Its number may be another process's by now.
            return
        self._closed = True
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._pid, signal.SIGKILL)
        if self._child:
            self._child.wait()
        else:
            self._await_end(60)  # Only then is its memory on the GPU free.
        shutil.rmtree(self._folder, ignore_errors=True)

    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def _note_end(self) -> None:
        """Write the exit signal to a file, which a pickled copy can read.

        The process is left unreaped, so that its id is not reused.
        """
        with contextlib.suppress(OSError):
            end = os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOWAIT)
            self._end.write_text(str(end.si_status if end and end.si_code == os.CLD_KILLED else 0))

    def _await_end(self, seconds: float) -> str:
        """Return the signal that ended the process, or "0", or "" if it still runs."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and self._folder.exists():
            with contextlib.suppress(FileNotFoundError):
                if end := self._end.read_text():
                    return end
            time.sleep(0.01)
        return ""

    def _last_log_line(self) -> str:
        if self._await_end(0.2) == str(signal.SIGKILL.value):
            return "the engine's process was killed, most likely for lack of memory"
        lines = self.log().strip().splitlines()
        return lines[-1][:300] if lines else "the engine's process ended without a word"
