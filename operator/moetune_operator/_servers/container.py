"""Reads from a container how its server is started, as far as a pod's spec shows that."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from moetune._formats.arguments import Role
from moetune._formats.engines import ENGINES, EngineName
from moetune._planning.server_args import (
    UNKNOWN_FLAGS,
    UNSET,
    ServerArgs,
    find_launch,
    flags_of,
    is_known,
    split_command,
)
from moetune_operator._resource.names import ARGS_ANNOTATION, Manifest
from moetune_operator._servers.shell import Command, Variables, commands_of
from moetune_operator._servers.shell_words import Budget, TooComplexError, unknown

_KUBELET_VARIABLE = re.compile(r"\$\$|\$\(([-\w.]{1,253})\)")
_ONLY_MENTION = ("echo", "printf", ":", "grep", "pgrep", "pkill")
_PLAIN_VALUE = re.compile(r"[-\w.]{1,32}", re.ASCII)
_MAX_ANNOTATION = 2**14
_BATCHED = re.compile("|".join(name for e in ENGINES.values() for name in e.batched_backends))
_LORA_FLAGS = "|".join(flag.name for engine in ENGINES for flag in flags_of(engine, Role.LORA))
# Also as a key in JSON, or as a variable that an entrypoint turns into the flag.
_LORA = re.compile(
    rf"(?<!no[-_])({_LORA_FLAGS.replace('-', '[-_]')})(?![-\w])"
    r"(?![\"' ]*[:=][\"' ]*(false|0)\b)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Server:
    """What is known of the server in a container. It holds none of the server's secrets."""

    args: ServerArgs | None = None  # None if not even the engine can be told
    variables: Mapping[str, str] = field(default_factory=dict)
    is_launched: bool = False  # whether its command line was found, and not only its engine
    # Where the flags cannot be read in full, any mention of these in the container counts.
    mentions_lora: bool = False
    mentions_batched: bool = False
    mentions_more_flags: bool = False  # in a file or variable, for a program that is not known
    may_get_more: bool = False  # whether an argument is a variable that only its image could set

    @property
    def has_lora(self) -> bool:
        return self.mentions_lora or bool(self.args and self.args.is_on(Role.LORA))

    @property
    def may_hide_lora(self) -> bool:
        """Whether it takes flags from a file or variable that cannot be read."""
        if self.is_launched and self.args:
            return self.args.is_on(Role.LORA) is None
        return self.mentions_more_flags

    @property
    def is_batched(self) -> bool:
        if self.args is None:
            return self.mentions_batched
        names = {self.args.moe_backend, self.args.get(Role.ALL_TO_ALL), *self.variables.values()}
        return self.mentions_batched or not names.isdisjoint(
            ENGINES[self.args.engine].batched_backends
        )

    def filled_from(self, other: ServerArgs | None) -> "Server":
        """Return the server with what it cannot tell taken from other arguments."""
        if other is None or (self.args and self.args.engine != other.engine):
            return self
        known = {k: v for k, v in (self.args.values if self.args else {}).items() if v is not None}
        unknown_here = dict(self.args.values) if self.args and not other.is_complete else {}
        is_complete = other.is_complete or bool(self.args and self.args.is_complete)
        args = ServerArgs(other.engine, {**unknown_here, **other.values, **known}, is_complete)
        return replace(self, args=args)


def read_server(container: Manifest, annotations: Mapping[str, str], budget: Budget) -> Server:
    line = [*(container.get("command") or ()), *(container.get("args") or ())]
    engine = _engine_named_in([container.get("image") or "", *line])
    try:
        env = _environment(container, budget)
        server = _from_command(container, line, env, budget)
    except TooComplexError:
        env, server = {}, Server()
    if server.args is None and engine:
        args = ServerArgs(engine, is_complete=False)
        server = replace(server, args=args, variables=_listed(engine, env))
    if annotated := _annotated(annotations, server.args.engine if server.args else EngineName.VLLM):
        return Server(annotated, server.variables or _listed(annotated.engine, env), True)
    own = server.args
    if container.get("command") and own and own.is_complete and None not in own.values.values():
        return server
    settings = (f"{each['name']}= {each.get('value', '')}" for each in container.get("env") or ())
    text = " ".join([*line, *settings])
    mentions = _LORA.search(text) is not None, _BATCHED.search(text) is not None
    return replace(server, mentions_lora=mentions[0], mentions_batched=mentions[1])


def _environment(container: Manifest, budget: Budget) -> dict[str, str]:
    env: dict[str, str] = {}
    for each in container.get("env") or ():
        name, value = each["name"], each.get("value") or ""
        env[name] = unknown(name) if "valueFrom" in each else _expand(value, container, env, budget)
    return env


