"""Refusing an input is cheap. Each case runs in a process of its own, to see its peak memory."""

import json
import subprocess
import sys

import pytest

from hack.paths import ROOT
from tests.samples import QWEN, result

SCRIPT = """
import sys
from pathlib import Path
from moetune import MoetuneError, Result, plan
from moetune._cli.expert_counts import read_expert_counts
from moetune._cli.option_files import read_candidate, read_search_space
from moetune._tuning.replay import read_recording

def in_controller(key):
    import moetune_operator._controller.handlers
    from tests.world import World
    def run(path):
        world = World()
        if key == "run.json":
            body = {"metadata": {"name": "x.run"}, "data": {key: path.read_text()}}
            world.config_maps["x.run"] = body
            world.settle()
        else:
            world.end(output=path.read_text())
        raise MoetuneError(world.status.message)
    return run

try:
    eval(sys.argv[1])(Path(sys.argv[2]))
except MoetuneError as error:
    print(error)
print(int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) // 1024)
"""
REPORT, RECORD = "in_controller('output')", "in_controller('run.json')"


def compact(value):
    return json.dumps(value, separators=(",", ":"))


def with_lora_steps(step):
    body = result().model_dump(mode="json")
    body["shapes"][0]["lora"] = [{"steps": {"1": step}}]
    return body


def laughs():
    levels = (f"{n}: &a{n} {{<<: [{', '.join([f'*a{n - 1}'] * 9)}]}}" for n in range(1, 12))
    return "\n".join(["0: &a0 {a: 1}", *levels])


CASES = {
    "empty shapes": (REPORT, lambda: {"shapes": [{}] * 170_000}, "was refused"),
    "unknown keys": (REPORT, lambda: {f"{n:x}": 0 for n in range(55_000)}, "unknown keys"),
    "a large parent": (REPORT, lambda: {"shapes": [{"x": [{}] * 170_000}]}, "was refused"),
    "bad table": (
        REPORT,
        lambda: {"shapes": [{"configs": dict.fromkeys(range(45_000), 0)}]},
        "was",
    ),
    "long tuple": (RECORD, lambda: {"result": with_lora_steps([1] * 500_000)}, "cannot be read"),
    "record": (RECORD, lambda: {"result": {"shapes": [{}] * 340_000}}, "cannot be read"),
    "result": ("Result.read", lambda: {"shapes": [{}] * 5_000_000}, "too large"),
    "numbers": ("Result.read", lambda: {"shapes": [1.5] * 4_000_000}, "not a result"),
    "tuple in a file": ("Result.read", lambda: with_lora_steps([1] * 8_000_000), "not a result"),
    "keys in a file": ("Result.read", lambda: {f"{n:x}": 0 for n in range(490_000)}, "unknown"),
    "keys in format 1": (
        "Result.read",
        lambda: {"format_version": 1} | {f"{n:x}": 0 for n in range(490_000)},
        "unknown",
    ),
    "space": ("read_search_space", lambda: ["ab"] * 3_000_000, "too large"),
    "space values": ("read_search_space", lambda: {"num_warps": [1.5] * 4_000_000}, "1024 values"),
    "counts": ("read_expert_counts", lambda: ["ab"] * 3_000_000, "too large"),
    "count floats": ("read_expert_counts", lambda: [-1.5] * 3_000_000, "a row of"),
    "aliases": ("read_candidate", laughs, "strings, lists and objects"),
    "recording": ("read_recording", lambda: {"rows": [{"us": [0] * 8_000_000}]}, "not a recording"),
    "layers": (
        "plan",
        lambda: (
            QWEN
            | {"moe_intermediate_size": [*range(1, 2001)]}
            | {"block_configs": [{"block_type": "moe", "num_experts": n} for n in range(8, 2008)]}
        ),
        "more than 512 layers",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_it_is_refused_within_300_mib(tmp_path, case):
    reader, make, message = CASES[case]
    content = make()
    (tmp_path / "input").write_text(content if isinstance(content, str) else compact(content))
    command = [sys.executable, "-c", SCRIPT, reader, tmp_path / "input"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr[-2000:]
    refusal, mib = done.stdout.splitlines()
    print(f"{case}: {mib} MiB")
    assert message in refusal
    assert int(mib) < 300
