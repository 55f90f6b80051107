"""A tuning that is ended by a signal leaves nothing behind but its checkpoint."""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from hack.processes import wait_for
from tests.samples import H100_RECORDING


def processes_with(variable):
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            found += [path.parent.name] * (variable.encode() in path.read_bytes())
    return found


@pytest.mark.parametrize(
    ("number", "moment"),
    [
        (signal.SIGTERM, "configs tried"),
        (signal.SIGHUP, "configs tried"),
        (signal.SIGTERM, "starting"),
    ],
    ids=["SIGTERM", "SIGHUP", "SIGTERM-while-ray-starts"],
)
def test_it_exits_quietly_with_the_signals_code(tmp_path, number, moment):
    command = ["env", "--default-signal=HUP"]  # Under nohup, it would inherit an ignored one.
    command += [sys.executable, "-m", "moetune", "tune", "--replay", H100_RECORDING]
    command += ["--effort", "exhaustive", "--out", tmp_path]
    with tempfile.TemporaryDirectory(prefix="t", dir="/tmp") as scratch:
        env = os.environ | {"TMPDIR": scratch}
        with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as tuner:
            next(line for line in tuner.stderr if moment in line)
            wait_for("Ray", lambda: len(processes_with(f"TMPDIR={scratch}")) > 2)
            tuner.send_signal(number)
            rest = [line for line in tuner.stderr if "% replay" not in line]
        assert (tuner.returncode, rest) == (128 + number, [])
        wait_for("its processes to end", lambda: not processes_with(f"TMPDIR={scratch}"), 20)
        assert list(Path(scratch).iterdir()) == []
    assert (tmp_path / "checkpoint.json").exists() == (moment != "starting")
