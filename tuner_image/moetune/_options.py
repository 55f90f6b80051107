"""What the user may choose about a tuning."""

from typing import Annotated

from pydantic import AfterValidator, Field

from moetune._schema import Record

# vLLM's own tuner stops at 4,096, but a chunked prefill is up to 16,384 tokens long.
DEFAULT_TOKENS = (
    *(1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512),
    *(1024, 1536, 2048, 3072, 4096, 8192, 16384),
)
MAX_TOKENS = 65_536

Tokens = Annotated[
    tuple[Annotated[int, Field(ge=1, le=MAX_TOKENS)], ...],
    Field(min_length=1, max_length=64),
    AfterValidator(lambda tokens: tuple(sorted(set(tokens)))),
]
BackendName = Annotated[str, Field(pattern=r"^[a-z0-9_]{1,64}$")]


class Options(Record):
    tokens: Tokens | None = None
    moe_backend: BackendName = "auto"
