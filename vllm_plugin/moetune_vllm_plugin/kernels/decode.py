"""The decode kernel's parameters: for each projection, the tile of weights that a program reads."""

from collections.abc import Mapping

from ..layer import Layer
from .kernel import Kernel, Parameters, Space, next_power_of_two, powers_of_two

_TILE = {"rows": 16, "columns": 4096, "warps": 16}  # the largest of each
_MAX_STEPS = 32  # A kernel's loop is unrolled, so more would take long to compile.
# Rows, columns and warps. The first of each suits the most shapes.
_TILES = {
    "up": (
        *((2, 2048, 4), (2, 1024, 2), (4, 1024, 4), (4, 2048, 8)),
        *((1, 4096, 4), (8, 512, 2), (4, 512, 2)),
    ),
    "down": (
        *((2, 1024, 4), (4, 1024, 8), (4, 256, 4), (2, 256, 2)),
        *((8, 128, 4), (4, 128, 4), (1, 128, 2), (16, 64, 4)),
    ),
}
_VALUES = {f"{side}.{key}": powers_of_two(1, _TILE[key]) for side in _TILES for key in _TILE}


class Decode(Kernel):
    name, values = "decode", _VALUES
    max_tokens = 16  # It reads an expert's weights anew for each token.

    def why_not(self, layer: Layer) -> str | None:
        if layer.block and layer.block[0] % _TILE["rows"]:
            return f"it takes only blocks whose rows are a multiple of {_TILE['rows']}"
        return super().why_not(layer)

    def why_unfit(self, layer: Layer, parameters: Mapping[str, int]) -> str | None:
        unfit = [side for side in _TILES if not _fits(layer, side, parameters)]
        return f"the tile of {unfit[0]} does not suit the layer's sizes" if unfit else None

    def tolerance(self, layer: Layer) -> float:
        return 0.03  # It rounds to 16 bits only, also with fp8 weights.

    def space(self, layer: Layer, tokens: int) -> Space:
        if self.why_not(layer) or tokens > self.max_tokens:
            return []
        parts = [_tiles(layer, side) for side in _TILES]
        return parts if all(parts) else []


def _size(layer: Layer, side: str) -> tuple[int, int]:
    size = layer.intermediate, layer.hidden
    return size if side == "up" else size[::-1]


def _fits(layer: Layer, side: str, tile: Mapping[str, int]) -> bool:
    rows, columns = _size(layer, side)
    return rows % tile[f"{side}.rows"] == 0 and columns <= tile[f"{side}.columns"] * _MAX_STEPS


def _tiles(layer: Layer, side: str) -> list[Parameters]:
    widest = next_power_of_two(_size(layer, side)[1])
    clipped = dict.fromkeys((r, min(c, widest), warps) for r, c, warps in _TILES[side])
    tiles = (dict(zip((f"{side}.{key}" for key in _TILE), each, strict=True)) for each in clipped)
    return [tile for tile in tiles if _fits(layer, side, tile)]
