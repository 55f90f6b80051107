"""Starts and ends the programs of a local cluster."""

import contextlib
import math
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
# Without these, boto3 asks the cloud's metadata address and MinIO looks for updates.
OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_ENDPOINT": "http://127.0.0.1:1",
    "MINIO_UPDATE": "off",
    "MINIO_BROWSER": "off",
}


class Process:
    def __init__(
        self, command: Sequence[str | Path], log: Path, env: Mapping[str, str] | None = None
    ) -> None:
        self.log, self._stopped = log, False
        with log.open("ab") as output:
            self.popen = subprocess.Popen(
                command,
                cwd=log.parent,
                # Not our own variables, which may name a real cluster or hold real keys.
                env={"PATH": os.environ["PATH"], "HOME": str(log.parent), **OFFLINE, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=0,
            )

    def stop(self, grace: float = 0) -> None:
        if self._stopped:  # Its id may be another process's by now.
            return
        self._stopped = True
        if grace:
            self.popen.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.popen.wait(grace)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.popen.pid, signal.SIGKILL)
        self.popen.wait()

    def peak_mib(self) -> int:
        """Return the most memory that it has had resident."""
        status = Path(f"/proc/{self.popen.pid}/status").read_text()
        return math.ceil(int(status.partition("VmHWM:")[2].split()[0]) / 1024)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self.popen.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.popen.send_signal(signal.SIGCONT)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_for(what: str, check: Callable[[], T | None], seconds: float = 120) -> T:
    deadline = time.monotonic() + seconds
    while not (value := check()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Gave up waiting for {what}.")
        time.sleep(0.15)
    return value
