"""Takes a few facts from the start of a server's log. Nothing else of the log is kept."""

import json
import re
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import Self

from moetune._formats.arguments import Role
from moetune._formats.engine import Engine
from moetune._formats.engines import ENGINES
from moetune._planning.server_args import ServerArgs
from moetune._plugin.log_lines import ANY, SERVES, STANDS_ASIDE

MAX_BYTES = 2**20
_MAX_LINE, _MAX_ARGUMENTS, _MAX_FILES = 2000, 2**15, 16
_COLOUR = re.compile(r"\x1b\[[0-9;]{0,20}m")
_REPEATED = re.compile(r" \[repeated [0-9]+x across cluster\].*")  # from Ray
_ROW = re.compile(r"\b(attention|linear|moe) +\| +[0-9]+ \| ([^|]{1,200}?) +\|")
_PATH = re.compile(r"[-\w/.=,\[\] ]{1,300}", re.ASCII)
_TOKEN = re.compile(r"""'[^']*'|"[^"]*"|[][(){},]|[^][(){},'"]+""")
_PAIR = re.compile(r"""\s*['"]?(\w+)['"]?\s*[:=]\s*(.*)""", re.DOTALL)


@dataclass(frozen=True)
class LogFacts:
    args: ServerArgs | None = None
    loaded: tuple[str, ...] = ()  # the paths of the config files that it read
    missing: tuple[str, ...] = ()  # the names of those that it looked for in vain
    backends: tuple[str, ...] | None = None  # of its MoE layers, if the log lists its layers
    has_started: bool = False
    has_plugin: bool = False
    plugin_serves: str = ""  # its first layer's token counts
    plugin_problem: str = ""  # why it leaves a layer to vLLM

    @classmethod
    def of(cls, log: str) -> Self:
        lines = [each for line in _COLOUR.sub("", log).split("\n") for each in _messages(line)]
        started = re.compile("|".join(engine.log.started for engine in ENGINES.values()))
        start = list(takewhile(lambda line: not started.search(line[:_MAX_LINE]), lines))
        short = [line[:_MAX_LINE] for line in start]
        said = [line for line in short if ANY in line]
        engines, has_started = ENGINES.values(), len(start) < len(lines)
        missing = (path for each in engines for path in _captures(each.log.missing, short))
        backends = next((b for each in engines if (b := _backends(each, short)) is not None), None)
        return cls(
            args=next(filter(None, (_arguments(each, start) for each in engines)), None),
            loaded=_paths(path for each in engines for path in _captures(each.log.loaded, short)),
            missing=_paths(path.rpartition("/")[2] for path in missing),
            backends=backends if has_started else backends or None,  # More rows may follow.
            has_started=has_started,
            has_plugin=bool(said),
            plugin_serves=next(_captures(re.escape(SERVES) + "(.{1,300})", said), ""),
            plugin_problem=next(_captures(re.escape(STANDS_ASIDE) + "(.{1,300})", said), ""),
        )

    @property
    def wanted(self) -> list[str]:
        """The names of all the main files that the server looked for."""
        names = [*(path.rpartition("/")[2] for path in self.loaded), *self.missing]
        return [name for name in names if not name.endswith("_down.json")]

    @property
    def is_final(self) -> bool:
        """Whether a longer log would tell no more."""
        is_checking = self.has_plugin and not self.plugin_serves
        return self.has_started or (bool(self.wanted) and not is_checking)


def _messages(line: str) -> list[str]:
    """Return the lines that a server wrote, without what JSON logging or Ray has added."""
    if (start := line.find('{"', 0, 200)) >= 0 and '"message":' in line:
        with suppress(ValueError, RecursionError, KeyError):
            line = str(json.JSONDecoder().raw_decode(line, start)[0]["message"])
    return _REPEATED.sub("", line).split("\n")


def _captures(pattern: str, lines: list[str]) -> Iterator[str]:
    search = re.compile(pattern).search
    return (found[1].strip() for line in lines if (found := search(line)))


def _paths(texts: Iterator[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(_PATH.fullmatch, texts)))[:_MAX_FILES]


def _backends(engine: Engine, lines: list[str]) -> tuple[str, ...] | None:
    if not (title := engine.log.backend_table) or not any(title in line for line in lines):
        return None
    rows = [row.groups() for line in lines if "|" in line and (row := _ROW.search(line))]
    names = (re.sub(r"[^\w]", " ", text).split()[:1] for kind, text in rows if kind == "moe")
    found = tuple(dict.fromkeys(name[0][:64] for name in names if name))[:4]
    return found if rows else None


def _arguments(engine: Engine, lines: list[str]) -> ServerArgs | None:
    line = next((line for line in lines if engine.log.arguments in line[:_MAX_LINE]), "")
    text = line.partition(engine.log.arguments)[2]
    if len(text) > _MAX_ARGUMENTS or not (given := _fields(text)):
        return None
    listed = engine.arguments
    names = dict.fromkeys(f.name.partition(".")[0] for f in listed.flags if f.role is not Role.FILE)
    words = (
        f"--{path}={value}"
        for name in names
        for path, value in _values(name, given.get(name.replace("-", "_"), ""), listed.json_flags)
        if path not in listed.by_name or value != listed.by_name[path].default
    )
    return ServerArgs.parse(engine.name, list(words))


def _values(path: str, text: str, nested: Container[str]) -> Iterator[tuple[str, str]]:
    """Yield the values that are set, by their paths with dots."""
    inner = _fields(text) if path.partition(".")[0] in nested and path.count(".") < 3 else {}
    for key, each in inner.items():
        yield from _values(f"{path}.{key}", each, nested)
    if not inner and (value := text.strip("'\"")) not in ("", "None", "False", "[]", "{}"):
        yield path, value


def _fields(text: str) -> dict[str, str]:
    """Split the repr of a dict or dataclass into its fields. It is no literal, having enums."""
    depth, items = 0, [""]
    for token in _TOKEN.findall(text):
        depth -= token in ")]}"
        if depth == 1 and token == ",":
            items.append("")
        elif depth > 0:
            items[-1] += token
        depth += token in "([{"
    pairs = map(_PAIR.fullmatch, items if depth == 0 else ())
    return {found[1]: found[2].strip() for found in pairs if found}
