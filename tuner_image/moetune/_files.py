"""Reading the files that users give us, and writing ours without losing theirs."""

import gzip
import json
import os
import tempfile
import zlib
from pathlib import Path
from typing import Any

from moetune._errors import MoetuneError

MAX_MIB = 16


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object, plain or gzipped, in UTF-8, -16 or -32, with or without a BOM."""
    limit = MAX_MIB * 2**20
    try:
        with path.open("rb") as file:
            zipped = file.peek(2).startswith(b"\x1f\x8b")
            data = (gzip.GzipFile(fileobj=file) if zipped else file).read(limit + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise MoetuneError(f"Cannot read {path}: {_reason(error)}.") from None
    if len(data) > limit:
        raise MoetuneError(f"{path} is larger than the limit of {MAX_MIB} MiB.")
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise MoetuneError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise MoetuneError(f"{path} holds no JSON object.")
    return value


def prepare_folder(folder: Path) -> None:
    """Fail before the work is done, not after."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise MoetuneError(f"Cannot write to the folder {folder}: {_reason(error)}.") from None


def write_text(path: Path, text: str) -> None:
    """Replace the file in one step, since a server may be starting from this folder."""
    draft = path.with_name(f".moetune-{os.getpid()}")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise MoetuneError(f"Cannot write {path}: {_reason(error)}.") from None


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
