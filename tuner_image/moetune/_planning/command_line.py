"""Splits a command into words, and finds the server that they start."""

import re
import shlex
from collections.abc import Sequence
from itertools import pairwise

from moetune._formats.engines import ENGINES

# Private-use characters that stand in a word for text that cannot be known.
UNKNOWN = "\ue000"
UNKNOWN_FLAGS = "\ue001"  # from a variable whose name says that it holds flags
UNSET = "\ue002"  # from a variable that the pod does not set, though its image may
UNKNOWN_WORDS = "\ue005"  # from a command's output, or the like: it may be several words
_MARKS = re.compile(f"[{UNKNOWN}{UNKNOWN_FLAGS}{UNSET}{UNKNOWN_WORDS}]")
END = "\ue004"  # a word that ends a command
_HOLDS_FLAGS = re.compile(r"(^|_)(ARGS?|FLAGS?|OPT(ION)?S?|PARAMS)($|_)|LORA", re.IGNORECASE)
_HOLDS_A_NAME = re.compile(r"MODEL|PATH|DIR|HOME|NAME|REPO|WEIGHTS|CHECKPOINT", re.IGNORECASE)
_SYNTAX = re.compile(
    r"""(?P<text>'[^']*'|"(?:\\.|[^"\\])*"|\\[^\r\n])|\\\r?\n|`#[^`]*`|(?<!\S)#.*"""
    r"|(?<!\S)[0-9&]?>+[ &]*\S+|(?P<variable>\$\([^()]*\)|\$\{?\w+\}?)|[\ufeff\xa0]"
    # Arguments may go on in the next line, unless that looks like another command.
    r"|(?P<end>[|;&]|\n(?=[a-z][\w.]* +\S))|(?<!\S)(?P<dash>[\u2010-\u2015\u2212])"
)
KSERVE, KSERVE_FOLDER = "huggingfaceserver", "/mnt/models"
_KSERVE_FLAG = re.compile(r"--model[-_](id|dir|revision)\b")


def is_known(word: str) -> bool:
    return _MARKS.search(word) is None


def unknown(name: str, *, is_computed: bool = False) -> str:
    """Return the mark for the unknown value of a variable, which a script may have computed."""
    if _HOLDS_FLAGS.search(name[:100]):
        return UNKNOWN_FLAGS
    return UNKNOWN_WORDS if is_computed and not _HOLDS_A_NAME.search(name[:100]) else UNKNOWN


def split_command(text: str) -> list[str]:
    """Split a pasted command without its comments and redirections, or raise a ValueError."""

    def plain(found: re.Match[str]) -> str:
        if found["dash"]:
            raise ValueError(f"it has {found[0]} in place of a hyphen")
        if found["variable"]:
            return unknown(found[0].strip("${}"), is_computed="(" in found[0])
        return found["text"] or (f" {END} " if found["end"] else " ")

    return shlex.split(_SYNTAX.sub(plain, text.strip()))


def find_launch(words: Sequence[str]) -> tuple[str, int, Sequence[str]] | None:
    """Return the engine that a command starts under any wrappers, where, and its arguments."""
    for at, (word, following) in enumerate(pairwise(words)):
        if following != "serve" and word != "-m":
            continue
        rest = words[at + 2 :]
        if following == KSERVE:
            is_other = re.search(r"--backend[= ](?!vllm|auto)", " ".join(rest))
            return None if is_other else ("vllm", at, _of_kserve(rest))
        for name, engine in ENGINES.items():
            if following == "serve" and word.rpartition("/")[2] in engine.arguments.programs:
                return name, at, _first_model(rest) if name == "vllm" else rest
            if following in engine.arguments.modules:
                has_verb = "serve" in rest[:1]
                if has_verb or not following.endswith(".cli.main"):
                    single = ["--api-server-count=1"] * (name == "vllm")  # as only `serve` has more
                    return name, at, rest[1:] if has_verb else [*single, *rest]
    return None


def _first_model(words: Sequence[str]) -> list[str]:
    """Disable every --model but the first, which `vllm serve` takes for its positional."""
    later = {*[at for at, word in enumerate(words) if word.partition("=")[0] == "--model"][1:]}
    return [f"--path{word[7:]}" if at in later else word for at, word in enumerate(words)]


def _of_kserve(words: Sequence[str]) -> list[str]:
    """Return vLLM's own flags for those of KServe's server, whose model's id beats its folder."""
    has_id = any(re.match(r"--model[-_]id", word) for word in words)
    names = {"id": "--model", "revision": "--revision", "dir": "--dir" if has_id else "--model"}
    own = (_KSERVE_FLAG.sub(lambda found: names[found[1]], word) for word in words)
    return [f"--model={KSERVE_FOLDER}", *own]
