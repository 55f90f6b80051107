"""Generated scripts, read by moetune and run by the real bash with a stand-in for vLLM.

Whatever moetune claims to know must be what the stand-in got.
"""

import random
import subprocess
from contextlib import suppress
from dataclasses import replace

import pytest

from moetune._formats.arguments import Role
from moetune._planning.server_args import ServerArgs
from moetune_operator._injection.backend_flag import why_no_flag, with_flag
from moetune_operator._servers.config_maps import Surroundings
from moetune_operator._servers.container import read_server
from moetune_operator._servers.shell_state import Budget
from tests.fuzzing import seeded

VARIABLE = "VLLM_USE_DEEP_GEMM"
STAND_IN = f'#!/bin/sh\nprintf "%s\\0" "${VARIABLE}" "$@" >>"$0.out"; printf "\\1" >>"$0.out"\n'
ROLES = (Role.MODEL, Role.TENSOR, Role.DATA, Role.EXPERT, Role.LORA, Role.QUANTIZATION)
# A word in angle brackets is replaced by one of its forms.
GRAMMAR = {
    "name": ["A", "B", "A", "B", "FLAGS", VARIABLE],
    "n": ["1", "2", "4", "8"],
    "number": [
        *(
            "<n>",
            "<n>",
            "$A",
            '"$B"',
            "${A}",
            "${A:-<n>}",
            "${B-<n>}",
            "${A:=<n>}",
            "$1",
            "${2:-4}",
        ),
        *("$((A * 2))", "$((B += 1))", "$(echo <n>)", "`echo 2`", "'<n>'", "${L[1]}", "$#", "1$A"),
        *("${#A}", "${A/2/8}", "${!C}", "0\\\n4", "$'4'", '"${10:-2}"'),
    ],
    "flags": [
        *("-tp <number>", "-tp <number>", "-dp=<number>", "--enable-lora", "-ep", '"$@"', "$*"),
        *("$FLAGS", '"${L[@]}"', "${A:+-tp $A}", '"${@:2}"', "${FLAGS:--dp 2}", "<flags> <flags>"),
        *('--host "$E"', '-q "$E"', "--enable-{lora,eplb}", ">/dev/null <flags>", "\\\n <flags>"),
        *('${1+"$@"}', "${L[*]}", "2>&1", "--port 1 # -tp 8\n:"),
    ],
    "words": ["", "<n>", "<n> <n>", "-tp <n>", "-tp <n> --enable-lora", '"$@" -ep', "$E <n>"],
    "test": ["true", "false", '[ "$A" = 2 ]', "[[ -z $B ]]", "A=<n>", "! B=<n>", "((A++))", "f"],
    "simple": [
        *("<name>=<number>", "<name>=<number>", "export <name>=<number>", "export <name>"),
        *("unset <name>", "<name>+=<n>", "A=<n> B=$A", 'FLAGS="-tp <n> -ep"', "FLAGS+=' -dp 2'"),
        *("L=(-tp <number>)", "L+=(--enable-lora)", "L[1]=<n>", "L=-dp", "set -- <words>", "shift"),
        *(
            "shift 2",
            "set -a",
            "set +a",
            "set -o pipefail <n>",
            "let A=A+<n>",
            "let B++",
            "f <words>",
        ),
        *("((A = <n>))", ": ${B:=<n>}", "read <name> <<< <n>", "printf -v <name> <n>", "A=<n> f"),
        *(". $D/mounted <words>", "source $D/unseen", "eval '<name>=<n>'", 'eval "$(echo A=8)"'),
        *("declare <name>=<n>", "declare -i A", "declare -n B=A", "local <name>=<n>", "local A"),
        *("readonly B=<n>", "IFS=,", "IFS=2", "A=<n> true", "command eval B=<n>", "$E echo", "g"),
        *("return", "break", "continue", "getopts t: B", "builtin set -- 4", "trap 'A=8' DEBUG"),
        *("export A=<n> B=$A", "mapfile -t L <<< -ep", "cd $D", ". ./mounted", "echo ${A:=8}"),
        *("declare -x <name>", "export -n <name>", "unset -f f", "unset 'L[0]'", "[ ${B:=4} ]"),
    ],
    "step": [
        *["<simple>"] * 14,
        *(
            "<step>; <step>",
            "<test> && <simple>",
            "<test> || <simple>",
            "( <step> )",
            "{ <step>; }",
        ),
        *(
            "if <test>; then <step>; fi",
            "if <test>; then <step>; elif <test>; then <step>; else <step>; fi",
        ),
        *(
            "for B in 1 2 4; do <step>; <step>; done",
            "for ((A = I = 0; I++ < 3; A++)); do <step>; done",
        ),
        *("while [ $# != 0 ]; do A=$1; shift; done", "case $A in 2) <step>;& 4) <step>;; esac"),
        *("f() { <simple>; <test> && return; A=<n>; }", "f() { local A=<n>; B=$1; shift; }"),
        *("<simple> | cat", "{ <simple>; } >/dev/null", "<simple> & wait", "time <simple>"),
    ],
    "serve": ["vllm serve m <flags> <flags>", "vllm serve m <flags>", "vllm serve $M <flags>"],
    "launch": [
        *("<serve>", "<serve>", "exec <serve>", "A=<n> <serve>", f"{VARIABLE}=1 <serve>"),
        *("s() {\n<step>\n<serve>\n}\ns <words>", "eval '<plain>'", "bash -c '<plain>' sh <words>"),
        *(
            "if <test>; then\n<serve>\nelse\n<serve>\nfi",
            "true && <serve>",
            "env A=8 sh -c '<plain>'",
        ),
        *("bash $D/start <words>", "echo -tp 8 | xargs <serve>", f"env -u {VARIABLE} <serve>"),
        *('r() { "$@" -dp 2; }; r <serve>', "vllm serve -tp <number> -- m"),
    ],
    "plain": ['vllm serve m -tp ${A:-1} "$@"', "vllm serve m -dp ${B:-2} $FLAGS"],
    "script": ["<step>\n<launch>", "<step>\n<step>\n<launch>", "<step>\n<step>\n<step>\n<launch>"],
}
MOUNTED = {"mounted": "B=${1:-8}\nshift\n", "start": 'exec vllm serve m -dp ${B:-1} "$@"\n'}


