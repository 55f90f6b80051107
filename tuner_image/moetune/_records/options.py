"""What the user may choose about a tuning."""

import re
from collections.abc import Sequence
from enum import StrEnum
from typing import Annotated

from pydantic import AfterValidator, Field

from moetune._base.errors import MoetuneError
from moetune._base.schema import Record
from moetune._formats.engine import Feature
from moetune._formats.engines import ENGINES, EngineName, titles_with
from moetune._kernel.config import nearest_key_range
from moetune._kernel.lora_config import Adapters
from moetune._kernel.setup import BenchmarkSpec, Routing
from moetune._kernel.shape import Shape
from moetune._plugin.kernels import KERNELS
from moetune._records.candidate import MAX_ENTRIES
from moetune._records.config_checks import Count, Launchable
from moetune._records.search_space import SearchSpace

# vLLM's own tuner stops at 4,096, but a chunked prefill is up to 16,384 tokens long.
DEFAULT_TOKENS = (
    *(1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512),
    *(1024, 1536, 2048, 3072, 4096, 8192, 16384),
)
DECODE = "decode"  # the one kernel that users can ask for by itself
MAX_TOKENS = 65_536
MAX_EXPERTS = 5120  # with the redundant ones
MAX_LORA_SIZE = 512  # of a rank, and of a count of adapters
DURATION = r"^([0-9]{1,4}h)?([0-9]{1,6}m)?([0-9]{1,8}s)?$"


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
    tuple[Annotated[int, Field(ge=0, le=2**53)], ...], Field(min_length=1, max_length=MAX_EXPERTS)
]


class Effort(StrEnum):
    QUICK = "quick"
    STANDARD = "standard"
    EXHAUSTIVE = "exhaustive"


class Lora(Record):
    """The LoRA set-ups to tune: each count of adapters with each rank."""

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
    verify: bool = False  # Also time the whole engine.
    kernels: bool = True  # Also try the plugin's kernels, where the engine has the plugin.
    verify_kernels: bool = False  # The verification is also of set-ups that have them.
    decode_kernel: bool = False  # Like both of those, but for that kernel alone.
    # An existing file's content, to beat.
    candidate: (
        Annotated[dict[Count, Launchable], Field(min_length=1, max_length=MAX_ENTRIES)] | None
    ) = None

    @property
    def kernel_names(self) -> tuple[str, ...]:
        """The plugin's kernels to try."""
        if self.decode_kernel:
            return (DECODE,)
        has_plugin = Feature.PLUGIN in ENGINES[self.engine].features
        return tuple(KERNELS) if self.kernels and has_plugin else ()

    def benchmark_spec(self, shape: Shape, tokens: tuple[int, ...], seed: int = 0) -> BenchmarkSpec:
        counts, with_lora = self.expert_counts, self.lora is not None
        return BenchmarkSpec(shape, tokens, self.moe_backend, counts, seed, self.routing, with_lora)

    def up_to(self, token_limit: int | None) -> "Options":
        """Return the options without the default token counts that serve only larger batches."""
        if self.tokens or not token_limit:
            return self
        keys = list(DEFAULT_TOKENS)
        tokens = tuple(n for n in keys if nearest_key_range(n, keys)[0] <= token_limit)
        return self if tokens == DEFAULT_TOKENS else self.model_copy(update={"tokens": tokens})

    def check(self, shapes: Sequence[Shape]) -> None:
        self._check_engine(shapes)
        self._check_counts(shapes)
        if self.lora and len({(s.hidden, s.intermediate) for s in shapes}) < len(shapes):
            raise MoetuneError(
                "vLLM's LoRA files cannot tell apart shapes that differ only in their experts. "
                "Tune each parallelism by itself, and let the ranks divide the experts evenly."
            )

    def _check_engine(self, shapes: Sequence[Shape]) -> None:
        engine = ENGINES[self.engine]
        fused = any(shape.shared_experts or shape.down_block_shape for shape in shapes)
        for feature, asked, what in (
            (Feature.SHARED_EXPERT_FUSION, fused, "These shapes were planned"),
            (Feature.LORA, self.lora, "Tuning LoRA is"),
            (Feature.COMPARE, self.compare_backends, "Comparing backends is"),
            (Feature.VERIFY, self.verify, "Timing the whole engine is"),
            (Feature.PLUGIN, self.decode_kernel, "The decode kernel is"),
            (Feature.PORTABLE, self.portable, "--portable is"),
        ):
            if asked and feature not in engine.features:
                raise MoetuneError(
                    f"{what} for {titles_with(feature)}, and not for {engine.title}."
                )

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
