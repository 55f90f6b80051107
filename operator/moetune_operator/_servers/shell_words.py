"""Expands the words of a shell command, as far as the values of its variables are known."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tree_sitter import Node

from moetune._planning.server_args import UNKNOWN, UNKNOWN_FLAGS, UNSET, is_known

Value = tuple[str, ...] | None  # one text, or several for an array. None if it is not set.
_HOLDS_FLAGS = re.compile(r"(^|_)(ARGS?|FLAGS?|OPT(ION)?S?|PARAMS)($|_)|LORA", re.IGNORECASE)
_BREAK = "\ue003"  # between two words of one expansion
_EXPANSION = re.compile(r"\$\{?(\w+|[@*])(\[[@*]\])?(?:(:?[-=+?])(.*))?\}?", re.DOTALL)
_NUMBER = re.compile(r"[0-9]{1,9}")
_OPERATORS: dict[str, Callable[[int, int], int]] = {
    "+": int.__add__,
    "-": int.__sub__,
    "*": int.__mul__,
    "/": int.__floordiv__,
}


class TooComplexError(Exception):
    """Reading a container would take too long, or its script cannot be parsed."""


@dataclass
class Budget:
    """The work that is left for one pod, so that no pod delays another's admission."""

    steps: int = 20_000
    characters: int = 2**20

    def spend(self, steps: int = 1, characters: int = 0) -> None:
        self.steps -= steps
        self.characters -= characters
        if self.steps < 0 or self.characters < 0:
            raise TooComplexError


def unknown(name: str) -> str:
    """Return the mark for the unknown value of a variable."""
    return UNKNOWN_FLAGS if _HOLDS_FLAGS.search(name[:100]) else UNKNOWN


def text_of(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


class Expander:
    def __init__(self, look_up: Callable[[str], Value], budget: Budget) -> None:
        self._look_up, self._budget = look_up, budget

    def words(self, nodes: Iterable[Node]) -> list[str]:
        """Return the words that these arguments become."""
        words: list[str] = []
        for node in nodes:
            parts = self._expand(node, quoted=False).split(_BREAK)
            is_empty_string = text_of(node) in ('""', "''")
            words += (part for part in parts if part or is_empty_string)
        return words

    def text(self, node: Node) -> str:
        """Return the value that an assignment gives, which is not split."""
        return self._expand(node, quoted=True).replace(_BREAK, " ")

    def _expand(self, node: Node, *, quoted: bool) -> str:
        match node.type:
            case "word" | "number":
                # Only in a variable's default, as in ${A:-a b}, can it have spaces to split at.
                split = text_of(node) if quoted else re.sub(r"(?<!\\)\s+", _BREAK, text_of(node))
                text = re.sub(r"\\(.)", r"\1", split)
            case "raw_string":
                text = text_of(node)[1:-1]
            case "string":
                text = self._string(node)
            case "concatenation" | "command_name":
                text = "".join(self._expand(child, quoted=quoted) for child in node.children)
            case "simple_expansion" | "expansion":
                text = self._variable(node, quoted=quoted)
            case "arithmetic_expansion":
                number = self._number(node)
                text = UNKNOWN if number is None else str(number)
            case _:
                text = UNKNOWN if node.is_named or node.type == "$" else text_of(node)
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
            return unknown(source.strip("${}"))
        name, every, operator, _ = found.groups("")
        value = self._look_up(name)
        between = " " if "*" in name + every else _BREAK
        text = (
            None if value is None else between.join(value if every or name in "@*" else value[:1])
        )
        if text is not None and not quoted:
            text = re.sub(r"\s+", _BREAK, text)
        if not operator or operator.endswith("?"):
            return UNSET if text is None else text
        if text and not is_known(text):
            return unknown(name) if operator.endswith(("-", "=")) else UNKNOWN_FLAGS
        is_set = bool(text) if operator.startswith(":") else text is not None
        if is_set != operator.endswith("+"):
            return text or ""
        return "".join(self._expand(each, quoted=quoted) for each in node.named_children[1:])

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


def _unescape(source: bytes) -> str:
    text = source.decode(errors="replace")
    return re.sub(r'\\([\n"$`\\])', lambda found: found[1].strip("\n"), text)
