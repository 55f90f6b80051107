"""Reads from a container how its server is started, as far as a pod's spec shows that."""

import re
from dataclasses import dataclass
from typing import Self

from moetune._formats.arguments import Role
from moetune._formats.engines import ENGINES
from moetune._planning.server_args import flags_of
from moetune_operator._resource.names import Manifest
from moetune_operator._resource.status import LoraServer

_VARIABLE = re.compile(r"\$[({]?(\w+)[)}]?")
_BATCHED = "|".join(name for engine in ENGINES.values() for name in engine.batched_backends)
_ENABLES_LORA = "|".join(flag.name for engine in ENGINES for flag in flags_of(engine, Role.LORA))
_UNTIMED_LORA = "|".join(
    flag.name for engine in ENGINES for flag in flags_of(engine, Role.UNTIMED_LORA)
)
# The flag may also be a key in JSON, or a variable that an entrypoint turns into the flag.
_LORA = re.compile(
    rf"(?<!no[-_])({_ENABLES_LORA.replace('-', '[-_]')})(?![-\w])"
    r"(?![\"' ]*[:=][\"' ]*(false|0)\b)",
    re.IGNORECASE,
)
_HOLDS_FLAGS = re.compile(r"(^|_)(ARGS?|FLAGS?|OPT(ION)?S?)($|_)|LORA")


@dataclass(frozen=True)
class ServerFlags:
    is_batched: bool = False
    has_lora: bool = False
    may_hide_lora: bool = False  # in a file or a variable that the webhook cannot read
    lora_server: LoraServer | None = None  # None if it cannot be told or is never tuned

    @classmethod
    def of(cls, container: Manifest) -> Self:
        """Search all of a container's text, since flags often sit in a shell string or variable."""
        env = {each["name"]: each.get("value") for each in container.get("env", ())}
        line = " ".join([*container.get("command", ()), *container.get("args", ())])
        is_unseen = any(
            _HOLDS_FLAGS.search(name) and env.get(name) is None
            for name in _VARIABLE.findall(line)
            if name in env or container.get("envFrom")
        ) or any(_LORA.search(name) and value is None for name, value in env.items())
        # Only short values are expanded, so that a pod cannot make the webhook build a huge text.
        short = {name: value for name, value in env.items() if value and len(value) < 10}
        line = _VARIABLE.sub(lambda found: short.get(found[1], found[0]), line)
        text = " ".join([line, *(f"{name}= {value}" for name, value in env.items() if value)])
        hides_flags, has_lora = is_unseen or _has(text, "config"), _LORA.search(text) is not None
        return cls(
            is_batched=re.search(rf"\b({_BATCHED})\b", text) is not None,
            has_lora=has_lora,
            may_hide_lora=hides_flags and not _has(text, "no-enable-lora"),
            lora_server=_lora_server(text) if has_lora and not hides_flags else None,
        )


def _lora_server(text: str) -> LoraServer | None:
    if _has(text, _UNTIMED_LORA) or not _has(text, _ENABLES_LORA):
        return None
    rank = _number(text, "max-lora-rank", 16)
    gpus = _number(text, "tensor-parallel-size|tp", 1) * _number(text, "data-parallel-size|dp", 1)
    server = LoraServer(
        max_loras=_number(text, "max-loras", 1),
        rank=_number(text, "max-expert-lora-rank", rank),
        gpus=gpus,
        expert=gpus > 1 and _has(text, "enable-expert-parallel|ep"),
    )
    return server if server.max_loras and server.rank and server.gpus else None


def _has(text: str, names: str) -> bool:
    return re.search(_flag(names), text) is not None


def _number(text: str, names: str, default: int) -> int:
    """Return a flag's value, or zero if it is no plain number or has two different values."""
    values = set(re.findall(_flag(names) + r"[\s=\\\"']*([^\s\"';]*)", text))
    if len(values) != 1:
        return 0 if values else default
    return int(value) if re.fullmatch("[0-9]{1,6}", value := values.pop()) else 0


def _flag(names: str) -> str:
    return rf"(?<![-\w])--?(?:{names.replace('-', '[-_]')})(?![-\w])"
