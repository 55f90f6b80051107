"""Finds the commands that a shell script may run. Nothing is executed.

No condition is evaluated either. Each variable has the set of all values that it may have, and a
command is listed once for each combination. Whatever is not modelled makes unknown what it could
change: a variable, all variables, or the whole script.
"""

import posixpath
import re
from collections.abc import Callable, Sequence
from itertools import dropwhile, pairwise, takewhile
from typing import NamedTuple

from tree_sitter import Node

from moetune._planning.command_line import UNSET, find_launch, is_known
from moetune_operator._servers.shell_effects import (
    after_assignment,
    after_builtin,
    after_declaration,
    after_words,
    expanders,
)
from moetune_operator._servers.shell_state import (
    ARGUMENTS,
    FUNCTION,
    YES,
    Budget,
    TooComplexError,
    Variables,
    joined,
)
from moetune_operator._servers.shell_words import parse, text_of

Files = Callable[[str], str | None]  # gives the text at an absolute path, if that can be read
_SHELLS = ("sh", "bash", "dash", "ash", "zsh")
# These files put tools on the path, and say nothing of a server.
_SETS_UP_TOOLS = re.compile(r"/bin/activate$|^/etc/profile|bashrc$")
_WRAPPER = re.compile(r"(\S*/)?(exec|env|nohup|setsid|tini|dumb-init)|-\S*|\w+=.*", re.DOTALL)
_NO_FUNCTION = re.compile(r".*/.*|echo|exec|mkdir|sleep|pip3?|python3?|ray|vllm|sglang|:")
_STATEMENTS = ("program", "compound_statement", "do_group", "variable_assignments", "else_clause")


class Command(NamedTuple):
    words: Sequence[str]
    variables: Variables  # its environment


class _Exits(NamedTuple):
    """The variables after a statement, for each way in which it can end. None if it cannot."""

    success: Variables | None
    failure: Variables | None


def commands_of(
    words: Sequence[str], variables: Variables, budget: Budget, files: Files = lambda path: None
) -> list[Command]:
    """Return the command itself, or those of its script if it starts a shell."""
    script = _Script(budget, files)
    try:
        script.start(words, variables)
    except RecursionError:
        raise TooComplexError from None
    return script.commands


def file_at(path: str, variables: Variables, files: Files) -> str | None:
    whole = posixpath.join("".join(variables.only("PWD") or ()), path)
    return files(posixpath.normpath(whole)) if is_known(whole) else None


