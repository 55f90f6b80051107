"""Finds the commands that a shell script may run. Nothing is executed.

No condition is evaluated either. Each variable has the set of all values that it may have, and a
command is listed once for each combination.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple, Self

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from moetune._planning.server_args import UNKNOWN, find_launch
from moetune_operator._servers.shell_words import (
    Budget,
    Expander,
    TooComplexError,
    Value,
    text_of,
    unknown,
)

_BASH = Language(tree_sitter_bash.language())
_SHELLS = ("sh", "bash", "dash", "ash", "zsh")
# These files put tools on the path, and say nothing of a server.
_SETS_UP_TOOLS = re.compile(r"/bin/activate$|^/etc/profile|bashrc$")
_MAX_VALUES, _MAX_COMBINATIONS = 8, 64
_STEPS_PER_SYMBOL = 10  # The parser's time grows with the square of their number, on bad input.


@dataclass(frozen=True)
class Variables:
    values: Mapping[str, frozenset[Value]]
    is_open: bool = False  # Any other variable may be set too, as by `envFrom` or `source`.

    @classmethod
    def of(cls, env: Mapping[str, str], *, is_open: bool) -> Self:
        return cls({name: frozenset({(value,)}) for name, value in env.items()}, is_open)

    def options(self, name: str) -> frozenset[Value]:
        other = (unknown(name),) if self.is_open else None
        return self.values.get(name, frozenset({other}))

    def only(self, name: str) -> Value:
        options = self.options(name)
        return next(iter(options)) if len(options) == 1 else (unknown(name),)

    def with_value(self, name: str, *options: Value) -> Self:
        few = options if len(set(options)) <= _MAX_VALUES else [(unknown(name),)]
        return replace(self, values={**self.values, name: frozenset(few)})


class Command(NamedTuple):
    words: Sequence[str]
    variables: Variables


class _Exits(NamedTuple):
    """The variables after a statement, for each way in which it can end. None if it cannot."""

    success: Variables | None
    failure: Variables | None


def commands_of(words: Sequence[str], variables: Variables, budget: Budget) -> list[Command]:
    """Return the command itself, or those of its script if it starts a shell."""
    script = _Script(budget)
    try:
        script.execute(words, variables)
    except RecursionError:
        raise TooComplexError from None
    return script.commands


def with_argument(script: str, argument: str, budget: Budget) -> str | None:
    """Return a script with one more argument for each command that plainly starts a server."""
    source, ends = script.encode(errors="replace"), []
    nodes = [_parse(source, budget)]
    while nodes:
        budget.spend()
        node = nodes.pop()
        parts = [each for each in node.named_children if not each.type.endswith("redirect")]
        words = list(map(text_of, parts))
        if node.type != "command":
            nodes += parts
        elif find_launch(
            re.findall(r"[^\s'\"]+", " ".join(words)) if "eval" in words[:1] else words
        ):
            ends.append(parts[-1].end_byte)
    for end in sorted(ends, reverse=True):
        source = b"%b %b%b" % (source[:end], argument.encode(), source[end:])
    return source.decode() if ends else None


def _parse(source: bytes, budget: Budget) -> Node:
    symbols = len(re.findall(rb"[|<>()`]", source))
    budget.spend(len(source) // 3 + _STEPS_PER_SYMBOL * symbols)
    root = Parser(_BASH).parse(source).root_node
    if root.has_error:
        raise TooComplexError
    return root


class _Script:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.commands: list[Command] = []

    def execute(self, words: Sequence[str], variables: Variables) -> _Exits:
        program = words[0] if words else ":"
        if program == "eval":
            return self._run(self._parse(" ".join(words[1:])), variables)
        if program in ("source", "."):
            is_set_up = _SETS_UP_TOOLS.search(" ".join(words[1:2])) is not None
            variables = variables if is_set_up else replace(variables, is_open=True)
        elif program in ("read", "mapfile", "readarray"):
            for name in words[1:]:
                variables = variables.with_value(name, (unknown(name),))
        elif call := _shell_call(words):
            inner = variables.with_value("@", tuple(call[2:])).with_value("*", tuple(call[2:]))
            for index in range(10):
                inner = inner.with_value(str(index), tuple(call[1 + index :][:1]) or None)
            self._run(self._parse(call[0]), inner)
        else:
            self.commands.append(Command(words, variables))
        ends = program == "exit" or (program == "exec" and len(words) > 1)
        return _Exits(None, None) if ends else _Exits(variables, variables)

    def _parse(self, text: str) -> Node:
        self._budget.spend(characters=len(text))
        # The grammar does not know the idiom of a comment in backticks between continued lines.
        plain = re.sub(r"`#[^`\n]{0,500}`", "", text.replace("\r\n", "\n"))
        return _parse(plain.encode(errors="replace"), self._budget)

    def _run(self, node: Node, state: Variables | None) -> _Exits:
        if state is None:
            return _Exits(None, None)
        self._budget.spend(2 + len(state.values) // 64)
        children = node.named_children
        match node.type:
            case "command" | "redirected_statement":
                return self._command(node, state)
            case "variable_assignment":
                return _Exits(self._assign(node, state), None)
            case "unset_command":
                unset = dict.fromkeys(map(text_of, children), frozenset[Value]({None}))
                return _Exits(replace(state, values={**state.values, **unset}), None)
            case "list":
                return self._list(node, state)
            case "if_statement" | "case_statement":
                after = self._branches(node, state)
            case "subshell" | "pipeline" | "function_definition" | "negated_command":
                # A function may be called at any later time, and so may set its variables.
                after = self._join(state, *self._sequence(children, state))
                after = state if node.type in ("subshell", "pipeline") else after
            case "for_statement" | "c_style_for_statement" | "while_statement":
                if counter := node.child_by_field_name("variable"):
                    state = state.with_value(text_of(counter), (UNKNOWN,))
                # A second round shows the values that grow with each.
                once = self._join(state, *self._sequence(children, state))
                after = self._join(once, *self._sequence(children, once))
            case _:
                exits = self._sequence(children, state)
                return _Exits(state, state) if node.type == "test_command" else exits
        return _Exits(after, after)

    def _sequence(self, nodes: Sequence[Node], state: Variables | None) -> _Exits:
        exits = _Exits(state, None)
        for node in nodes:
            is_background = node.next_sibling is not None and node.next_sibling.type == "&"
            before = self._join(*exits)
            exits = self._run(node, before)
            exits = _Exits(before, None) if is_background else exits
        return exits

    def _list(self, node: Node, state: Variables) -> _Exits:
        first, *_, second = node.named_children
        left = self._run(first, state)
        if any(child.type == "&&" for child in node.children):
            right = self._run(second, left.success)
            return _Exits(right.success, self._join(left.failure, right.failure))
        right = self._run(second, left.failure)
        return _Exits(self._join(left.success, right.success), right.failure)

    def _branches(self, node: Node, state: Variables) -> Variables | None:
        others = ("elif_clause", "else_clause", "case_item")
        branches = [[child for child in node.named_children if child.type not in others]]
        branches += [child.named_children for child in node.named_children if child.type in others]
        ends = [each for branch in branches for each in self._sequence(branch, state)]
        has_else = any(child.type == "else_clause" for child in node.named_children)
        return self._join(*ends, None if has_else else state)

    def _command(self, node: Node, state: Variables) -> _Exits:
        command = node.child_by_field_name("body") if node.type != "command" else node
        if command is None or command.type != "command":
            return self._run(command, state) if command else _Exits(state, state)
        parts = [each for each in command.named_children if not each.type.endswith("redirect")]
        for redirect in node.children_by_field_name("redirect"):
            # The parser takes any arguments after a redirection for more of its targets.
            parts += redirect.children_by_field_name("destination")[1:]
        own = state
        while parts and parts[0].type == "variable_assignment":
            own = self._assign(parts.pop(0), own)
        lines = dict.fromkeys(tuple(each.words(parts)) for each in self._expanders(node, state))
        exits = [self.execute(words, own) for words in lines]
        ends = _Exits(*(self._join(*each) for each in zip(*exits, strict=True)))
        return ends if own is state or ends.success is None else _Exits(state, state)

    def _assign(self, node: Node, state: Variables) -> Variables:
        name = text_of(node.named_children[0]).partition("[")[0]
        given, appends = node.child_by_field_name("value"), node.children[1].type == "+="
        if node.named_children[0].type == "subscript":
            return state.with_value(name, (unknown(name),))
        options: list[Value] = []
        olds = state.options(name) if appends else [None]
        for old, expander in product(olds, self._expanders(node, state)):
            if given is not None and given.type == "array":
                items = (each for each in given.named_children if each.type != "comment")
                options.append((*(old or ()), *expander.words(items)))
            else:
                text = "".join(old or ()) + (expander.text(given) if given else "")
                options.append((unknown(name) if text == UNKNOWN else text,))
            self._budget.spend(len(options[-1] or ()), sum(map(len, options[-1] or ())))
        return state.with_value(name, *options)

    def _expanders(self, node: Node, state: Variables) -> Iterator[Expander]:
        """Yield an expander for each combination of the values of the variables in a node."""
        names = set(re.findall(r"\$\{?(\w+)", text_of(node)))
        varied = {name: found for name in names if len(found := state.options(name)) > 1}
        if math.prod(map(len, varied.values())) > _MAX_COMBINATIONS:
            varied = {}
        for values in product(*varied.values()):
            chosen = dict(zip(varied, values, strict=True))

            def look_up(name: str, chosen: Mapping[str, Value] = chosen) -> Value:
                return chosen[name] if name in chosen else state.only(name)

            yield Expander(look_up, self._budget)

    def _join(self, *states: Variables | None) -> Variables | None:
        """Return variables that may have any value that they have in one of the states."""
        distinct = list({id(each): each for each in states if each is not None}.values())
        if len(distinct) < 2:
            return distinct[0] if distinct else None
        names = {name for each in distinct for name in each.values}
        self._budget.spend(len(names) * len(distinct) // 32)
        values = {}
        for name in names:
            options = frozenset[Value]().union(*(each.options(name) for each in distinct))
            values[name] = options if len(options) <= _MAX_VALUES else frozenset({(unknown(name),)})
        return Variables(values, any(each.is_open for each in distinct))


def _shell_call(words: Sequence[str]) -> Sequence[str]:
    """Return the script and its arguments, if the command is `sh -c` under any wrappers."""
    start = next((at for at, w in enumerate(words) if w.rpartition("/")[2] in _SHELLS), len(words))
    has_script = False
    for at in range(start + 1, len(words)):
        word = words[at]
        if word.startswith(("-", "+")):
            has_script |= "c" in word and not word.startswith("--")
        elif not re.fullmatch(r"[-+]\w*[oO]\w*", words[at - 1]):  # as in `-o pipefail`
            return words[at:] if has_script else ()
    return ()
