"""Adds a MoE backend's flag to a container's command, and removes it again."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace

from moetune._formats.arguments import Role
from moetune._formats.engines import ENGINES
from moetune._planning.server_args import flags_of
from moetune_operator._resource.names import Manifest
from moetune_operator._servers.container import Server, read_server
from moetune_operator._servers.shell import with_argument
from moetune_operator._servers.shell_words import Budget, TooComplexError

# Holds the flag, so that the container can be read as its owner wrote it.
ADDED_VARIABLE = "MOETUNE_ADDED_FLAG"
_PARTS = ("command", "args")
_TRIAL = "triton"  # Where one backend's flag can go, any other's can.


def why_no_flag(
    container: Manifest, server: Server, annotations: Mapping[str, str], budget: Budget
) -> str | None:
    """Return why the flag cannot be added to a container, or None if it can."""
    args = server.args
    if args is None or not server.is_launched:
        return "its command cannot be read"
    names = [flag.name for flag in flags_of(args.engine, Role.MOE_BACKEND)]
    line = " ".join(word for part in _PARTS for word in container.get(part) or ())
    if args.values.keys() & names or names[0] in line.replace("_", "-"):
        return f"it sets --{names[0]} itself"
    if not args.is_complete or server.may_get_more:
        return "it may get further flags from a file or variable"
    edited = with_flag(container, server, _TRIAL, annotations, budget)
    return None if edited else "moetune does not fully understand its command"


def with_flag(
    container: Manifest,
    server: Server,
    backend: str,
    annotations: Mapping[str, str],
    budget: Budget,
) -> Manifest | None:
    """Return the container with the flag, if reading it again shows just that one change."""
    assert server.args is not None
    flag = ENGINES[server.args.engine].backend_flag(backend)
    expected = replace(server, args=server.args.with_values({Role.MOE_BACKEND: backend}))
    try:
        for edited in _edits(container, flag, budget):
            if read_server(edited, annotations, budget) == expected:
                env = [*(edited.get("env") or ()), {"name": ADDED_VARIABLE, "value": flag}]
                return edited | {"env": env}
    except TooComplexError:
        pass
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
            if " " in word and (script := with_argument(word, flag, budget)):
                edited = copy.copy(container[part])
                edited[index] = script
                yield container | {part: edited}
