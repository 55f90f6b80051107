"""Reads and writes the files that say which kernel serves which token counts."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from .kernels import KERNELS, Parameters
from .layer import Layer
from .log_lines import STANDS_ASIDE, log_once

__all__ = ["Layer", "Range", "Table", "file_name", "file_text", "is_table", "parse", "read_tables"]

TRITON_EXPERTS = "TritonExperts"
_PREFIXES = ("moetune-table,", "moetune-decode,")  # of format versions 2 and 1
_MAX_RANGES = 256  # A server compiles the kernel of each as it starts.


class Range(NamedTuple):
    first: int
    last: int | None  # None: every count from `first` on
    kernel: str
    parameters: Parameters


class Table(NamedTuple):
    """The kernels for one layer. The server's backend keeps the counts that no range covers."""

    device_name: str
    layer: Layer
    experts_class: str  # the backend, by the name of vLLM's class
    # The versions that it was measured with. Version 1 of the file has none, and suits any.
    vllm: str
    triton: str
    ranges: tuple[Range, ...]

    def checked(self) -> "Table":
        """Return the table, or raise a ValueError if a server could not safely follow it."""
        if not 0 < len(self.ranges) <= _MAX_RANGES:
            raise ValueError(f"a table has 1 to {_MAX_RANGES} ranges, and not {len(self.ranges)}")
        before: float = 0
        for first, last, name, parameters in self.ranges:
            if name not in KERNELS:
                raise ValueError(f"there is no kernel {name!r}")
            end = float("inf") if last is None else last
            if type(first) is not int or type(last or 0) is not int or not before < first <= end:
                raise ValueError(f"the range from {first!r} to {last!r} is empty or out of order")
            if end > (KERNELS[name].max_tokens or end):
                raise ValueError(f"the {name} kernel takes up to {KERNELS[name].max_tokens} tokens")
            KERNELS[name].check(self.layer, parameters)
            before = end
        return self

    def at(self, tokens: int) -> Range | None:
        return next((r for r in self.ranges if r.first <= tokens <= (r.last or tokens)), None)

    def largest_up_to(self, tokens: int) -> int:
        """Return the largest count of a range that is at most `tokens`, or else 0."""
        ends = (min(r.last or tokens, tokens) for r in self.ranges if r.first <= tokens)
        return max(ends, default=0)

    def summary(self) -> str:
        """Return the counts of each kernel, such as "decode at 1-4, 8; grouped at 16+"."""
        spans: dict[str, list[tuple[int, int | None]]] = {}
        for first, last, kernel, _ in self.ranges:
            own = spans.setdefault(kernel, [])
            own.append((own.pop()[0] if own and own[-1][1] == first - 1 else first, last))

        def text(first: int, last: int | None) -> str:
            return f"{first}+" if last is None else f"{first}-{last}" if last > first else f"{last}"

        return "; ".join(f"{k} at {', '.join(text(*s) for s in own)}" for k, own in spans.items())


def is_table(name: str) -> bool:
    """Return whether a file of this name is the plugin's, and not one of vLLM's."""
    return name.startswith(_PREFIXES) and name.endswith(".json")


def file_name(table: Table) -> str:
    """Return a name that vLLM never looks for. The plugin goes by the file's content."""
    digest = hashlib.sha256(json.dumps([table.layer, table.experts_class]).encode()).hexdigest()
    device = re.sub(r"[\s/]+", "_", table.device_name)
    return f"{_PREFIXES[0]}{table.layer},{digest[:8]},device_name={device}.json"


def file_text(table: Table) -> str:
    ranges = [
        each._replace(parameters=dict(sorted(each.parameters.items())))._asdict()
        for each in table.ranges
    ]
    content = table._asdict() | {"layer": table.layer._asdict(), "ranges": ranges}
    return json.dumps({"format_version": 2} | content, indent=1) + "\n"


def parse(text: str | bytes) -> Table:
    """Return the checked table in a file of any released version, or raise a ValueError."""
    try:
        content = json.loads(text)
        if (version := content.pop("format_version")) not in (1, 2):
            raise ValueError(f"its format_version is {version!r}, and not 1 or 2")
        content = _from_version_1(content) if version == 1 else content
        ranges = tuple(Range(**each) for each in content["ranges"])
        return Table(**content | {"layer": Layer(**content["layer"]), "ranges": ranges}).checked()
    except (AttributeError, KeyError, RecursionError, TypeError) as error:
        raise ValueError(f"a field is missing, unknown or of the wrong type: {error}") from None


def read_tables(folder: Path) -> list[Table]:
    """Read a folder's tables, the newer format first. A damaged file is skipped, and logged."""
    tables = []
    for path in (each for start in _PREFIXES for each in sorted(folder.glob(f"{start}*.json"))):
        try:
            tables.append(parse(path.read_bytes()))
        except (OSError, ValueError) as error:
            log_once(f"{STANDS_ASIDE}it cannot use {path}: {error}")
    return tables


def _from_version_1(content: dict[str, Any]) -> dict[str, Any]:
    """That version has the decode kernel's tiles for single counts, on Triton's weights."""
    ranges = []
    for count, tiles in sorted((int(key), each) for key, each in content.pop("tokens").items()):
        flat = {f"{side}.{key}": tiles[side][key] for side in tiles for key in tiles[side]}
        ranges.append(Range(count, count, "decode", flat)._asdict())
    return content | {"experts_class": TRITON_EXPERTS, "vllm": "", "triton": "", "ranges": ranges}
