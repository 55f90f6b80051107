"""Reads the parts of a result or a checkpoint of format 1 that format 2 stores in another way."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from pydantic import ConfigDict, Field

from moetune._base.schema import Model, Record
from moetune._kernel.candidate import TRITON
from moetune._kernel.shape import Shape
from moetune._plugin.table import TRITON_EXPERTS
from moetune._records.backend_comparison import Reason
from moetune._records.config_checks import Count, Microseconds
from moetune._records.options import DECODE, BackendName
from moetune._records.shape_result import ShapeResult
from moetune._records.table import FORMAT_1_SOURCE, PluginTable, Range, Table
from moetune._records.verification import Verification

_Tile = tuple[int, int, int]
_PARAMETERS = [f"{side}.{key}" for side in ("up", "down") for key in ("rows", "columns", "warps")]
Verified = dict[tuple[str | None, bool], list[Verification]]  # by flag, and with the plugin or not


class _DecodeRow(Record):
    tokens: Count
    before_us: Microseconds  # of tuned Triton
    after_us: Microseconds
    floor_us: float | None = None  # The shape's own row has it too.
    config: tuple[_Tile, _Tile] | None = None


class _Decode(Record):
    rows: Annotated[tuple[_DecodeRow, ...], Field(max_length=16)] = ()
    problem: Reason = ""


class _Shape(ShapeResult):
    decode: _Decode | None = None


class _Verification(Verification):
    backend: BackendName | None = None
    decode_kernel: bool = False


class _Stored(Model):
    model_config = ConfigDict(extra="allow")

    shapes: tuple[_Shape, ...] = ()
    finished: tuple[_Shape, ...] = ()
    verifications: Annotated[tuple[_Verification, ...], Field(max_length=48)] = ()


def is_format_1(data: Any) -> bool:
    return isinstance(data, dict) and data.get("format_version") == 1


def from_format_1(data: Mapping[str, Any]) -> tuple[dict[str, Any], Verified]:
    """Return a result or a checkpoint in format 2, and apart from it any verifications."""
    stored, verified = _Stored.model_validate(data), Verified()
    for each in stored.verifications:
        rest = Verification(**{name: getattr(each, name) for name in Verification.model_fields})
        verified.setdefault((each.backend, each.decode_kernel), []).append(rest)
    shapes = {
        key: tuple(map(_shape, getattr(stored, key)))
        for key in data.keys() & {"shapes", "finished"}
    }
    return {**(stored.model_extra or {}), **shapes, "format_version": 2}, verified


def _shape(old: _Shape) -> ShapeResult:
    fields = {name: getattr(old, name) for name in ShapeResult.model_fields}
    return ShapeResult(**fields | {"tables": tuple(_tables(old))})


def _tables(old: _Shape) -> Iterator[Table]:
    """Format 1 has every time as a ratio to that of tuned Triton."""
    stock = old.stock_us
    triton = {row.tokens: stock[row.tokens] / row.after_us for row in old.rows if stock}
    if not old.is_read and triton:
        yield Table(backend=TRITON, speedups=triton)
    times = old.standings.times if old.standings else {}
    for name, own in times.items():
        if name not in (TRITON, old.default and old.default.name) and own.keys() == triton.keys():
            yield Table(
                backend=name, speedups={n: triton[n] * times[TRITON][n] / own[n] for n in own}
            )
    if old.decode:
        won = {row.tokens: row.before_us / row.after_us for row in old.decode.rows if row.config}
        yield Table(
            backend=None if old.is_read else TRITON,
            plugin=_plugin(old.shape, old.decode),
            speedups={count: speedup * won.get(count, 1) for count, speedup in triton.items()},
        )


def _plugin(shape: Shape, decode: _Decode) -> PluginTable:
    ranges = (
        Range(
            first=row.tokens,
            last=row.tokens,
            kernel=DECODE,
            parameters=dict(zip(_PARAMETERS, sum(row.config, ()), strict=True)),
        )
        for row in sorted(decode.rows, key=lambda row: row.tokens)
        if row.config
    )
    scales = "channel" if shape.per_channel else "tensor"
    scales = "{}x{}".format(*shape.block_shape) if shape.block_shape else scales
    copied = ("experts", "routed_experts", "top_k", "hidden", "intermediate", "activation")
    layer = {name: getattr(shape, name) for name in copied} | {
        "inputs": "float16" if shape.dtype == "float16" or shape.float16_inputs else "bfloat16",
        "weights": "unquantized" if shape.weight_bits == 16 else f"fp8 by {scales}",
    }
    return PluginTable(
        source=FORMAT_1_SOURCE,
        tried=(DECODE,),
        layer=layer,
        experts_class=TRITON_EXPERTS,
        ranges=tuple(ranges),
        problem=decode.problem,
    )
