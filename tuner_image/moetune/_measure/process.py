"""Starts the engine's process, calls it, and ends it."""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from multiprocessing.connection import Client
from pathlib import Path
from typing import Any

from moetune._errors import EngineError, MoetuneError
from moetune._measure.protocol import Recipe, Refusal

START_SECONDS = 900  # An engine's first import from a cold disk can take minutes.


@dataclass(frozen=True)
class Host:
    """Where the engine's processes run."""

    python: str
    # Changes to the actor's own variables; None removes one.
    env: Mapping[str, str | None]
    # Private, since what arrives on the sockets in it is unpickled.
    scratch: Path


class EngineProcess:
    def __init__(self, host: Host, recipe: Recipe, forks: int = 0) -> None:
        folder = Path(tempfile.mkdtemp(dir=host.scratch))
        self._address, self._log = str(folder / "socket"), folder / "log"
        env = {k: v for k, v in {**os.environ, **host.env}.items() if v is not None}
        child = Path(__file__).with_name("child.py")
        with socket.socket(socket.AF_UNIX) as listener, self._log.open("wb") as log:
            listener.bind(self._address)
            listener.listen(1024)
            self._process = subprocess.Popen(
                [host.python, "-P", child, str(listener.fileno())],
                env=env,
                stdin=subprocess.PIPE,  # Its end tells the child that we are gone.
                stdout=log,
                stderr=log,
                pass_fds=[listener.fileno()],
                process_group=0,
            )
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # The first call reports an early death.
            pickle.dump((recipe, forks), self._process.stdin)
            self._process.stdin.flush()

    def call(self, method: str, *args: object, patience: float, wait: float = 0) -> Any:
        """`patience` is the seconds that the method may take; `wait` those before it begins."""
        try:
            with Client(self._address) as connection:
                connection.send((method, args, patience))
                if not connection.poll(patience + wait):
                    raise EngineError(f"hung: no answer in {patience:g} s")
                reply = connection.recv()
        except (EOFError, OSError):
            raise EngineError(f"crashed: {self._last_words()}") from None
        if isinstance(reply, Refusal):
            raise (MoetuneError if reply.for_user else EngineError)(reply.message)
        return reply

    def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _last_words(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            if self._process.wait(timeout=0.2) == -signal.SIGKILL:
                return "the engine's process was killed, most likely for lack of memory"
        lines = self._log.read_text(errors="replace").strip().splitlines()
        return lines[-1][:300] if lines else "the engine's process ended without a word"