def generate(text, draw):
    for name, forms in reversed(GRAMMAR.items()):
        while f"<{name}>" in text:
            text = text.replace(f"<{name}>", generate(draw.choice(forms), draw), 1)
    return text


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("scripts")
    unseen = f"A=8; export {VARIABLE}=0; g() {{ B=8; }}"
    for name, text in (MOUNTED | {"vllm": STAND_IN, "unseen": unseen}).items():
        (path / name).write_text(text)
    (path / "vllm").chmod(0o755)
    return path


def started_by(container, folder):
    """Each server that the container really starts."""
    env = {each["name"]: each["value"] for each in container["env"]}
    (out := folder / "vllm.out").write_text("")
    env["PATH"] = f"{folder}:/usr/bin:/bin"
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "timeout": 20}
    with suppress(subprocess.TimeoutExpired):  # A few of the scripts loop for ever.
        subprocess.run(container["command"], env=env, cwd=folder, **options)
    runs = (each.split("\0")[:-1] for each in out.read_text().split("\1")[:-1])
    return [
        ServerArgs.parse("vllm", words).with_variables({VARIABLE: value})
        for value, _, *words in runs
    ]


def test_what_is_read_of_a_script_is_what_bash_runs(folder):
    around = Surroundings({"files": {"configMap": {"name": "files"}}}, lambda name: MOUNTED)
    known = flagged = 0
    for seed in range(count := 10 * seeded.max_examples):
        draw = random.Random(seed)
        script = generate("<script>", draw)
        env = {"D": str(folder), "M": "m", "E": "", "C": "B", "FLAGS": ""}
        env |= draw.choice([{}, {"A": "2"}, {"A": "2", "B": "4", VARIABLE: "1"}])
        container = {
            "command": ["bash", "-c", script, "bash", *draw.choice([[], ["-dp", "4"], ["2", "8"]])],
            "env": [{"name": name, "value": value} for name, value in env.items()],
            "volumeMounts": [{"name": "files", "mountPath": str(folder)}],
        }
        server = read_server(container, Budget(), around)
        real = [each for each in started_by(container, folder) if not each.unknown(*ROLES)]
        if not (real and server.args) or server.may_get_more:
            continue
        for args in real:
            for role in ROLES:
                assert server.args.get(role) in (None, args.get(role)), (seed, script, role)
            value = args.variables.get(VARIABLE, "")
            assert server.args.variables.get(VARIABLE, "") in (None, value), (seed, script)
        known += not server.args.unknown(*ROLES)
        plain = read_server(container, Budget())  # as the webhook sees it
        if not (why_no_flag(container, plain, Budget()) or plain.args.unknown(*ROLES)):
            edited = with_flag(container, server, "triton", Budget())
            pinned = [replace(a, values={**a.values, "moe-backend": "triton"}) for a in real]
            after = [each for each in started_by(edited, folder) if not each.unknown(*ROLES)]
            assert after == pinned, (seed, script)
            flagged += 1
    # A reader that knew nothing would pass all of the above.
    assert min(known, flagged) > count / 8, (known, flagged)
