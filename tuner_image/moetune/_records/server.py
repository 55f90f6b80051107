"""Defines what the tuner needs to ask an engine for a server's layers, and how that went."""

import base64
import json
import zlib
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from moetune._base.errors import MoetuneError
from moetune._base.files import MAX_BYTES
from moetune._base.schema import Record

MAX_PACKED = 2**16  # characters


class ServerWork(Record):
    """The servers that a tuning is for."""

    flags: Annotated[tuple[tuple[str, ...], ...], Field(max_length=8)] = ()  # of each layout
    variables: dict[str, str] = Field(default_factory=dict)
    packed_files: str = ""  # their models' configs. Without them, the engine is not asked.
    plan_error: str = ""  # why `plan` has found no shapes, if it has not
    token_limit: int | None = None  # No MoE layer of theirs gets more tokens at once.


class LayerFlags(Record):
    """What a server's flags change in its model's layers, beside their types."""

    draft: bool = False  # It runs the checkpoint's own multi-token prediction layers.
    config: dict[str, int] = Field(default_factory=dict)  # by their paths, with dots
    quant_method: str = ""  # a --quantization that is none of moetune's own
    enforces_fusion: bool = False  # of shared experts


class Planning(Record):
    """Where a result's shapes come from, in a tuning that was given a server's arguments."""

    source: Literal["engine", "plan"]
    note: str = ""  # why the engine could not be asked, or where `plan` disagrees


def pack(files: Mapping[str, Any]) -> str:
    """Compress a model's configs, whose lists of layers can be too long for a Job."""
    return base64.b64encode(zlib.compress(json.dumps(files).encode(), 9)).decode()


def unpack(packed: str) -> dict[str, Any]:
    try:
        text = zlib.decompressobj().decompress(base64.b64decode(packed), 2 * MAX_BYTES)
        return dict(json.loads(text))
    except (ValueError, TypeError, zlib.error):
        raise MoetuneError("the model's config is damaged") from None
