"""Reads from a container how its server is started, as far as a pod's spec shows that."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial

import yaml

from moetune._formats.arguments import Role
from moetune._formats.engines import ENGINES, EngineName
from moetune._planning.command_line import (
    KSERVE,
    UNKNOWN_FLAGS,
    UNSET,
    find_launch,
    split_command,
)
from moetune._planning.flag_parser import flags_of
from moetune._planning.server_args import OF_A_POD, ServerArgs
from moetune_operator._resource.names import Manifest
from moetune_operator._servers.config_maps import Surroundings, expand
from moetune_operator._servers.shell import Command, Files, commands_of, file_at
from moetune_operator._servers.shell_state import Budget, TooComplexError, Variables

_ONLY_MENTION = ("echo", "printf", ":", "grep", "pgrep", "pkill")
_OTHER_IMAGE = re.compile(r"router|gateway|proxy|bench|guidellm|operator|exporter|-sim\b")
_OTHER_PROGRAM = re.compile(
    r"(^|vllm )(bench|chat|complete|run-batch) |sglang\.bench|launch_router|vllm[-_]router"
    r"|benchmark_serving|guidellm"
)
_PROGRAM = re.compile(r"(.*/)?((python|ray|sleep)[\d.]*|(ba)?sh|.*\.(sh|py))")
MAX_ANNOTATION = 2**14
PLUGINS_VARIABLE = "VLLM_PLUGINS"
_FOLDER_VARIABLES = {engine.folder_variable for engine in ENGINES.values()}
_ALONE = Surroundings()
_LISTED = [name for engine in ENGINES.values() for name in engine.arguments.variables]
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
    is_launched: bool = False  # whether its command line was found, and not only its engine
    # Where the flags cannot be read in full, any mention of these in the container counts.
    mentions_lora: bool = False
    mentions_batched: bool = False
    mentions_more_flags: bool = False  # in a file or variable, for a program that is not known
    may_get_more: bool = False  # whether an argument is a variable that only its image could set
    blocking: frozenset[str] = frozenset()  # its variables that keep out our files or our plugin
    is_other: bool = False  # a router, a load test or the like
    env: Mapping[str, str | None] = field(default_factory=dict)  # listed ones, if `args` is None

    @property
    def variables(self) -> dict[str, str]:
        return self.args.known_variables if self.args else {}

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

    def annotated(self, text: str) -> "Server":
        """Return the server with an annotation's arguments in place of its own."""
        own = self.args or ServerArgs(EngineName.VLLM, variables=self.env)
        args = _annotated(text, own.engine).with_variables(own.variables)
        names = {flag.name for role in OF_A_POD for flag in flags_of(args.engine, role)}
        values = {name: own.values[name] for name in names & own.values.keys()} | {**args.values}
        return Server(replace(args, values=values), is_launched=True, blocking=self.blocking)

    def filled_from(self, other: ServerArgs | None) -> "Server":
        """Return the server with what it cannot tell taken from other arguments."""
        if other is None or (self.args and self.args.engine != other.engine):
            return self
        known = {k: v for k, v in (self.args.values if self.args else {}).items() if v is not None}
        unknown_here = dict(self.args.values) if self.args and not other.is_complete else {}
        is_complete = other.is_complete or bool(self.args and self.args.is_complete)
        args = ServerArgs(other.engine, {**unknown_here, **other.values, **known}, is_complete)
        args = args.with_variables(self.args.variables if self.args else self.env)
        return replace(self, args=args)


def read_server(container: Manifest, budget: Budget, around: Surroundings = _ALONE) -> Server:
    line = [*(container.get("command") or ()), *(container.get("args") or ())]
    image = container.get("image") or ""
    engine = _engine_named_in([image, *line])
    env: Mapping[str, str | None] = dict.fromkeys(_LISTED)
    try:
        known, unread = around.environment(container, budget)
        # A Secret is taken to hold only secrets, or no server with one would ever be known.
        assumed = dict.fromkeys(_LISTED if "ConfigMap" not in unread else (), "")
        folder = {"PWD": path} if (path := container.get("workingDir")) else {}
        env = {**env, **assumed, **known}
        words = [expand(word, known, budget, is_open=bool(unread)) for word in line]
        variables = Variables.of(dict.fromkeys(assumed) | known | folder, is_open=bool(unread))
        reader = _Reader(budget, partial(around.file, container, budget))
        server = reader.server(words, variables, None if container.get("command") else image)
        server = replace(server, may_get_more=server.may_get_more or "Secret" in unread)
    except TooComplexError:
        has_file = "--config" in (text := " ".join(line)) and "--no-enable-lora" not in text
        server, env = Server(mentions_more_flags=has_file), dict.fromkeys(_LISTED)
    if server.args is None and not server.is_other:
        env = {**env, **dict.fromkeys(filter(" ".join(line).__contains__, _LISTED))}
        unseen = ServerArgs(engine or EngineName.VLLM, is_complete=False).with_variables(env)
        server = replace(server, args=unseen if engine else None, env=unseen.variables)
    own = server.args
    given = [(each["name"], each.get("value") or "") for each in container.get("env") or ()]
    if not (container.get("command") and own and own.is_complete) or None in own.values.values():
        text = " ".join([*line, *map("= ".join, given)])
        mentions = _LORA.search(text) is not None, _BATCHED.search(text) is not None
        server = replace(server, mentions_lora=mentions[0], mentions_batched=mentions[1])
    return replace(server, blocking=server.blocking | _blocking(given))


