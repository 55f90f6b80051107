"""Describes the flags and variables of an engine that bear on its MoE layer or its step.

Only these are ever copied from a server, so that its keys and tokens stay in its pod.
"""

from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property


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
    NO_FUSION = auto()  # of shared experts
    LORA = auto()
    UNTIMED_LORA = auto()  # Other LoRA kernels run than moetune times.
    MAX_LORAS = auto()
    LORA_RANK = auto()
    EXPERT_LORA_RANK = auto()
    TOKEN_LIMIT = auto()  # of one step
    PORT = auto()
    CONFIG = auto()  # Replaces a field of the model's config.
    OTHER = auto()  # Only the engine itself knows what it changes.
    STEP = auto()  # Changes the engine's step, but not its MoE layer.
    FILE = auto()  # Names a file with more flags.


class Kind(Enum):
    """The form of a flag's value."""

    SWITCH = auto()  # no value
    NUMBER = auto()
    DECIMAL = auto()
    WORD = auto()
    WORDS = auto()  # one or more, which are kept with commas between them
    PATH = auto()  # or a hub name
    PRESENCE = auto()  # Only that it is given counts.
    OPAQUE = auto()  # The value matters, but cannot be understood or safely copied.


@dataclass(frozen=True)
class Flag:
    name: str  # without its dashes. After a dot comes a key of a flag that takes JSON.
    role: Role
    kind: Kind
    default: str = ""
    aliases: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Arguments:
    modules: tuple[str, ...]  # that start a server under `python -m`
    flags: tuple[Flag, ...]
    json_aliases: tuple[tuple[str, str], ...] = ()  # a short name of a JSON flag, and its long one
    variables: tuple[str, ...]
    no_files_variable: str | None = None  # With this set to 1, the engine reads no config.
    all_to_all_implies_expert: bool = False

    @cached_property
    def by_role(self) -> dict[Role, tuple[Flag, ...]]:
        return {role: tuple(flag for flag in self.flags if flag.role is role) for role in Role}

    @cached_property
    def by_spelling(self) -> dict[str, Flag]:
        return {name: flag for flag in self.flags for name in (flag.name, *flag.aliases)}

    @cached_property
    def json_flags(self) -> dict[str, str]:
        """The long name of each flag that takes JSON, by all its spellings."""
        outer = (flag.name.partition(".")[0] for flag in self.flags if "." in flag.name)
        return {name: name for name in outer} | dict(self.json_aliases)
