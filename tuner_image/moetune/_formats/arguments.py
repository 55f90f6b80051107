"""Describes the flags and variables of an engine that bear on its MoE layer or its step.

Only these are ever copied from a server, so that its keys and tokens stay in its pod.
"""

import re
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

_CONFIG_SIZES = (
    *("num_experts", "num_local_experts", "n_routed_experts", "num_experts_per_tok"),
    *("moe_intermediate_size", "intermediate_size", "hidden_size"),
)


class Role(Enum):
    """What a flag decides, whatever an engine calls it."""

    MODEL = auto()
    REVISION = auto()
    TENSOR = auto()
    DATA = auto()
    PREFILL_CONTEXT = auto()
    EXPERT = auto()
    EXPERT_SIZE = auto()
    BALANCING = auto()
    REDUNDANT_EXPERTS = auto()
    DTYPE = auto()
    QUANTIZATION = auto()
    MOE_BACKEND = auto()
    ALL_TO_ALL = auto()
    DRAFT = auto()
    DRAFT_MODEL = auto()
    FUSION = auto()  # of shared experts
    NO_FUSION = auto()
    NO_FILES = auto()  # With this, the engine reads no config.
    LORA = auto()
    UNTIMED_LORA = auto()  # Other LoRA kernels run than moetune times.
    MAX_LORAS = auto()
    LORA_RANK = auto()
    EXPERT_LORA_RANK = auto()
    TOKEN_LIMIT = auto()  # of one step
    PORT = auto()
    PHASE = auto()  # Makes it a server for prefill alone, or for decode.
    API_SERVERS = auto()
    NODES = auto()
    LOCAL_DATA = auto()  # The data-parallel ranks on this node.
    PEERS = auto()  # Shows that other pods have ranks of the same server.
    CONFIG = auto()  # Replaces a field of the model's config.
    OTHER = auto()  # Only the engine itself knows what it changes.
    STEP = auto()  # Changes the engine's step, but not its MoE layer.
    FILE = auto()  # Names a file with more flags.


class Kind(Enum):
    """The form of a flag's value. Only a value that matches its pattern is copied."""

    SWITCH = auto()  # no value
    PRESENCE = auto()  # Only that it is given counts.
    OPAQUE = auto()  # The value matters, but cannot be understood or safely copied.
    NUMBER = re.compile(r"[0-9]{1,9}")
    DECIMAL = re.compile(r"[0-9]{1,6}(\.[0-9]{1,6})?")
    WORD = re.compile(r"[-\w]{1,64}", re.ASCII)
    WORDS = re.compile(r"\w[-\w.,]{0,255}", re.ASCII)  # kept with commas between them
    DTYPE = re.compile(r"auto|half|b?float16")
    # Or a hub name. It has no `?`, `@` or `=`, with which an address could carry credentials.
    PATH = re.compile(r"(\w+://)?[-+.\w/~ ]{1,500}")


@dataclass(frozen=True)
class Flag:
    name: str  # without its dashes. After a dot comes a key of a flag that takes JSON.
    role: Role
    kind: Kind
    default: str = ""
    aliases: tuple[str, ...] = ()  # of the name before any dot
    yields: bool = False  # to another flag of its role


@dataclass(frozen=True, kw_only=True)
class Arguments:
    programs: tuple[str, ...]  # that start a server with the verb `serve`
    modules: tuple[str, ...]  # that start a server under `python -m`
    flags: tuple[Flag, ...]
    variables: tuple[str, ...]
    no_files_variable: str | None = None  # With this set to 1, the engine reads no config.
    all_to_all_implies_expert: bool = False  # Its Triton backend then cannot serve either.

    @cached_property
    def by_role(self) -> dict[Role, tuple[Flag, ...]]:
        return {role: tuple(flag for flag in self.flags if flag.role is role) for role in Role}

    @cached_property
    def by_name(self) -> dict[str, Flag]:
        return {flag.name: flag for flag in self.flags}

    @cached_property
    def json_flags(self) -> dict[str, set[str]]:
        """The listed keys of each flag that takes JSON."""
        outer = {name.partition(".")[0] for name in self.by_name if "." in name}
        return {each: {n for n in self.by_name if n.partition(".")[0] == each} for each in outer}

    @cached_property
    def spellings(self) -> dict[str, tuple[str, bool]]:
        """The flag's name for each spelling, and False if that spelling turns a switch off."""
        found: dict[str, tuple[str, bool]] = {}
        for flag in self.flags:
            name = flag.name.partition(".")[0]
            found |= dict.fromkeys((name, *flag.aliases), (name, True))
            if flag.kind is Kind.SWITCH:
                found.setdefault(f"no-{name}", (name, False))
                found.setdefault(name.replace("enable-", "disable-"), (name, False))
        return found


def config_flags(name: str, *sections: str) -> list[Flag]:
    """Return the keys of a flag that replaces fields of the model's config.

    The flag's own name stands for any other key that bears on a MoE layer.
    """
    keys = (f"{name}.{section}{key}" for section in ("", *sections) for key in _CONFIG_SIZES)
    opaque = (Flag(each, Role.CONFIG, Kind.OPAQUE) for each in (name, f"{name}.architectures"))
    return [*(Flag(key, Role.CONFIG, Kind.NUMBER) for key in keys), *opaque]