def _expand(text: str, container: Manifest, env: Mapping[str, str], budget: Budget) -> str:
    """Replace each `$(NAME)` as the kubelet does. It leaves those that it has no value for."""

    def value(found: re.Match[str]) -> str:
        other = unknown(found[1] or "") if container.get("envFrom") else found[0]
        result = env.get(found[1], other) if found[1] else "$"
        budget.spend(characters=len(result))
        return result

    budget.spend()
    return _KUBELET_VARIABLE.sub(value, text)


def _from_command(
    container: Manifest, line: Sequence[str], env: Mapping[str, str], budget: Budget
) -> Server:
    words = [_expand(word, container, env, budget) for word in line]
    if len(words) == 1 and " " in words[0]:  # Only an entrypoint like `sh -c` can take this.
        words = ["sh", "-c", f"exec {words[0]}" if words[0].startswith("-") else words[0]]
    variables = Variables.of(env, is_open=bool(container.get("envFrom")))
    commands = commands_of(words, variables, budget)
    servers = list(filter(None, map(_launched, commands)))
    if not servers and not container.get("command") and line:
        servers = [_of_entrypoint(each, container.get("image") or "") for each in commands]
    every = {word.partition("=")[0] for command in commands for word in command.words}
    has_more = "--config" in every or any(UNKNOWN_FLAGS in word for word in every)
    has_more &= every.isdisjoint(("--no-enable-lora", "--no-enable_lora"))
    return replace(_agreed(servers), mentions_more_flags=has_more)


def _launched(command: Command) -> Server | None:
    words = command.words
    if not words or words[0] in _ONLY_MENTION or not (launch := find_launch(words)):
        return None
    engine, rest = launch
    if "--help" in rest or "-h" in rest:
        return None
    # Among the wrappers there may be `env NAME=value`.
    given = dict(word.split("=", 1) for word in words[: len(words) - len(rest)] if "=" in word)
    variables = _listed(engine, _texts(command, engine) | given)
    is_open = any(word and not word.strip(UNSET) for word in rest)
    return Server(ServerArgs.parse(engine, rest), variables, True, may_get_more=is_open)


def _of_entrypoint(command: Command, image: str) -> Server:
    """Read arguments that go to the image's own entrypoint, which may add others."""
    words = list(command.words)
    words = words[1:] if words[:1] in (["exec"], ["serve"]) else words
    if engine := _engine_named_in([image]):
        has_flag = any(word.startswith("--") for word in words)
        is_program = not words or words[0].rpartition("/")[2].startswith(("python", "ray", "sleep"))
        if not is_program and (has_flag or len(words) < 3 or words[0].startswith("-")):
            args = ServerArgs.parse(engine, words)
            return Server(args, _listed(engine, _texts(command, engine)), True)
    return Server()


def _agreed(servers: Sequence[Server]) -> Server:
    """Return what all the ways of starting the server have in common."""
    every = [server.args for server in servers if server.args]
    if not every or len(every) < len(servers) or len({args.engine for args in every}) > 1:
        return Server()
    values: dict[str, str | None] = {}
    for flag in ENGINES[every[0].engine].arguments.flags:
        if any(flag.name in args.values for args in every):
            seen = {args.values.get(flag.name, flag.default) for args in every}
            values[flag.name] = seen.pop() if len(seen) == 1 else None
    args = ServerArgs(every[0].engine, values, all(args.is_complete for args in every))
    shared = servers[0].variables.items()
    variables = {k: v for k, v in shared if all(each.variables.get(k) == v for each in servers)}
    return Server(args, variables, True, may_get_more=any(each.may_get_more for each in servers))


def _annotated(annotations: Mapping[str, str], engine: str) -> ServerArgs | None:
    text = annotations.get(ARGS_ANNOTATION, "")
    if not text.strip():
        return None
    try:
        words = split_command(text[:_MAX_ANNOTATION])
    except ValueError:
        words = []
    if not words or len(text) > _MAX_ANNOTATION:
        return ServerArgs(engine, is_complete=False)
    return ServerArgs.of_command(words, engine)


def _texts(command: Command, engine: str) -> dict[str, str]:
    names = ENGINES[engine].arguments.variables
    return {name: "".join(command.variables.only(name) or ()) for name in names}


def _listed(engine: str, env: Mapping[str, str]) -> dict[str, str]:
    values = ((name, env.get(name, "")) for name in ENGINES[engine].arguments.variables)
    return {
        name: value for name, value in values if is_known(value) and _PLAIN_VALUE.fullmatch(value)
    }


def _engine_named_in(texts: Sequence[str]) -> str | None:
    return next((name for text in texts for name in ENGINES if name in text), None)
