"""Lays out a survey's rows, the most GPUs first."""

from collections.abc import Mapping, Sequence

from moetune._planning.likely_backend import gpu_label, gpu_model
from moetune_operator._kube.nodes import Node
from moetune_operator._kubectl.survey import Row
from moetune_operator._policies.assessment import gpu_types

_STARTED = ("engine", "tp", "dp", "ep", "quantization", "moe_backend", "lora")


def add_gpu_types(rows: Sequence[Row], nodes: Mapping[str, Node], fallback: str | None) -> None:
    """Give each row the types of the nodes that its pods are on, or else can land on."""
    for row in rows:
        own = (nodes[name].gpu_type for name in row.nodes & nodes.keys())
        types = sorted({each[1] for each in own if each})
        types = types or gpu_types([row.placement], nodes.values())
        row["gpu_types"] = [fallback] if fallback and not any(map(gpu_label, types)) else types


def table_of(rows: Sequence[Row], *, wide: bool) -> tuple[list[str], list[list[str]]]:
    """Return the columns and the cells. Without verdicts, it shows how each server is started."""
    last = ["verdict"] if "verdict" in rows[0] else ["advice"] * any("advice" in r for r in rows)
    more = [*_STARTED] if wide or last != ["verdict"] else []
    more += ["layer", "likely_backend"] if wide and last == ["verdict"] else []
    columns = ["name", "gpus", "model", *more, *last]
    ordered = sorted(rows, key=lambda row: -row["gpus"])
    return columns, [[_cell(row, column) for column in columns] for row in ordered]


def _cell(row: Row, field: str) -> str:
    if field == "name":
        return "/".join(filter(None, [row.get("namespace"), row["name"]]))
    if field == "gpus":
        names = dict.fromkeys(gpu_model(each) or each for each in row["gpu_types"])
        return f"{row['gpus'] or '?'} x {'/'.join(names) or '?'}"
    if field in row["unknown"] or (value := row.get(field)) is None:
        return "?" if field in row["unknown"] else "-"
    return ("yes" if value else "no") if isinstance(value, bool) else str(value)
