"""Reads an existing config file, of vLLM or SGLang, as a candidate to beat."""

from typing import Any

from moetune._kernel.config import KEYS, Settings
from moetune._records.config_checks import check_launchable

MAX_ENTRIES = 256
_SPELLING = {key.lower(): key for key in (*KEYS, "USE_TMA")}
_LEFT_OUT = {"GROUP_SIZE_M": 1, "num_warps": 4, "num_stages": 3}


def candidate_of(content: Any) -> dict[int, Settings]:
    """Keys that only some version or GPU takes are dropped, but for USE_TMA."""
    if not isinstance(content, dict):
        raise ValueError("it does not map token counts to configs")
    entries = {str(key).strip(): value for key, value in content.items()}
    entries = {key: value for key, value in entries.items() if key.lower() != "triton_version"}
    if not 0 < len(entries) <= MAX_ENTRIES:
        raise ValueError(f"it must have from 1 to {MAX_ENTRIES} configs")
    table = {}
    for key, entry in entries.items():
        if not (key.isascii() and key.isdecimal() and len(key) < 10 and int(key)):
            raise ValueError(f"its key {key[:40]!r} is no token count")
        try:
            table[int(key)] = _settings(entry)
        except ValueError as error:
            raise ValueError(f"at {key} tokens, {error}") from None
    return dict(sorted(table.items()))


def _settings(entry: Any) -> Settings:
    if not isinstance(entry, dict):
        raise ValueError("there is no config")
    spelled = {_SPELLING.get(str(key).strip().lower()): value for key, value in entry.items()}
    known = {key: value for key, value in spelled.items() if key}
    for key, value in known.items():
        if type(value) is not int and not (key == "USE_TMA" and type(value) is bool):
            raise ValueError(f"{key} is no whole number")
    return check_launchable(_LEFT_OUT | known)
