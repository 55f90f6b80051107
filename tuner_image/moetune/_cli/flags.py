"""The options that several commands share, and how their text is read."""

from typing import Annotated

import typer

from moetune._base.errors import MoetuneError
from moetune._records.options import MAX_TOKENS, Effort, seconds_of

Tokens = Annotated[
    str | None, typer.Option(help="Token counts, such as 1,8,64. Default: 20 from 1 to 16384.")
]
EffortOption = Annotated[
    Effort,
    typer.Option(case_sensitive=False, help="How many configs to try: 48, up to 90, or all."),
]
TrafficOption = Annotated[
    str | None,
    typer.Option(help="What to weigh gains by: mixed, decode, prefill, or a saved /metrics page."),
]
StoreOption = Annotated[
    str | None, typer.Option(help="A folder or s3://bucket/prefix, to keep and reuse results.")
]
RayAddress = Annotated[str | None, typer.Option(help="Use the free GPUs of this Ray cluster.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def parse_counts(option: str, text: str | None, most: int = MAX_TOKENS) -> tuple[int, ...] | None:
    if text is None:
        return None
    words = text.replace(",", " ").split()
    for word in words:
        if not (word.isdecimal() and len(word) < 10 and 1 <= int(word) <= most):
            raise MoetuneError(
                f"{option} takes numbers from 1 to {most}, such as 1,8,64, not {word[:20]!r}."
            )
    return tuple(map(int, words))


def parse_duration(text: str | None) -> int | None:
    try:
        return None if text is None else seconds_of(text)
    except ValueError as error:
        raise MoetuneError(f"{error}.") from None
