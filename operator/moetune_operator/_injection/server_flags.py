"""Reads from a container how its server is started, as far as a pod's spec shows that."""

import re

from moetune_operator._resource.names import Manifest
from moetune_operator._resource.status import LoraServer

_VARIABLE = re.compile(r"\$[({]?(\w+)[)}]?")
_BATCHED = re.compile(r"\b(batched_triton|deepep_low_latency|nixl_ep|pplx)\b")
# The flag may also be a key in JSON, or a variable that an entrypoint turns into the flag.
_LORA = re.compile(
    r"(?<!no[-_])enable[-_]lora(?![-\w])(?![\"' ]*[:=][\"' ]*(false|0)\b)|--lora[-_]paths",
    re.IGNORECASE,
)
_UNTIMED_LORA = "fully-sharded-loras|enable-moe-shared-loras|enable-mixed-moe-lora-format"
_HOLDS_FLAGS = re.compile(r"(^|_)(ARGS?|FLAGS?|OPT(ION)?S?)($|_)|LORA")


class ServerFlags:
    """Searches all of a container's text, since flags often sit in a shell string or a variable."""

    def __init__(self, container: Manifest) -> None:
        env = {each["name"]: each.get("value") for each in container.get("env", ())}
        line = " ".join([*container.get("command", ()), *container.get("args", ())])
        self._is_unseen = any(
            _HOLDS_FLAGS.search(name) and env.get(name) is None
            for name in _VARIABLE.findall(line)
            if name in env or container.get("envFrom")
        ) or any("ENABLE_LORA" in name and value is None for name, value in env.items())
        # Only short values are expanded, so that a pod cannot make the webhook build a huge text.
        short = {name: value for name, value in env.items() if value and len(value) < 10}
        line = _VARIABLE.sub(lambda found: short.get(found[1], found[0]), line)
        self._text = " ".join([line, *(f"{name}= {value}" for name, value in env.items() if value)])

    @property
    def is_batched(self) -> bool:
        return _BATCHED.search(self._text) is not None

    @property
    def has_lora(self) -> bool:
        return _LORA.search(self._text) is not None

    @property
    def may_hide_lora(self) -> bool:
        """Whether a file or a variable that the webhook cannot read may enable LoRA."""
        return self._has_hidden_flags and not self._has("no-enable-lora")

    @property
    def lora_server(self) -> LoraServer | None:
        """The server's LoRA set-up, or None if it cannot be told or is never tuned."""
        if self._has_hidden_flags or self._has(_UNTIMED_LORA) or not self._has("enable-lora"):
            return None
        rank = self._number("max-lora-rank", 16)
        tensor = self._number("tensor-parallel-size|tp", 1)
        gpus = tensor * self._number("data-parallel-size|dp", 1)
        server = LoraServer(
            max_loras=self._number("max-loras", 1),
            rank=self._number("max-expert-lora-rank", rank),
            gpus=gpus,
            expert=gpus > 1 and self._has("enable-expert-parallel|ep"),
        )
        return server if server.max_loras and server.rank and server.gpus else None

    @property
    def _has_hidden_flags(self) -> bool:
        return self._is_unseen or self._has("config")

    def _has(self, names: str) -> bool:
        return re.search(_flag(names), self._text) is not None

    def _number(self, names: str, default: int) -> int:
        """Return the flag's value, or zero if it is no plain number or has two different values."""
        values = set(re.findall(_flag(names) + r"[\s=\\\"']*([^\s\"';]*)", self._text))
        if len(values) != 1:
            return 0 if values else default
        return int(value) if re.fullmatch("[0-9]{1,6}", value := values.pop()) else 0


def _flag(names: str) -> str:
    return rf"(?<![-\w])--?(?:{names.replace('-', '[-_]')})(?![-\w])"
