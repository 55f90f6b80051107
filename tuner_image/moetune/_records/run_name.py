"""Computes the names of a run and of its set-ups.

They are part of bucket keys and of users' pins, so they must never change for a stored result. A
run's is a digest of its time, environment and files. This module spells out the form of those files
itself and calls no renderer, so that the renderers are free to change.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, product
from typing import Any

from moetune._base.schema import digest
from moetune._kernel.candidate import TRITON
from moetune._kernel.config import exact_keys
from moetune._kernel.setup import Environment
from moetune._records.shape_result import ShapeResult
from moetune._records.table import FORMAT_1_SOURCE, Table

_Data = Mapping[str, Any]
_ENVIRONMENT = (
    *("device_name", "engine", "engine_version", "triton_version", "torch_version"),
    *("kernel_digest", "recording"),
)
_TOKENS = (
    *(1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512),
    *(1024, 1536, 2048, 3072, 4096, 8192, 16384),
)
_LORA_KERNELS = ("W13_SHRINK", "W13_EXPAND", "W2_SHRINK", "W2_EXPAND")
_LORA_KEYS = ("block_n", "block_k", "group_size_m", "num_warps", "num_stages", "split_k")


def run_name(result: _Data) -> str:
    """Return the name of a result, which is given as `Result.model_dump()` gives it."""
    environment = {key: result["environment"][key] for key in _ENVIRONMENT}
    files = dict([*_expert_files(result), *_lora_files(result)])
    # Format 1 left the plugin's tables out.
    plugins = [s["name"] for s in result["setups"] if s["plugin"] not in ("", FORMAT_1_SOURCE)]
    return digest(result["created"], environment, files, *plugins, length=12)


def setup_name(
    environment: Environment,
    backend: str | None,
    parts: Sequence[ShapeResult],
    tables: Sequence[Table],
) -> str:
    """Return a digest of all that a set-up changes in a server. Its timings are left out."""
    files = [
        (part.file, part.configs, part.down_configs, [(*e.adapters, e.steps) for e in part.lora])
        for part in parts
        if backend in (None, TRITON)
    ]
    plugins = [
        (each.source, each.layer, each.experts_class, [list(dict(r).values()) for r in each.ranges])
        for each in (table.plugin for table in tables)
        if each
    ]
    where = [getattr(environment, key) for key in _ENVIRONMENT]
    return digest(where, backend, files, plugins, length=12)


def _expert_files(result: _Data) -> Iterator[tuple[str, str]]:
    triton = result["environment"]["triton_version"]
    version = triton + (" (replay: not measured)" if result["replay"] else "")
    folder, header = {"sglang": (f"configs/triton_{triton.replace('.', '_')}/", [])}.get(
        result["environment"]["engine"], ("", [("triton_version", version)])
    )
    for part, (key, ending) in product(
        result["shapes"], (("configs", ".json"), ("down_configs", "_down.json"))
    ):
        if entries := sorted(part[key].items()):
            lines = (f'  "{name}": {json.dumps(value)}' for name, value in [*header, *entries])
            path = folder + part["file"].removesuffix(".json") + ending
            yield path, "{\n" + ",\n".join(lines) + "\n}\n"


def _lora_files(result: _Data) -> Iterator[tuple[str, str]]:
    tuned = [(part["shape"], lora) for part in result["shapes"] for lora in part["lora"]]
    starts = {
        next(equal) for _, lora in tuned for _, equal in groupby(lora["steps"], lora["steps"].get)
    }
    counts = exact_keys(result["options"]["tokens"] or _TOKENS, starts)
    device = re.sub(r"[ /-]", "_", result["environment"]["device_name"])
    for index, kernel in enumerate(_LORA_KERNELS if tuned else ()):
        content: dict[int, Any] = {}
        for (shape, lora), count in product(tuned, counts):
            block_m, tiles, naive = lora["steps"][max(n for n in lora["steps"] if n <= count)]
            entry = {"block_m": block_m, **dict(zip(_LORA_KEYS, tiles[index], strict=True))}
            if index == 0 and naive is not None:
                entry["naive_block_assignment"] = naive
            width = shape["intermediate"]
            widths = {1: width * (1 + shape["gated"]), 2: width} if index < 2 else {1: width}
            for slices, width in widths.items():
                node = content
                for key in (lora["max_loras"], slices, count, lora["rank"], shape["hidden"]):
                    node = node.setdefault(key, {})
                node[width] = entry
        text = json.dumps(content, separators=(",", ":"), sort_keys=True)
        yield f"{device}_FUSED_MOE_LORA_{kernel}.json", text + "\n"
