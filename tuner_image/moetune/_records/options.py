"""What the user may choose about a tuning."""

import re
from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, StrictInt, model_validator

from moetune._base.errors import MoetuneError
from moetune._base.schema import Record, Resource
from moetune._formats.engines import EngineName
from moetune._kernel.config import KEYS, LOWEST_TILE
from moetune._kernel.lora_config import Adapters
from moetune._kernel.setup import Routing
from moetune._kernel.shape import Shape
from moetune._records.candidate import MAX_ENTRIES
from moetune._records.config_checks import Count, Launchable

# vLLM's own tuner stops at 4,096, but a chunked prefill is up to 16,384 tokens long.
DEFAULT_TOKENS = (
    *(1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512),
    *(1024, 1536, 2048, 3072, 4096, 8192, 16384),
)
MAX_TOKENS = 65_536
MAX_LORA_SIZE = 512  # of a rank, and of a count of adapters
MAX_CONFIGS = 1024  # in a list, which travels to a pod in one variable of at most 128 KiB
DURATION = r"^([0-9]{1,4}h)?([0-9]{1,6}m)?([0-9]{1,8}s)?$"
_RANGES = dict(
    zip(KEYS, [(LOWEST_TILE, 512), (16, 512), (16, 512), (1, 1024), (1, 32), (1, 16)], strict=True)
)

_ASCENDING = AfterValidator(lambda numbers: tuple(sorted(set(numbers))))
Tokens = Annotated[
    tuple[Annotated[int, Field(ge=1, le=MAX_TOKENS)], ...],
    Field(min_length=1, max_length=64),
    _ASCENDING,
]
LoraSize = Annotated[int, Field(ge=1, le=MAX_LORA_SIZE)]
LoraSizes = Annotated[tuple[LoraSize, ...], Field(min_length=1, max_length=4), _ASCENDING]
BackendName = Annotated[str, Field(pattern=r"^[a-z0-9_]{1,64}$")]
ExpertCounts = Annotated[
    tuple[Annotated[int, Field(ge=0, le=2**53)], ...], Field(min_length=1, max_length=5120)
]


class Effort(StrEnum):
    QUICK = "quick"
    STANDARD = "standard"
    EXHAUSTIVE = "exhaustive"


class SearchSpace(Resource):
    """The configs to choose from, in place of the built-in space. Give one of the two."""

    configs: tuple[dict[str, StrictInt], ...] | None = None
    """Whole configs, each with all six keys."""
    values: dict[str, tuple[StrictInt, ...]] | None = None
    """The values to combine for each key. A key that is left out has the built-in ones."""

    @model_validator(mode="before")
    @classmethod
    def _spell_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        configs = data.get("configs")
        listed = [_spelled(each) for each in configs] if isinstance(configs, list) else configs
        return data | {"configs": listed, "values": _spelled(data.get("values"))}

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        if (self.configs is None) == (self.values is None):
            raise ValueError("give either configs or values")
        if not (self.configs or self.values):
            raise ValueError(f"{'configs' if self.values is None else 'values'} is empty")
        if len(self.configs or ()) > MAX_CONFIGS:
            raise ValueError(f"configs has more than {MAX_CONFIGS} entries")
        for index, config in enumerate(self.configs or ()):
            for key, value in config.items():
                _check_value(f"configs[{index}].{key[:40]}", key, value)
            if missing := [key for key in KEYS if key not in config]:
                raise ValueError(f"configs[{index}] has no {missing[0]}")
        for key, values in (self.values or {}).items():
            if not values:
                raise ValueError(f"values.{key[:40]} is an empty list")
            for index, value in enumerate(values):
                _check_value(f"values.{key[:40]}[{index}]", key, value)
        return self


def _spelled(settings: Any) -> Any:
    if not isinstance(settings, Mapping):
        return settings
    spelling = {key.lower(): key for key in KEYS}
    spelled = {spelling.get(str(key).strip().lower(), key): v for key, v in settings.items()}
    if len(spelled) < len(settings):
        raise ValueError("a key is given twice, in different letter case")
    return spelled


def _check_value(place: str, key: str, value: int) -> None:
    if key not in _RANGES:
        raise ValueError(f"{place} is no key; they are {', '.join(KEYS)}")
    if key != "num_stages" and (value < 1 or value & (value - 1)):
        raise ValueError(f"{place} is {value}, which is no power of two")
    low, high = _RANGES[key]
    if not low <= value <= high:
        raise ValueError(f"{place} is {value}, and must be from {low} to {high}")


class Lora(Record):
    """Each count is tuned with each rank."""

    max_loras: LoraSizes
    ranks: LoraSizes

    @property
    def adapters(self) -> list[Adapters]:
        return [Adapters(count, rank) for count in self.max_loras for rank in self.ranks]


class Options(Record):
    tokens: Tokens | None = None
    moe_backend: BackendName = "auto"
    effort: Effort = Effort.STANDARD
    search_space: SearchSpace | None = None
    expert_counts: ExpertCounts | None = None
    routing: Routing = Routing.BOTH
    time_limit: Annotated[float, Field(gt=0)] | None = None  # seconds
    # Write only keys that every version of the engine takes.
    portable: bool = False
    engine: EngineName = EngineName.VLLM
    lora: Lora | None = None
    compare_backends: bool = False
    # An existing file's content, to beat.
    candidate: (
        Annotated[dict[Count, Launchable], Field(min_length=1, max_length=MAX_ENTRIES)] | None
    ) = None

    def check(self, shapes: Sequence[Shape]) -> None:
        self._check_engine(shapes)
        self._check_counts(shapes)
        if self.lora and len({(s.hidden, s.intermediate) for s in shapes}) < len(shapes):
            raise MoetuneError(
                "vLLM's LoRA files cannot tell apart shapes that differ only in their experts. "
                "Tune each parallelism by itself, and let the ranks divide the experts evenly."
            )

    def _check_engine(self, shapes: Sequence[Shape]) -> None:
        if self.engine is EngineName.VLLM:
            if any(shape.shared_experts or shape.down_block_shape for shape in shapes):
                raise MoetuneError("These shapes were planned for SGLang, and not for vLLM.")
            return
        asked = {
            "Tuning LoRA": self.lora,
            "Comparing backends": self.compare_backends,
            "--portable": self.portable,
        }
        if what := next((what for what, given in asked.items() if given), None):
            raise MoetuneError(f"{what} is for vLLM, and not for SGLang.")

    def _check_counts(self, shapes: Sequence[Shape]) -> None:
        if self.expert_counts is None:
            return
        if self.routing is Routing.UNIFORM:
            raise MoetuneError("Uniform routing alone would not use the expert counts.")
        if not any(self.expert_counts):
            raise MoetuneError("The expert counts are all zero.")
        for shape in shapes:
            if len(self.expert_counts) != shape.routed_experts:
                raise MoetuneError(
                    f"There are {len(self.expert_counts)} expert counts, "
                    f"but the model has {shape.routed_experts} experts."
                )


def seconds_of(duration: str) -> int:
    match = re.fullmatch(DURATION, duration.strip().lower())
    parts = match.groups("0?") if match else ()
    seconds = sum(int(part[:-1]) * unit for part, unit in zip(parts, (3600, 60, 1), strict=False))
    if not seconds:
        raise ValueError(f"{duration[:20]!r} is no time limit, such as 90s, 20m or 1h30m")
    return seconds
