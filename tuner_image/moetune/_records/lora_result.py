"""The record of tuning the LoRA kernels for one shape, adapter count and rank."""

from statistics import geometric_mean
from typing import Annotated

from pydantic import AfterValidator, Field

from moetune._base.schema import Record
from moetune._kernel.config import ConfigByTokens
from moetune._kernel.lora_config import Adapters, LoraConfig
from moetune._records.config_checks import Count, Microseconds


def _check(config: LoraConfig) -> LoraConfig:
    sizes = [config.block_m]
    sizes += [n for t in config.tiles for n in (t.block_n, t.block_k, t.num_warps, t.split_k)]
    others = [n for tile in config.tiles for n in (tile.group_size_m, tile.num_stages)]
    if not all(1 <= n <= 1024 for n in sizes + others) or any(n & (n - 1) for n in sizes):
        raise ValueError("a size is out of range, or no power of two")
    return config


def _starts_at_one(steps: dict[int, LoraConfig]) -> dict[int, LoraConfig]:
    if 1 not in steps:
        raise ValueError("there is no config from one token")
    return dict(sorted(steps.items()))


class LoraRow(Record):
    """The time of the four kernels and their sort, at one token count."""

    tokens: Count
    before_us: Microseconds  # without the folder variable
    unfiled_us: Microseconds | None  # with the variable, and no LoRA files. None if that fails.
    after_us: Microseconds
    plugin_us: Microseconds | None  # None where the plugin would do nothing


class LoraResult(Record):
    max_loras: Annotated[int, Field(ge=1, le=1024)]
    rank: Annotated[int, Field(ge=1, le=1024)]
    configs_tried: int
    rows: Annotated[tuple[LoraRow, ...], Field(min_length=1, max_length=64)]
    # Each config holds from its token count up to the next one's.
    steps: Annotated[
        dict[Count, Annotated[LoraConfig, AfterValidator(_check)]],
        Field(max_length=512),
        AfterValidator(_starts_at_one),
    ]

    @property
    def adapters(self) -> Adapters:
        return Adapters(self.max_loras, self.rank)

    @property
    def schedule(self) -> ConfigByTokens:
        return ConfigByTokens.of((start, config.pack()) for start, config in self.steps.items())

    @property
    def won(self) -> bool:
        return any((row.plugin_us or row.after_us) < row.before_us for row in self.rows)

    def speedup(self, *, plugin: bool = False) -> float:
        return geometric_mean(
            row.before_us / ((plugin and row.plugin_us) or row.after_us) for row in self.rows
        )
