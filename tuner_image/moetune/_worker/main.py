"""The engine's process: answers calls on a socket, one for each connection.

It is started by path, so that this package is all that it gets from our side.
"""

import gc
import importlib
import importlib.util
import os
import pickle
import select
import signal
import socket
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

_CALLS_PER_FORK = 40  # Triton keeps what it compiles; a new fork gives the memory back.


def main() -> None:
    # Collecting takes a quarter of an engine's import, and later would copy each fork's pages.
    gc.disable()
    _import_package()
    listener = socket.socket(fileno=int(sys.argv[1]))
    listener.setblocking(False)  # All forks wake for a connection, and one gets it.
    factory, forks = pickle.load(sys.stdin.buffer)
    try:
        worker = getattr(importlib.import_module(factory.module), factory.factory)(*factory.args)
    except Exception as error:
        reply = _worker_error(error)
        while connection := _accept(listener):
            with connection:
                connection.recv()
                connection.send(reply)
        return
    gc.freeze()
    gc.enable()
    if forks:
        os.nice(10)  # The timer and the search come first: all forks wait for them.
        _keep_forks(listener, worker, forks)
    else:
        while _answer(listener, worker, alarm=False):
            pass


def _import_package() -> None:
    package = Path(__file__).resolve().parents[1]
    spec = importlib.util.spec_from_file_location("moetune", package / "__init__.py")
    assert spec is not None
    assert spec.loader is not None
    sys.modules["moetune"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["moetune"])


def _keep_forks(listener: socket.socket, worker: Any, forks: int) -> None:
    """Keep forks running. They share the engine's import, which takes 10 s and 1 GB."""
    running = 0
    while not select.select([sys.stdin], [], [], 0)[0]:
        for _ in range(forks - running):
            if os.fork() == 0:
                try:
                    all(_answer(listener, worker, alarm=True) for _ in range(_CALLS_PER_FORK))
                finally:
                    os._exit(0)
        os.wait()
        running = forks - 1


def _accept(listener: socket.socket) -> Connection | None:
    """Return the next caller's connection, or None once the parent is gone."""
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        try:
            caller, _ = listener.accept()
        except BlockingIOError:
            continue
        caller.setblocking(True)
        return Connection(caller.detach())
    return None


def _answer(listener: socket.socket, worker: Any, *, alarm: bool) -> bool:
    if (connection := _accept(listener)) is None:
        return False
    with connection:
        method, args, timeout_seconds = connection.recv()
        # The parent cannot tell which fork hangs, so a fork ends itself.
        signal.setitimer(signal.ITIMER_REAL, timeout_seconds if alarm else 0)
        try:
            reply = getattr(worker, method)(*args)
        except Exception as error:
            reply = _worker_error(error)
        signal.setitimer(signal.ITIMER_REAL, 0)
        connection.send(reply)
    return True


def _worker_error(error: Exception) -> object:
    from moetune._base.errors import EngineError, MoetuneError, summary
    from moetune._kernel.protocol import WorkerError

    traceback.print_exc()
    if isinstance(error, MoetuneError):
        return WorkerError(str(error), type(error))
    return WorkerError(summary(error), EngineError)


if __name__ == "__main__":
    main()
elif __name__ == "__mp_main__":  # A worker that the engine spawns is sent our functions by name.
    _import_package()