class _Script:
    def __init__(self, budget: Budget, files: Files) -> None:
        self._budget, self._files = budget, files
        self._bodies: list[Node] = []  # of functions
        self._jumps: dict[str, list[Variables]] = {}  # by `return` and `break`
        self._locals: list[str] = []
        self.commands: list[Command] = []

    def start(self, words: Sequence[str], state: Variables) -> None:
        """Follow a new process."""
        self._budget.spend(2 * len(words) + len(state.values) // 4)
        wrappers, env = list(takewhile(_WRAPPER.fullmatch, words)), state.of_child()
        wrappers = [] if words and words[0].startswith("-") else wrappers
        if {"-i", "-u", "-", "sudo"} & {*wrappers, *words[:1]} or "--unset" in " ".join(wrappers):
            env = Variables({}, is_open=True)
        for name, _, value in (each.partition("=") for each in wrappers if "=" in each):
            env = env.with_value(name, (value,)).exporting(name)
        if call := self._script_of(words[len(wrappers) :], env):
            text, name, *arguments = call
            inner = env.with_value("0", (name,)).with_value(ARGUMENTS, tuple(arguments))
            outer, self._jumps = self._jumps, {}
            self._run(parse(text, self._budget), inner)
            self._jumps = outer
        else:
            self.commands.append(Command(words, env))

    def _script_of(self, words: Sequence[str], env: Variables) -> Sequence[str]:
        """Return the text, name and arguments of the shell script that a command runs."""
        if words and "/" in words[0] and (text := file_at(words[0], env, self._files)):
            return [text, *words] if re.match(r"(?!#!)|#!.*\b(ba|da|a|z)?sh\b", text) else ()
        shells = (at for at, word in enumerate(words) if word.rpartition("/")[2] in _SHELLS)
        is_text = False
        for at in range(next(shells, len(words)) + 1, len(words)):
            word = words[at]
            if word.startswith(("-", "+")):
                is_text |= "c" in word and not word.startswith("--")
            elif not re.fullmatch(r"[-+]\w*[oO]\w*", words[at - 1]):  # as in `-o pipefail`
                text = word if is_text else file_at(word, env, self._files)
                return [text, *(words[at + is_text :] or ["sh"])] if text else ()
        return ()

    def _execute(self, words: Sequence[str], state: Variables) -> _Exits:
        words = list(dropwhile(("time", UNSET).__contains__, words)) or [":"]
        bodies = state.options(FUNCTION + words[0])
        ends = [self._call(self._bodies[int(n[0])], words[1:], state) for n in bodies if n]
        if None not in bodies:
            return self._any(*ends)
        program, *rest = list(dropwhile(("builtin", "command").__contains__, words)) or [":"]
        if program == "eval":
            return self._run(parse(" ".join(rest), self._budget), state)
        if program in ("source", ".") and rest:
            if text := file_at(rest[0], state, self._files):
                return self._any(self._call(parse(text, self._budget), rest[1:] or None, state))
            return self._any(state if _SETS_UP_TOOLS.search(rest[0]) else state.after_anything())
        if (jump := program.replace("continue", "break")) in (*self._jumps, "exit"):
            self._jumps.get(jump, []).append(state)
            return self._any(*ends)
        after = after_builtin(program, rest, state) or self._after_program(program, rest, state)
        return self._any(*ends, after)

    def _after_program(self, program: str, rest: list[str], state: Variables) -> Variables | None:
        is_exec = program == "exec" and bool(rest)
        name = (rest[0] if is_exec else program).rpartition("/")[2].strip(UNSET)
        # An unknown program may be a server. And the parser does not know `time NAME=value`.
        if "=" in program or not (is_known(name) or find_launch(rest)):
            raise TooComplexError
        self.start([program, *rest], state)
        may_be_function = YES in state.options(FUNCTION) and not _NO_FUNCTION.fullmatch(program)
        return None if is_exec else state.after_anything() if may_be_function else state

    def _call(self, body: Node, words: Sequence[str] | None, state: Variables) -> Variables | None:
        """Run a function or a sourced file. Without `words`, it shares the shell's arguments."""
        inner = state if words is None else state.with_value(ARGUMENTS, tuple(words))
        outer, self._jumps = self._jumps, {**self._jumps, "return": []}
        declared = len(self._locals)
        after = self._join(*self._run(body, inner), *self._jumps["return"])
        self._jumps = outer
        if after and words is not None:
            after = after.with_value(ARGUMENTS, *state.options(ARGUMENTS))
        return after and after.forgetting(self._locals[declared:])

    def _run(self, node: Node, state: Variables | None) -> _Exits:
        if state is None:
            return _Exits(None, None)
        self._budget.spend(2 + len(state.values) // 64)
        children = node.named_children
        match node.type:
            case "command" | "redirected_statement":
                return self._command(node, state)
            case "list":
                first, *_, second = children
                left = self._run(first, state)
                if any(child.type == "&&" for child in node.children):
                    right = self._run(second, left.success)
                    return _Exits(right.success, self._join(left.failure, right.failure))
                right = self._run(second, left.failure)
                return _Exits(self._join(left.success, right.success), right.failure)
            case "subshell" | "pipeline":
                for part in [children] if node.type == "subshell" else ([c] for c in children):
                    self._sequence(part, state)
                return _Exits(state, state)
        if node.type in _STATEMENTS and not any(each.type == "((" for each in node.children[:1]):
            return self._sequence(children, state)
        return self._any(self._after(node, state))

    def _after(self, node: Node, state: Variables) -> Variables | None:
        """Run a statement whose success tells nothing of the variables."""
        children = node.named_children
        match node.type:
            case "variable_assignment":
                return after_assignment(node, state, self._budget)
            case "declaration_command" | "unset_command":
                state, names = after_declaration(node, state, self._budget)
                if node.children[0].type == "local" and "return" not in self._jumps:
                    raise TooComplexError
                self._locals += names
                return state
            case "function_definition":
                self._bodies += [] if children[1] in self._bodies else [children[1]]
                self._budget.spend(len(self._bodies) // 8)
                number = str(self._bodies.index(children[1]))
                return state.with_value(FUNCTION + text_of(children[0]), (number,))
            case "negated_command":
                return self._join(*self._sequence(children, state))
            case "if_statement":
                return self._if(node.children, state)
            case "case_statement":
                return self._case(children, after_words(children[0], state, self._budget))
            case "for_statement" | "c_style_for_statement" | "while_statement":
                return self._loop(node, state)
        return after_words(node, state, self._budget)

    def _sequence(self, nodes: Sequence[Node], state: Variables | None) -> _Exits:
        exits = _Exits(state, None)
        for node in (each for each in nodes if each.is_named and each.type != "comment"):
            is_background = node.next_sibling is not None and node.next_sibling.type == "&"
            before = self._join(*exits)
            exits = self._run(node, before)
            exits = _Exits(before, before) if is_background else exits
        return exits

    def _if(self, nodes: list[Node], state: Variables | None) -> Variables | None:
        if not nodes or nodes[0].type == "else_clause":
            return self._join(*self._sequence(nodes, state))
        nodes = [*nodes[0].children, *nodes[1:]] if nodes[0].type == "elif_clause" else nodes
        condition = list(takewhile(lambda each: each.type != "then", nodes))
        own = list(takewhile(lambda each: not each.type.endswith("_clause"), nodes))
        test = self._sequence(condition, state)
        ends = self._sequence(own[len(condition) :], test.success)
        return self._join(*ends, self._if(nodes[len(own) :], test.failure))

    def _case(self, nodes: list[Node], state: Variables) -> Variables | None:
        ends: list[Variables | None] = [state]
        before: Variables | None = state
        for item in (each for each in nodes if each.type == "case_item"):
            ends += self._sequence(item.children, before)
            if item.child_by_field_name("fallthrough"):
                before = self._join(*ends)
        return self._join(*ends)

    def _loop(self, node: Node, state: Variables) -> Variables:
        """Run the rounds of a loop until they add nothing. A value that goes on changing is any."""
        counter, outer = node.child_by_field_name("variable"), self._jumps
        self._jumps = {**outer, "break": []}
        *head, body = node.named_children
        rounds = 0
        while True:
            start = state.forgetting([text_of(counter)]) if counter else state
            if node.type == "c_style_for_statement":
                start = after_words(node, start, self._budget)
            tested = self._join(*self._sequence(head, start))
            ends = *self._run(body, tested), *self._jumps["break"]
            after = self._join(state, tested, *ends) or state
            changed = [name for name in after.values if after.options(name) != state.options(name)]
            if not changed and (after.is_open, after.exported) == (state.is_open, state.exported):
                outer.get("break", []).extend(self._jumps["break"])  # as by `break 2`
                self._jumps = outer
                return state
            rounds += 1
            state = after.forgetting(name for name in changed if ":" not in name and rounds > 1)

    def _command(self, node: Node, state: Variables) -> _Exits:
        command = node.child_by_field_name("body") if node.type != "command" else node
        redirects = node.children_by_field_name("redirect")
        # The parser takes any arguments after a redirection for more of its targets.
        more = [
            word for each in redirects for word in each.children_by_field_name("destination")[1:]
        ]
        is_simple = command is not None and command.type == "command"
        after_text = (
            each.child_by_field_name(f) for each in redirects for f in ("right", "argument")
        )
        if any(after_text) or (more and not is_simple):
            raise TooComplexError
        if command is None or not is_simple:
            return self._run(command, state) if command else _Exits(state, state)
        source, start = command.text or b"", command.start_byte
        gaps = (
            source[a.end_byte - start : b.start_byte - start] for a, b in pairwise(command.children)
        )
        if any(re.search(rb"(?<!\\)\n", gap) for gap in gaps):
            raise TooComplexError  # The parser joins `A=1 B=2` to the next line.
        parts = [each for each in command.named_children if not each.type.endswith("redirect")]
        given = list(takewhile(lambda each: each.type == "variable_assignment", parts))
        names, exits = [text_of(each.named_children[0]) for each in given], []
        for expander in expanders(node, state, self._budget):
            words = expander.words([*parts[len(given) :], *more])
            own = before = expander.state_after
            for name, each in zip(names, given, strict=True):
                own = after_assignment(each, own, self._budget).exporting(name)
            ends = self._execute(words, own)
            if names and (end := self._join(*ends)):  # Only some shells keep a function's.
                is_gone = end == own and words and words[0] not in (":", "eval", ".", "set")
                ends = self._any(before if is_gone else end.forgetting(names))
            exits.append(ends)
        return _Exits(*(self._join(*each) for each in zip(*exits, strict=True)))

    def _any(self, *states: Variables | None) -> _Exits:
        return _Exits(after := self._join(*states), after)

    def _join(self, *states: Variables | None) -> Variables | None:
        return joined(self._budget, *states)
