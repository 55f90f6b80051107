"""Tells what the shell's own commands do to its variables."""

import posixpath
import re
from collections.abc import Sequence

from moetune._planning.command_line import is_known
from moetune_operator._servers.shell_state import (
    ARGUMENTS,
    TooComplexError,
    Variables,
)

_SET_NAMED = ("read", "mapfile", "readarray", "getopts", "let", "pushd", "popd")
_ALSO_SET = ("REPLY", "MAPFILE", "OPTARG", "OPTIND", "PWD")
_MAY_CHANGE = re.compile(r"=|DEBUG|\b(set|shift|source|eval|read)\b")
_DECLARE = ("export", "declare", "typeset", "local", "readonly", "unset")


def after_builtin(program: str, words: Sequence[str], state: Variables) -> Variables | None:
    """Return the variables after a command, or None if it is none that changes them."""
    text = " ".join(words)
    is_hook = program == "trap" and re.search(r"DEBUG|ERR|RETURN", text)
    if program in ("alias", "enable") or (is_hook and _MAY_CHANGE.search(text)):
        raise TooComplexError  # These change what later commands mean.
    if program in _SET_NAMED or (program in ("printf", "wait") and re.match("-[vnp]", text)):
        names = re.findall(r"[A-Za-z_]\w*", re.sub(r"(^| )-[a-z]", " ", text))
        return state.forgetting([*names, *_ALSO_SET]) if is_known(text) else state.after_anything()
    if program in _DECLARE:  # The parser has not taken it for one, as under `command`.
        return state.after_anything()
    if program == "cd":
        path = posixpath.join("".join(state.only("PWD") or ()), text)
        return state.forgetting(["PWD"]) if text[:1] in "-~" else state.with_value("PWD", (path,))
    if program == "shift":
        count, lists = int(text or 1) if re.fullmatch("[0-9]{0,3}", text) else -1, []
        for each in state.options(ARGUMENTS):
            if count < 0 or not is_known("".join((each or ())[:count])):
                return state.forgetting([ARGUMENTS])
            lists.append(each[count:] if each and len(each) >= count else each)
        return state.with_value(ARGUMENTS, *lists)
    return _after_set(list(words), state) if program == "set" else None


def _after_set(words: list[str], state: Variables) -> Variables:
    while words and re.fullmatch(r"[-+]\w+", words[0]):
        option = words.pop(0)
        name = words.pop(0) if "o" in option and words else ""
        if "k" in option or name == "keyword":
            raise TooComplexError
    if words and (not is_known(words[0]) or words[0] in ("-", "+")):
        return state.forgetting([ARGUMENTS])
    return state.with_value(ARGUMENTS, tuple(words[words[0] == "--" :])) if words else state