def _blocking(env: Iterable[tuple[str, str]]) -> frozenset[str]:
    """Return the variables that name another folder, or list vLLM's plugins without ours."""
    given = {name for name, v in env if name != PLUGINS_VARIABLE or "moetune" not in v.split(",")}
    return frozenset(given & {*_FOLDER_VARIABLES, PLUGINS_VARIABLE})


class _Reader:
    def __init__(self, budget: Budget, files: Files) -> None:
        self._budget, self._files = budget, files

    def server(self, words: list[str], variables: Variables, image: str | None) -> Server:
        """With `image`, the words go to that image's entrypoint."""
        has_words = bool(words)
        if len(words) == 1 and " " in words[0]:  # Only an entrypoint like `sh -c` can take this.
            words = ["sh", "-c", f"exec {words[0]}" if words[0].startswith("-") else words[0]]
        commands = commands_of(words, variables, self._budget, self._files)
        servers = list(filter(None, map(self._launched, commands)))
        lines = (" ".join(each.words[:8])[:500] for each in commands)
        if not servers and any(map(_OTHER_PROGRAM.search, lines)):
            return Server(is_other=True)
        if not servers and image and _OTHER_IMAGE.search(image.rpartition("/")[2]):
            return Server(is_other=True)
        if not servers and image and has_words:
            servers = [self._of_entrypoint(each, image) or Server() for each in commands]
        every = {word.partition("=")[0] for command in commands for word in command.words}
        has_more = "--config" in every or any(UNKNOWN_FLAGS in word for word in every)
        has_more &= every.isdisjoint(("--no-enable-lora", "--no-enable_lora", "--disable-lora"))
        return replace(_agreed(servers), mentions_more_flags=has_more)

    def _of_entrypoint(self, command: Command, image: str) -> Server | None:
        """Read arguments that go to the image's own entrypoint, which may add others."""
        words, name = list(command.words), image.rpartition("/")[2]
        words = words[1:] if words[:1] in (["exec"], ["serve"]) else words
        engine, has_flag = _engine_named_in([name]), any(each.startswith("-") for each in words)
        if not (engine and words and (has_flag or len(words) < 3)) or _PROGRAM.fullmatch(words[0]):
            return None
        start = ["-m", KSERVE] if KSERVE in name else [engine, "serve"]
        return self._launched(Command([*start, *words], command.variables))

    def _launched(self, command: Command) -> Server | None:
        words, variables = command
        if not words or words[0] in _ONLY_MENTION or not (launch := find_launch(words)):
            return None
        engine, at, rest = launch
        if "--help" in rest or "-h" in rest:
            return None
        if "--config" in rest[:-1]:
            index = rest.index("--config")
            if text := file_at(rest[index + 1], variables, self._files):
                own = [*rest[:index], *rest[index + 2 :]]
                first = 0 if not own or own[0].startswith("-") else 1
                rest = [*own[:first], *self._flags_in(text), *own[first:]]
        rest = [*rest, UNKNOWN_FLAGS] if {"xargs", "parallel"} & {*words[:at]} else rest
        self._budget.spend(100 + 3 * len(rest) + sum(map(len, rest)) // 8)
        # Among the wrappers there may be `env NAME=value`.
        given = dict(word.split("=", 1) for word in words[:at] if "=" in word)
        named = (name for name, options in variables.values.items() if options != {None})
        env = {name: "".join(variables.only(name) or ()) for name in (*_LISTED, *named)} | given
        return Server(
            ServerArgs.parse(engine, rest).with_variables(env),
            is_launched=True,
            may_get_more=any(word and not word.strip(UNSET) for word in rest),
            blocking=_blocking(env.items()),
        )

    def _flags_in(self, text: str) -> Iterator[str]:
        """Yield the flags that an engine makes of a --config file."""
        self._budget.spend(len(text))
        try:
            if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(text)):
                raise TooComplexError  # A few of these can stand for billions of values.
            for key, value in (yaml.safe_load(text) or {}).items():
                if value is not False and value != []:
                    values = value if isinstance(value, list) else [] if value is True else [value]
                    yield f"--{key}"
                    yield from (json.dumps(v) if isinstance(v, dict) else str(v) for v in values)
        except Exception:  # A tag raises whatever its constructor does.
            raise TooComplexError from None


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
    found = {
        name: {a.variables.get(name, "") for a in every} for b in every for name in b.variables
    }
    variables = {name: seen.pop() if len(seen) == 1 else None for name, seen in found.items()}
    return Server(
        ServerArgs(every[0].engine, values, all(args.is_complete for args in every), variables),
        is_launched=True,
        may_get_more=any(each.may_get_more for each in servers),
        blocking=frozenset().union(*(each.blocking for each in servers)),
    )


@lru_cache(maxsize=4)  # Each of a pod's containers has the same.
def _annotated(text: str, engine: str) -> ServerArgs:
    try:
        words = split_command(text[:MAX_ANNOTATION])
    except ValueError:
        words = []
    if not words or len(text) > MAX_ANNOTATION:
        return ServerArgs(engine, is_complete=False)
    return ServerArgs.of_command(words, engine)


def _engine_named_in(texts: Sequence[str]) -> str | None:
    names = {name: name for name in ENGINES} | {KSERVE: EngineName.VLLM.value}
    return next((engine for text in texts for name, engine in names.items() if name in text), None)
