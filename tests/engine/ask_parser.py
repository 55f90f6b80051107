"""Generates command lines, and gives what the engine's own parser makes of the listed flags.

Takes the engine's name and the number of lines. A line that the parser refuses is left out.
"""

import argparse
import json
import random
import sys
from contextlib import redirect_stderr, suppress
from enum import Enum
from io import StringIO

from moetune._formats.arguments import Kind, Role
from moetune._formats.engines import ENGINES

ENGINE, COUNT = sys.argv[1], int(sys.argv[2])
LISTED = ENGINES[ENGINE].arguments
VALUES = {
    Kind.NUMBER: ["1", "2", "8", "16", "16K", "2k", "1.5k", "1_024", "0"],
    Kind.DECIMAL: ["0", "1.5", "8"],
    Kind.PATH: ["acme/moe", "/models/a.b", "v1.0"],
    "other": ["auto", "triton", "fp8", "mtp", "none", "kv_producer", "half", "experts", "a.b"],
}

if ENGINE == "vllm":
    import hopper

    hopper.pretend()
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    top, start = FlexibleArgumentParser(), ["serve"]
    parser = make_arg_parser(top.add_subparsers().add_parser("serve"))
else:
    import real_sglang

    real_sglang.pretend("NVIDIA H200")
    from sglang.srt.server_args import ServerArgs

    top, start = argparse.ArgumentParser(), []
    ServerArgs.add_cli_args(parser := top)
top.print_usage = parser.print_usage = lambda *args: None  # It would take most of the time.
ACTIONS = {name.lstrip("-"): action for name, action in parser._option_string_actions.items()}
FLAGS = [f for f in LISTED.flags if f.name.partition(".")[0] in ACTIONS and f.role is not Role.FILE]
OTHERS = [a for a in parser._actions if a.option_strings and a.dest not in ("help", "config")]


def spelled(action, value, draw, key=""):
    name = draw.choice(action.option_strings)
    if name.startswith("--"):
        name = draw.choice([name, name, name, name[:-2], "--" + name[2:].replace("-", "_")])
    name += f".{key}" if key else ""
    return [name] if action.nargs == 0 else draw.choice([[name, value], [f"{name}={value}"]])


def listed_words(flag, draw):
    outer, _, key = flag.name.partition(".")
    action = ACTIONS[outer]
    value = str(draw.choice(list(action.choices or VALUES.get(flag.kind, VALUES["other"]))))
    value = value[0] if outer == "optimization-level" else value  # which is not checked
    if not key or (ENGINE == "vllm" and draw.random() < 0.5):
        return spelled(action, value, draw, key)
    nested = draw.choice([1, 8, None]) if flag.kind is Kind.NUMBER else value
    for part in reversed(key.split(".")):
        nested = {part: nested}
    return spelled(action, json.dumps(nested), draw)


def line(draw):
    # Flags of one role come together, since those override each other.
    role = draw.choice(FLAGS).role
    flags = [*draw.choices([f for f in FLAGS if f.role is role], k=2), draw.choice(FLAGS)]
    parts = [listed_words(flag, draw) for flag in flags]
    other = draw.choice(OTHERS)
    parts.append(spelled(other, str(draw.choice(list(other.choices or ["1"]))), draw))
    draw.shuffle(parts)
    model = ["acme/first"] if ENGINE == "vllm" and draw.random() < 0.8 else ["--model", "acme/a"]
    parts.insert(draw.choice([0, 0, 0, 2, 4]), model)
    return [word for part in parts for word in part]


def value_of(flag, parsed):
    outer, *keys = flag.name.split(".")
    value = getattr(parsed, "model_tag", None) if flag.role is Role.MODEL else None
    value = value or getattr(parsed, ACTIONS[outer].dest, None)
    for key in keys:
        with suppress(TypeError, ValueError):
            value = json.loads(value)
        value = value.get(key) if isinstance(value, dict) else getattr(value, key, None)
    value = value.value if isinstance(value, Enum) else value
    return sorted(value) if isinstance(value, set) else value


def answer(words):
    with suppress(SystemExit, Exception), redirect_stderr(StringIO()):
        parsed = top.parse_args([*start, *words])
        return words, {flag.name: value_of(flag, parsed) for flag in FLAGS}


lines = filter(None, (answer(line(random.Random(seed))) for seed in range(COUNT)))
spellings = {name: [action.dest, action.nargs != 0] for name, action in ACTIONS.items()}
plain = answer(["--model", "acme/a"])[1]
print(json.dumps({"lines": list(lines), "spellings": spellings, "plain": plain}, default=str))
