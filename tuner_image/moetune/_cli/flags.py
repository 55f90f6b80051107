"""The options that several commands share, and how their text is read."""

from pathlib import Path
from typing import Annotated

import typer

from moetune._base.errors import MoetuneError
from moetune._formats.engines import EngineName
from moetune._kernel.serving import Quantization, ServedDtype
from moetune._records.options import MAX_TOKENS, Effort, seconds_of

Model = Annotated[str | None, typer.Argument(help="A hub name, a model's folder or a config.json.")]
Tp = Annotated[int, typer.Option(help="The server's tensor-parallel size.")]
Dp = Annotated[int, typer.Option(help="The server's data-parallel size.")]
Ep = Annotated[bool, typer.Option("--ep", help="The server uses expert parallelism.")]
Pcp = Annotated[int, typer.Option(help="The server's prefill-context-parallel size.")]
EpSize = Annotated[int | None, typer.Option(help="SGLang's --ep-size, if it is less than --tp.")]
ServerArgsOption = Annotated[
    str | None,
    typer.Option(help="The server's own arguments, in one string, in place of those options."),
]
Redundant = Annotated[int, typer.Option(help="Experts that the server's load balancing adds.")]
DtypeOption = Annotated[
    ServedDtype, typer.Option(case_sensitive=False, help="The server's --dtype.")
]
QuantizationOption = Annotated[
    Quantization,
    typer.Option(
        case_sensitive=False,
        metavar="<type>",
        help=f"The experts' type, if it is not the checkpoint's: {', '.join(Quantization)}.",
    ),
]
Revision = Annotated[str | None, typer.Option(help="A hub model's branch, tag or commit.")]
EngineOption = Annotated[EngineName, typer.Option(case_sensitive=False, help="The serving engine.")]
Fuse = Annotated[
    bool | None,
    typer.Option(help="Whether SGLang serves shared experts as routed ones. Default: its choice."),
]
Tokens = Annotated[
    str | None, typer.Option(help="Token counts, such as 1,8,64. Default: 20 from 1 to 16384.")
]
MoeBackend = Annotated[
    str, typer.Option(help="The server's --moe-backend, or SGLang's --moe-runner-backend.")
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
Out = Annotated[Path, typer.Option(help="The folder for the engine's files and result.json.")]


def parse_duration(text: str | None) -> int | None:
    try:
        return None if text is None else seconds_of(text)
    except ValueError as error:
        raise MoetuneError(f"{error}.") from None


def parse_counts(option: str, text: str, most: int = MAX_TOKENS) -> tuple[int, ...]:
    words = text.replace(",", " ").split()
    for word in words:
        if not (word.isdecimal() and len(word) < 10 and 1 <= int(word) <= most):
            raise MoetuneError(
                f"{option} takes numbers from 1 to {most}, such as 1,8,64, not {word[:20]!r}."
            )
    return tuple(map(int, words))


def optional_counts(
    option: str, text: str | None, most: int = MAX_TOKENS
) -> tuple[int, ...] | None:
    return None if text is None else parse_counts(option, text, most)
