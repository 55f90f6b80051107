"""Records where the decode kernel beat tuned Triton."""

from typing import Annotated

from pydantic import AfterValidator, Field

from moetune._base.schema import Record
from moetune._kernel.decode_config import MAX_TOKENS, DecodeConfig
from moetune._records.backend_comparison import Reason
from moetune._records.config_checks import Microseconds


def _check(config: DecodeConfig) -> DecodeConfig:
    if any(not 0 < n <= 4096 or n & (n - 1) for tile in config for n in tile):
        raise ValueError("a size of the decode kernel's tiles is no power of two up to 4,096")
    return config


class DecodeRow(Record):
    tokens: Annotated[int, Field(ge=1, le=MAX_TOKENS)]
    before_us: Microseconds  # of tuned Triton
    after_us: Microseconds
    floor_us: Annotated[float, Field(ge=0, le=1e9)] | None = None  # the roofline
    config: Annotated[DecodeConfig, AfterValidator(_check)] | None = None  # None if it lost


class DecodeResult(Record):
    rows: Annotated[tuple[DecodeRow, ...], Field(max_length=MAX_TOKENS)] = ()
    problem: Reason = ""  # why there are no rows

    @property
    def table(self) -> dict[int, DecodeConfig]:
        return {row.tokens: row.config for row in self.rows if row.config}

    @property
    def time_ratios(self) -> dict[int, float]:
        """Its time over tuned Triton's, where it won."""
        return {row.tokens: row.after_us / row.before_us for row in self.rows if row.config}
