"""Adds a MoE backend's flag to a container's command, and removes it again."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from moetune._formats.arguments import Role
from moetune._formats.engines import ENGINES
from moetune._planning.command_line import find_launch
from moetune._planning.flag_parser import flags_of
from moetune_operator._resource.names import Manifest
from moetune_operator._servers.container import Server, read_server
from moetune_operator._servers.shell_state import Budget, TooComplexError
from moetune_operator._servers.shell_words import parse, text_of

# Holds the flag, so that the container can be read as its owner wrote it.
ADDED_VARIABLE = "MOETUNE_ADDED_FLAG"
_PARTS = ("command", "args")
_TRIAL = "triton"  # Where one backend's flag can go, any other's can.


def why_no_flag(container: Manifest, server: Server, budget: Budget) -> str | None:
    """Return why the flag cannot be added to a container, or None if it can."""
    args = server.args
    if args is None or not server.is_launched:
        return "its command cannot be read"
    names = [flag.name for flag in flags_of(args.engine, Role.MOE_BACKEND)]
    line = " ".join(word for part in _PARTS for word in container.get(part) or ())
    if args.values.keys() & names or names[0] in line.replace("_", "-"):
        return f"it sets --{names[0]} itself"
    if args.nodes != 1:  # Its ranks must all have the same backend.
        return "its server spans several pods"
    if not args.is_complete or server.may_get_more:
        return "it may get further flags from a file or variable"
    edited = with_flag(container, server, _TRIAL, budget)
    return None if edited else "moetune does not fully understand its command"


def with_flag(container: Manifest, server: Server, backend: str, budget: Budget) -> Manifest | None:
    """Return the container with the flag, if reading it again shows just that one change."""
    assert server.args is not None
    flag = ENGINES[server.args.engine].backend_flag(backend)
    own = read_server(container, budget)  # without what ConfigMaps add
    expected = own.args and replace(own, args=own.args.with_values({Role.MOE_BACKEND: backend}))
    with suppress(TooComplexError):
        for edited in _edits(container, flag, budget):
            if read_server(edited, budget) == expected:
                env = [*(edited.get("env") or ()), {"name": ADDED_VARIABLE, "value": flag}]
                return edited | {"env": env}
    return None


def added_flag(container: Manifest) -> str | None:
    variables = container.get("env") or ()
    return next((each.get("value") for each in variables if each["name"] == ADDED_VARIABLE), None)


def remove_flag(container: Manifest) -> None:
    if not (flag := added_flag(container)):
        return
    container["env"] = [each for each in container["env"] if each["name"] != ADDED_VARIABLE]
    for part in container.keys() & _PARTS:
        container[part] = [word.replace(f" {flag}", "") for word in container[part] if word != flag]
    if not container["env"]:
        del container["env"]


def _edits(container: Manifest, flag: str, budget: Budget) -> Iterator[Manifest]:
    """Yield the container with the flag as its last argument, and then inside each script."""
    parts = [part for part in _PARTS if container.get(part)]
    for part in parts[-1:]:
        yield container | {part: [*container[part], flag]}
    for part in parts:
        for index, word in enumerate(container[part]):
            if " " in word and (script := _with_argument(word, flag, budget)):
                words = container[part]
                yield container | {part: [*words[:index], script, *words[index + 1 :]]}


def _with_argument(script: str, argument: str, budget: Budget) -> str | None:
    """Return a script with one more argument for each command that plainly starts a server."""
    source, ends = script.encode(errors="replace"), []
    nodes = [parse(script, budget, as_it_is=True)]
    while nodes:
        budget.spend()
        node = nodes.pop()
        parts = [each for each in node.named_children if not each.type.endswith("redirect")]
        if node.type != "command":
            nodes += parts
            continue
        words = list(map(text_of, parts))
        if find_launch(re.findall(r"[^\s'\"]+", " ".join(words)) if "eval" in words[:1] else words):
            ends.append(parts[-1].end_byte)
    for end in sorted(ends, reverse=True):
        source = b"%b %b%b" % (source[:end], argument.encode(), source[end:])
    return source.decode() if ends else None
