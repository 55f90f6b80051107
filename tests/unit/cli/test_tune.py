import gzip
import json
import os
import pty
import subprocess
import sys

import pytest

from tests.samples import H100_FILE, H100_RECORDING, QWEN, result, write_json


def test_a_terminal_gets_a_bar():
    code = (
        "from moetune._output.console import showing_progress, Progress\n"
        "with showing_progress(replay=False) as show: show(Progress(percent=50, text='[b]half'))"
    )
    screen, terminal = pty.openpty()
    subprocess.run([sys.executable, "-c", code], stderr=terminal, env={"TERM": "xterm"}, check=True)
    shown = os.read(screen, 100_000).decode()
    assert "━" in shown
    assert "[b]half" in shown


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "Name a model"),
        (["config.json", "--replay", H100_RECORDING], "--replay takes no model"),
        (["config.json", "--tokens", "1,x"], "not 'x'"),
        (["config.json", "--tokens", "0"], "not '0'"),
        (["config.json", "--tokens", "70000"], "65536"),
        (["config.json", "--tokens", ""], "at least 1"),
        (["config.json", "--out", "config.json/out"], "Cannot write to the folder"),
        (["--replay", "config.json"], "not a recording: device_name"),
        (["--replay", "missing.gz"], "Cannot read missing.gz"),
        (["--replay", H100_RECORDING, "--tokens", "7"], "no timings at 7 tokens"),
    ],
)
def test_bad_input_is_refused_before_any_work(moetune, tmp_path, args, message):
    write_json(tmp_path / "config.json", QWEN)
    done = moetune("tune", "--out", "out", *args)
    assert done.returncode == 2
    (line,) = done.stderr.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"device_name": "../../etc"}, "no device name"),
        ({"tokens": [8]}, "one default for each"),
        ({"keys": ["BLOCK_SIZE_M"]}, "keys must be"),
        ({"rows": []}, "has no timings"),
    ],
)
def test_a_damaged_recording_is_refused(moetune, tmp_path, change, message):
    recording = json.loads(gzip.decompress(H100_RECORDING.read_bytes())) | change
    done = moetune("tune", "--replay", write_json(tmp_path / "r.json", recording), "--out", "out")
    assert done.returncode == 2
    assert message in done.stderr


def test_a_replay_does_not_replace_a_measurement(moetune, tmp_path):
    measured = result()
    measured.write(tmp_path)
    done = moetune("tune", "--replay", H100_RECORDING, "--out", tmp_path)
    assert done.returncode == 2
    assert "may not replace" in done.stderr
    assert (tmp_path / H100_FILE).read_text() == measured.files()[H100_FILE]
