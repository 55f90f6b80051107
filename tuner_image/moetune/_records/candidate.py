"""Reads an existing config file, of any engine, as a candidate to beat."""

from typing import Any

from moetune._kernel.config import Settings
from moetune._kernel.parameters import PARAMETERS, current_value, spelled
from moetune._records.config_checks import check_launchable

MAX_ENTRIES = 256
_DEFAULTS = {key: PARAMETERS[key].default for key in ("GROUP_SIZE_M", "num_warps", "num_stages")}
_SEARCHED = {name for name, row in PARAMETERS.items() if row.values}


def candidate_of(content: Any) -> dict[int, Settings]:
    """Return a file's configs by token count, with only the keys that moetune searches."""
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
    given = {spelled(key): value for key, value in entry.items()}
    known = {key: current_value(key, value) for key, value in given.items() if key in _SEARCHED}
    for key, value in known.items():
        if type(value) is not int and not (type(value) is bool and PARAMETERS[key].is_switch):
            raise ValueError(f"{key} is no whole number")
    return check_launchable(_DEFAULTS | known)
