"""Parses a script, and expands its words as far as the values of its variables are known."""

import re
from collections.abc import Callable, Iterable

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from moetune._planning.command_line import (
    UNKNOWN,
    UNKNOWN_FLAGS,
    UNKNOWN_WORDS,
    UNSET,
    is_known,
    unknown,
)
from moetune_operator._servers.shell_state import (
    ARGUMENTS,
    Budget,
    TooComplexError,
    Value,
    Variables,
    any_value,
)

_BASH = Language(tree_sitter_bash.language())
_STEPS_PER_SYMBOL = 10  # The parser's time grows with the square of their number, on bad input.
_QUOTED = "\ue006"  # keeps a word that is empty
_BREAK = "\ue003"  # between two words of one expansion
_EXPANSION = re.compile(r"\$\{?(\w+|[@*])(\[[@*]\])?(?:(:?[-=+?])(.*))?\}?", re.DOTALL)
_NUMBER = re.compile(r"0|[1-9][0-9]{0,8}")
_OPERATORS: dict[str, Callable[[int, int], int]] = {
    "+": int.__add__,
    "-": int.__sub__,
    "*": int.__mul__,
    "/": int.__floordiv__,
}


def parse(text: str, budget: Budget, *, as_it_is: bool = False) -> Node:
    budget.spend(len(text) // 3, len(text))
    if not as_it_is:
        # The grammar does not know the idiom of a comment in backticks between continued lines.
        text = re.sub(r"`#[^`\n]{0,500}`", "", text.replace("\r\n", "\n")).removeprefix("\ufeff")
        text = re.sub(r"(?<=\w)\\\n(?=\w)", "", text)  # Nor does it know a word on two lines.
    budget.spend(_STEPS_PER_SYMBOL * len(re.findall(r"[|<>()`]", text)))
    root = Parser(_BASH).parse(text.encode(errors="replace")).root_node
    if root.has_error:
        raise TooComplexError
    return root


def text_of(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


class Expander:
    def __init__(self, state: Variables, chosen: dict[str, Value], budget: Budget) -> None:
        """`chosen` has one of the values of each variable that may have several."""
        self._chosen, self._budget = chosen, budget
        self.state_after = state  # `${NAME:=value}` changes it.

    def words(self, nodes: Iterable[Node]) -> list[str]:
        """Return the words that these arguments become."""
        texts, end = [], None
        for node in nodes:
            text = self._expand(node, quoted=False)
            has_braces = re.search(r"(^|[^$])\{[^{}]*(,|\.\.)", _unquoted(node))
            # The parser sometimes cuts a word in two, as at a continued line.
            is_joined = end is not None and not _between(node, end).replace(b"\\\n", b"")
            texts += ["" if is_joined else _BREAK, UNKNOWN_FLAGS if has_braces else text]
            end = node.end_byte
        self._budget.spend((whole := "".join(texts)).count(_BREAK))
        return [word.replace(_QUOTED, "") for word in whole.split(_BREAK) if word]

    def text(self, node: Node) -> str:
        """Return the value that an assignment gives, which is not split."""
        return self._expand(node, quoted=True).replace(_BREAK, " ").replace(_QUOTED, "")

    def _look_up(self, name: str) -> Value:
        if name == "*" or (name.isdecimal() and name != "0"):
            every, count = self._look_up(ARGUMENTS) or (), int(name[:9]) if name != "*" else 0
            # What is unknown may be any number of words.
            is_sure = is_known("".join(every[:count]))
            return (
                (every[count - 1 : count] or None if is_sure else (UNKNOWN_WORDS,))
                if count
                else every
            )
        return self._chosen[name] if name in self._chosen else self.state_after.only(name)

    def _expand(self, node: Node, *, quoted: bool) -> str:
        match node.type:
            case "word" | "number":
                # Only in a variable's default, as in ${A:-a b}, can it have spaces to split at.
                split = text_of(node) if quoted else re.sub(r"(?<!\\)\s+", _BREAK, text_of(node))
                text = re.sub(r"\\(.)", r"\1", split)
            case "raw_string":
                text = _QUOTED + text_of(node)[1:-1]
            case "string":
                is_list = re.fullmatch(r'"\$(@|\{@\}|\{\w+\[@\]\})"', text_of(node))
                text = ("" if is_list else _QUOTED) + self._string(node)
            case "concatenation" | "command_name":
                text = "".join(self._expand(child, quoted=quoted) for child in node.children)
            case "simple_expansion" | "expansion":
                text = self._variable(node, quoted=quoted)
                if "IFS" in self.state_after.values and (not quoted or "*" in text_of(node)):
                    text = UNKNOWN_FLAGS  # It is split or joined at other characters.
            case "arithmetic_expansion":
                number = self._number(node)
                text = UNKNOWN if number is None else str(number)
            case _:
                text = UNKNOWN_WORDS if node.is_named or node.type == "$" else text_of(node)
        self._budget.spend(characters=len(text))
        return text

    def _string(self, node: Node) -> str:
        source, at, parts = node.text or b"", 1, []
        inner = (child for child in node.named_children if child.type != "string_content")
        for child in inner:
            # The parser counts any space before an expansion as part of it.
            space = max((child.text or b"").find(b"$"), 0)
            parts.append(_unescape(source[at : child.start_byte + space - node.start_byte]))
            parts.append(self._expand(child, quoted=True))
            at = child.end_byte - node.start_byte
        return "".join(parts) + _unescape(source[at:-1])

    def _variable(self, node: Node, *, quoted: bool) -> str:
        source = "$" + text_of(node).partition("$")[2]
        if (found := _EXPANSION.fullmatch(source)) is None:
            return (
                UNKNOWN_FLAGS if re.search(r"[@*]", source) else any_value(source.strip("${}"))[0]
            )
        name, every, operator, _ = found.groups("")
        value, kind = self._look_up(name), name if name in "@*" else every[1:2]
        value = value and (value if kind else value[:1])
        text = self._joined(value or (), kind, quoted=quoted)
        if not operator or operator.endswith("?"):
            return UNSET if value is None and not (kind or name.isdecimal()) else text
        if not is_known(text):  # It may be empty, or not set.
            self.state_after = self.state_after.forgetting([name] * operator.endswith("="))
            return UNKNOWN_FLAGS if operator.endswith("+") else text + unknown(name)
        is_set = bool(" ".join(value or ()) if operator.startswith(":") else value)
        if is_set != operator.endswith("+"):
            return text
        default = node.named_children[1:]
        if operator.endswith("="):
            self._chosen[name] = value = ("".join(map(self.text, default)),)
            self.state_after = self.state_after.assigned(name, value)
            return self._joined(value, kind, quoted=quoted)
        return "".join(self._expand(each, quoted=quoted) for each in default)

    def _joined(self, value: tuple[str, ...], kind: str, *, quoted: bool) -> str:
        """`kind` is `@` or `*` for a whole array."""
        if kind and "".join(value) in (UNKNOWN, UNKNOWN_WORDS):
            return UNKNOWN_FLAGS
        if not quoted:
            return re.sub(r"[ \t\n]+", _BREAK, " ".join(value))
        return (" " if kind == "*" else _BREAK).join(_QUOTED + each for each in value)

    def _number(self, node: Node) -> int | None:
        self._budget.spend()
        children = node.named_children
        if node.type in ("arithmetic_expansion", "parenthesized_expression") and len(children) == 1:
            return self._number(children[0])
        if node.type == "binary_expression" and len(children) == 2:
            left, right = map(self._number, children)
            operator = _OPERATORS.get(node.children[1].type)
            if operator is None or left is None or not right:
                return None
            return result if 0 <= (result := operator(left, right)) < 10**9 else None
        is_name = node.type == "variable_name"
        text = "".join(self._look_up(text_of(node)) or ()) if is_name else self.text(node)
        return int(text) if _NUMBER.fullmatch(text) else None


def _unquoted(node: Node) -> str:
    parts = node.children if node.type == "concatenation" else [node]
    return "".join(text_of(each) for each in parts if each.type in ("word", "number"))[:500]


def _between(node: Node, end: int) -> bytes:
    """Return the text from a position up to a node, if it is short."""
    size, parent = node.start_byte - end, node.parent
    if not (0 <= size <= 2 and parent and parent.start_byte <= end):
        return b" "
    return (parent.text or b"")[end - parent.start_byte :][:size]


def _unescape(source: bytes) -> str:
    text = source.decode(errors="replace")
    return re.sub(r'\\([\n"$`\\])', lambda found: found[1].strip("\n"), text)
