"""Reads the files that say where to use the decode kernel, and with which tiles."""

import json
import logging
import os
from pathlib import Path
from typing import NamedTuple

_MAX_STEPS = 32  # A kernel's loop is unrolled, so more would take long to compile.


class Layer(NamedTuple):
    """All that the kernel's speed depends on, apart from the GPU."""

    experts: int  # on this rank
    routed_experts: int
    top_k: int
    hidden: int
    intermediate: int
    activation: str
    inputs: str
    weights: str  # "unquantized", or "fp8 by " and "tensor", "channel" or a block such as "128x128"


class Tile(NamedTuple):
    """The part of a weight matrix that one program reads at a time."""

    rows: int
    columns: int
    warps: int

    def check(self, rows: int, columns: int) -> None:
        for value, most in zip(self, (16, 4096, 16), strict=True):
            if type(value) is not int or not 0 < value <= most or value & (value - 1):
                raise ValueError(f"{value!r} is no power of two up to {most}")
        if rows % self.rows or columns > self.columns * _MAX_STEPS:
            raise ValueError(f"a tile of {self.rows}x{self.columns} does not suit {rows}x{columns}")


Tiles = tuple[Tile, Tile]  # of the up and the down projection
Choices = dict[tuple[str, Layer], dict[int, Tiles]]  # by GPU and layer, and then by token count


def checked(layer: Layer, up: Tile, down: Tile) -> Tiles:
    up.check(layer.intermediate, layer.hidden)
    down.check(layer.hidden, layer.intermediate)
    return up, down


def read_choices() -> Choices:
    """Read the files in vLLM's folder of tuned configs. A damaged one is skipped, and logged."""
    folder, choices = os.environ.get("VLLM_TUNED_CONFIG_FOLDER"), {}
    for path in sorted(Path(folder).glob("moetune-decode,*.json")) if folder else ():
        try:
            choices.update(_read(path))
        except Exception as error:  # No file may keep a server from starting.
            logging.getLogger("vllm.moetune").warning("moetune ignores %s: %r", path, error)
    return choices


def _read(path: Path) -> Choices:
    content = json.loads(path.read_bytes())
    if content["format_version"] != 1:
        raise ValueError("its format_version is not 1")
    layer = Layer(**content["layer"])
    table = {
        int(count): checked(layer, Tile(**tiles["up"]), Tile(**tiles["down"]))
        for count, tiles in content["tokens"].items()
    }
    return {(content["device_name"], layer): table} if table else {}
