"""The grouped kernel's parameters: for each projection, the tile that a program computes."""

from ..layer import UNQUANTIZED, Layer
from .kernel import Kernel, Parameters, Space, powers_of_two

_TILE = {
    "tokens": powers_of_two(16, 128),
    "rows": (64, 128),
    "depth": (64, 128, 256),  # It is cut short where it would span several scales.
    "warps": (4, 8),
    "stages": range(2, 7),
}
_VALUES = {
    **{f"{side}.{key}": _TILE[key] for side in ("up", "down") for key in _TILE},
    "down.holds": (0, 1),  # whether a narrow expert's activations stay in shared memory
    "down.span": powers_of_two(1, 16),  # the tiles of rows that one program computes in turn
}
# The winners on Hopper, in the order of `_VALUES`, with the depth in bytes. At each token count,
# the first that is tried fits the shared memory of any GPU.
_TILES = {
    "up": (
        *((16, 64, 128, 4, 4), (16, 64, 256, 4, 3)),
        *((64, 64, 128, 4, 3), (128, 64, 128, 4, 3), (128, 128, 128, 8, 4)),
    ),
    "down": (
        *((16, 128, 128, 4, 4, 0), (16, 64, 128, 4, 4, 0), (64, 64, 128, 4, 4, 0)),
        *((32, 64, 128, 4, 3, 1), (32, 128, 128, 4, 3, 1), (64, 64, 128, 4, 3, 1)),
        *((64, 128, 128, 4, 4, 0), (128, 64, 128, 4, 4, 0)),
        *((128, 128, 128, 4, 3, 0), (128, 128, 128, 8, 4, 0)),
    ),
}


class Grouped(Kernel):
    name, values = "grouped", _VALUES

    def why_not(self, layer: Layer) -> str | None:
        if why := super().why_not(layer):
            return why
        if layer.hidden % 16 or layer.intermediate % 16:
            return "it takes only hidden and intermediate sizes that are multiples of 16"
        if layer.hidden > 16_384 or layer.experts > 2048 or layer.top_k > 32:
            return "it takes a hidden size of up to 16,384, 2,048 experts and a top-k of 32"
        if layer.block and layer.block[1] not in (32, 64, 128):
            return "it takes only blocks of 32, 64 or 128 columns"
        return None

    def tolerance(self, layer: Layer) -> float:
        return 0.03 if layer.weights == UNQUANTIZED else 0.15  # It quantises as vLLM does.

    def space(self, layer: Layer, tokens: int) -> Space:
        each = tokens * layer.top_k / layer.routed_experts
        spans = (2, 1, 4) if each < 8 else (8, 4, 2, 16)
        up, down = (_tiles(layer, side, each) for side in _TILES)
        return [] if self.why_not(layer) else [up, down, [{"down.span": n} for n in spans]]


def _tiles(layer: Layer, side: str, each: float) -> list[Parameters]:
    """Return the tiles that suit experts of `each` tokens on the mean."""
    names, size = [n for n in _VALUES if n.startswith(side)], 1 + (layer.weights == UNQUANTIZED)
    widest = max(64, layer.block[0]) if layer.block else 128  # Else each row needs its own scale.
    return [
        dict(zip(names, (tokens, rows, depth // size, *more), strict=False))
        for tokens, rows, depth, *more in _TILES[side]
        if tokens <= max(16, 4 * each) and (each <= tokens or tokens >= 64)
        if tokens < 128 or rows <= widest
    ]
