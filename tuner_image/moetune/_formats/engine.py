"""The description of an engine. Code outside an engine's own modules goes by this alone."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from moetune._formats.arguments import Arguments
from moetune._kernel.config import ConfigByTokens, Settings
from moetune._kernel.lora_config import Adapters
from moetune._kernel.shape import Shape

Block = tuple[int, int]  # of weights that share a scale: outputs and inputs
TunedLora = tuple[Shape, Adapters, ConfigByTokens]


class Feature(Enum):
    """What only some engines can do, or moetune can do only for them."""

    LORA = auto()
    COMPARE = auto()  # Time the engine's other MoE backends.
    VERIFY = auto()  # Time the whole engine.
    PLUGIN = auto()  # Serve some token counts with moetune's own kernels.
    PORTABLE = auto()  # Write only keys that its older versions take too.
    REPLAY = auto()
    ASK = auto()  # Ask the engine itself for a server's layers.
    PARTIAL_EXPERT_PARALLELISM = auto()  # Some ranks divide the experts, and the rest their width.
    DATA_PARALLELISM = auto()  # Its data parallelism divides the experts.
    SHARED_EXPERT_FUSION = auto()
    UNEVEN_EXPERTS = auto()  # Its ranks may have different numbers of experts.
    PADDED_WIDTH = auto()  # It pads a rank's share of an expert.
    FINER_GROUPS = auto()  # It splits a group of weights that a rank's share would cut.
    INT8_BLOCKS = auto()
    KERNELS_EXPORT = auto()  # Its files also suit the kernel in Hugging Face's `kernels`.


class RefinedBlocks(NamedTuple):
    finest: int  # the smallest side, or 0 if the blocks cannot be refined
    up: Block
    down: Block | None = None  # where it differs from `up`


@dataclass(frozen=True, kw_only=True)
class LogFormat:
    """Regular expressions for the lines of a server's start-up log."""

    arguments: str  # precedes them
    loaded: str  # captures the path of a file that it read
    missing: str  # captures the paths at which it found no file
    backend_table: str | None = None  # precedes a table with a row for each kind of layer
    started: str  # After this line come requests, which may hold prompts.


@dataclass(frozen=True, kw_only=True)
class Engine:
    name: str  # of its Python package
    title: str
    features: frozenset[Feature]
    # From the checkpoint's block, a rank's width, the whole width and the hidden size.
    refine_blocks: Callable[[Block, int, int, int], RefinedBlocks]

    folder_variable: str  # names the folder that it reads config files from
    package_folder: str  # in its package: the folder that it reads when the variable is not set
    # A subfolder of `package_folder` that the variable hides, so that we have to copy it.
    hidden_folder: str | None = None
    file_name: Callable[[Shape, str], str]  # from the shape and the GPU's name
    file_text: Callable[[Mapping[int, Settings], str], str]  # from the table and Triton's version
    subfolder: Callable[[str], str] = lambda triton_version: ""  # of the variable's folder
    # From the tuned LoRA configs, the token counts and the GPU's name.
    lora_files: Callable[[Sequence[TunedLora], Iterable[int], str], dict[str, str]] = lambda *_: {}
    extra_keys: frozenset[str]  # that its files may have beside the usual six
    takes_whole_configs: bool = False  # Each entry needs all six keys.
    independent_down: bool = False  # Each entry of the `_down` file is a config of its own.

    arguments: Arguments
    batched_backends: tuple[str, ...] = ()  # These apply the file to a kernel that is not timed.
    triton_flag: str  # makes a server read the files
    log: LogFormat

    tested_versions: tuple[str, ...]  # as major.minor
    worker_package: str  # Its module `start` builds the workers.
    kernel_module: str
    kernel_sources: tuple[str, ...]  # in its package: the files that a timing depends on
    timeout_seconds: float = 60  # for one benchmark or one compilation
    install_hint: str = ""  # another way to get it than its image

    def backend_flag(self, backend: str) -> str:
        """Return the argument that pins a MoE backend."""
        return f"{self.triton_flag.split()[0]}={backend}"

    def is_tested(self, version: str) -> bool:
        return ".".join(version.split(".")[:2]) in self.tested_versions


def down_name(name: str) -> str:
    """Return the name of the down projection's file that goes with a main file."""
    return name.removesuffix(".json") + "_down.json"
