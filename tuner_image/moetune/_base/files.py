"""Reads the files that users give us, and writes ours without losing theirs."""

import gzip
import json
import os
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from moetune._base.errors import MoetuneError, summary

MAX_MIB = 16
MAX_BYTES = MAX_MIB * 2**20
_MAX_YAML_KIB, _MAX_MANIFEST_KIB = 256, 2048  # Its parser is slow.
_MAX_VALUES = 500_000
_TOO_MANY = f"it has more than {_MAX_VALUES:,} strings, lists and objects"


def check_value_count(text: str | bytes) -> str | bytes:
    """Raise a ValueError if parsing this JSON would take many times its size in memory."""
    data = text.encode(errors="replace") if isinstance(text, str) else text
    if data.count(b"{") + data.count(b"[") + data.count(b'"') // 2 > _MAX_VALUES:
        raise ValueError(_TOO_MANY)
    return text


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object: plain or gzipped, in UTF-8, -16 or -32, with or without a BOM."""
    return parse_json(read_bytes(path), str(path))


def parse_json(data: bytes, name: str) -> dict[str, Any]:
    try:
        value = json.loads(_bounded(data, name))
    except (ValueError, RecursionError) as error:
        raise MoetuneError(f"{name} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise MoetuneError(f"{name} holds no JSON object.")
    return value


def read_json_or_yaml(path: Path) -> Any:
    first, *others = read_yaml_documents(path, _MAX_YAML_KIB) or [None]
    if others:
        raise MoetuneError(f"{path} holds several YAML documents.")
    return first


def read_yaml_documents(path: Path, max_kib: int = _MAX_MANIFEST_KIB) -> list[Any]:
    """Read the one value of a JSON file, or each document of a YAML file."""
    data = _bounded(read_bytes(path), str(path))
    with suppress(ValueError, RecursionError):
        return [json.loads(data)]  # YAML takes no tabs, which indent much JSON.
    if len(data) > max_kib * 1024:
        too_large = f"too large for YAML ({max_kib} KiB at most)"
        raise MoetuneError(f"{path} is not valid JSON, and {too_large}.")
    try:
        return list(_load_yaml(data))
    except Exception as error:  # A tag such as !!bool raises whatever its constructor does.
        problem = getattr(error, "problem", None) or summary(error)
        mark = getattr(error, "problem_mark", None)
        where = f" in line {mark.line + 1}" if mark else ""
        raise MoetuneError(f"{path} is neither JSON nor YAML: {problem}{where}.") from None


def _load_yaml(data: bytes) -> Iterator[Any]:
    @cache
    def expanded_size(node: yaml.Node) -> int:
        """Count the values with every alias written out, which a small file can make billions."""
        if isinstance(node, yaml.MappingNode):
            return 1 + sum(map(expanded_size, chain.from_iterable(node.value)))
        return 1 + sum(map(expanded_size, node.value if isinstance(node.value, list) else ()))

    loader, size = yaml.SafeLoader(data), 0
    while loader.check_node() and (root := loader.get_node()):
        if (size := size + expanded_size(root)) > _MAX_VALUES:
            raise ValueError(_TOO_MANY)
        yield loader.construct_document(root)


def _bounded(data: bytes, name: str) -> bytes:
    try:
        check_value_count(data)
    except ValueError as error:
        raise MoetuneError(f"{name} is too large: {error}.") from None
    return data


def read_bytes(path: Path) -> bytes:
    """Read a file of up to `MAX_MIB`, and unpack it if it is gzipped."""
    try:
        with path.open("rb") as file:
            zipped = file.peek(2).startswith(b"\x1f\x8b")
            data = (gzip.GzipFile(fileobj=file) if zipped else file).read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise MoetuneError(f"Cannot read {path}: {_reason(error)}.") from None
    if len(data) > MAX_BYTES:
        raise MoetuneError(f"{path} is larger than the limit of {MAX_MIB} MiB.")
    return data


def prepare_folder(folder: Path) -> None:
    """Create a folder and check that it is writable, so that no work is done in vain."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise MoetuneError(f"Cannot write to the folder {folder}: {_reason(error)}.") from None


def write_text(path: Path, text: str) -> None:
    """Replace the file in one step, since a server may be starting from this folder."""
    draft = path.parent / f".moetune-{os.getpid()}"
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        raise MoetuneError(f"Cannot write {path}: {_reason(error)}.") from None


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
