"""Tells what assignments, expansions and the shell's own commands do to its variables."""

import math
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

from tree_sitter import Node

from moetune._planning.command_line import UNKNOWN_WORDS, is_known
from moetune_operator._servers.shell_state import (
    ARGUMENTS,
    READ_ONLY,
    YES,
    Budget,
    TooComplexError,
    Variables,
    any_value,
    joined,
)
from moetune_operator._servers.shell_words import Expander, text_of

_ARITHMETIC = re.compile(r"(\(\(|\$\[).*", re.DOTALL)
_CHANGES = re.compile(
    r"(?<!\w)(\w+)(?:\[\w*\])?\s*(?:\+\+|--|(?:<<|>>|[-+*/%&|^])?=(?!=))|(?:\+\+|--)\s*(\w+)"
)
_MAX_COMBINATIONS = 64
_SET_NAMED = ("read", "mapfile", "readarray", "getopts", "let", "pushd", "popd")
_ALSO_SET = ("REPLY", "MAPFILE", "OPTARG", "OPTIND", "PWD")
_MAY_CHANGE = re.compile(r"=|DEBUG|\b(set|shift|source|eval|read)\b")
_DECLARE = ("export", "declare", "typeset", "local", "readonly", "unset")


def expanders(node: Node, state: Variables, budget: Budget) -> Iterator[Expander]:
    """Yield an expander for each combination of the values of the variables in a node."""
    budget.spend(len(text := text_of(node)) // 32)
    state = state.forgetting(_calculated_in(text))
    used = {name or ARGUMENTS for name in re.findall(r"\$\{?(?:([A-Za-z_]\w*)|[1-9@*])", text)}
    varied = {name: found for name in used if len(found := state.options(name)) > 1}
    if math.prod(map(len, varied.values())) > _MAX_COMBINATIONS:
        varied = {}
    for values in product(*varied.values()):
        yield Expander(state, dict(zip(varied, values, strict=True)), budget)


def after_words(node: Node, state: Variables, budget: Budget) -> Variables:
    """Return the state without the variables that expanding a node's words could set."""
    budget.spend(len(text := text_of(node)) // 32)
    return state.forgetting([*_calculated_in(text), *re.findall(r"\$\{(\w+):?=", text)])


def after_assignment(node: Node, state: Variables, budget: Budget) -> Variables:
    name = text_of(node.named_children[0]).partition("[")[0]
    given, appends = node.child_by_field_name("value"), node.children[1].type == "+="
    if node.named_children[0].type == "subscript":
        return after_words(node, state, budget).forgetting([name])
    ends = []
    for old, expander in product(state.options(name), expanders(node, state, budget)):
        if given is not None and given.type == "array":
            items = expander.words(each for each in given.named_children if each.type != "comment")
            is_keyed = any(each.startswith("[") for each in items)
            value = any_value(name) if is_keyed else (*(old or ()) * appends, *items)
        else:
            first, *others = old or ("",)  # Only the first of an array is replaced.
            text = first * appends + (expander.text(given) if given else "")
            value = (*(any_value(name) if text == UNKNOWN_WORDS else [text]), *others)
        budget.spend(len(value) + len(state.values) // 32, sum(map(len, value)))
        ends.append(expander.state_after.assigned(name, value))
    return joined(budget, *ends) or state


def after_declaration(node: Node, state: Variables, budget: Budget) -> tuple[Variables, list[str]]:
    """Follow `export`, `local`, `unset` and their like. Also return the names that are local."""
    verb, texts = text_of(node.children[0]), list(map(text_of, node.named_children))
    options = "".join(text for text in texts if text.startswith(("-", "+")))
    if options.strip("-axrgvAp") and (verb, options) != ("export", "-f"):
        raise TooComplexError  # Such as `declare -i`, which changes later assignments.
    first, names, is_local = state, [], verb in ("local", "declare", "typeset")
    state = after_words(node, state, budget)
    for each, text in zip(node.named_children, texts, strict=True):
        budget.spend(1 + len(state.values) // 32)
        if not (found := re.match(r"\w+(?=$|\+?=|\[)", text)):
            state = state if text.startswith("-") else state.after_anything()
            continue
        names.append(name := found[0])
        if each.type == "variable_assignment" and not (is_local and "+=" in text):
            state = state.assigned(name, *after_assignment(each, first, budget).options(name))
        elif verb == "unset" and name == text:
            state = replace(state.assigned(name, None), exported=state.exported - {name})
        elif name != text or is_local:
            state = state.forgetting([name])
        if verb == "export" or "x" in options:
            state = state.exporting(name)
        if verb == "readonly" or "r" in options:
            state = state.with_value(READ_ONLY + name, YES)
    return state, names * is_local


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


def _calculated_in(text: str) -> list[str]:
    """Return the variables that arithmetic in a text may set."""
    arithmetic = _ARITHMETIC.search(text)
    return ["".join(each) for each in _CHANGES.findall(arithmetic[0])] if arithmetic else []
