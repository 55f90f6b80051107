"""The grouped kernel's parameters: for each projection, the tile that a program computes."""

from collections.abc import Mapping

from ..layer import UNQUANTIZED, Layer
from .kernel import Family, Kernel, Parameters, next_power_of_two, powers_of_two

_TILE = {
    "tokens": powers_of_two(16, 128),
    "rows": (64, 128, 256),
    "depth": powers_of_two(32, 256),  # It is cut short where it would span several scales.
    "warps": (4, 8),
    "stages": range(2, 7),
    "swap": (0, 1),  # whether the weights take the tensor core's 64 rows, which suits few tokens
}
_VALUES = {
    **{f"{side}.{key}": _TILE[key] for side in ("up", "down") for key in _TILE},
    "up.joined": (0, 1),
    "up.registers": (128, 255),
    "down.bits": (8, 16),  # of each expert's output, on its way to the sum
    "down.holds": (0, 1),  # whether a narrow expert's activations stay in shared memory
    "down.tma": (0, 1),
    "down.span": powers_of_two(1, 32),  # the tiles of rows that one program computes in turn
}
# By the tile's tokens: rows, the depth in bytes, warps and stages. The first fits any GPU.
_TILES = {
    "up": {
        16: ((64, 128, 4, 4), (64, 256, 4, 3), (64, 128, 4, 6), (128, 128, 4, 3)),
        32: ((64, 128, 4, 4), (64, 256, 4, 3), (128, 128, 8, 4)),
        64: ((64, 128, 4, 4), (128, 128, 4, 3), (128, 128, 4, 4)),
        128: ((64, 128, 4, 3), (64, 128, 8, 3), (128, 128, 8, 4)),
    },
    "down": {
        16: ((64, 128, 4, 3), (128, 128, 4, 3), (128, 128, 4, 2)),
        32: ((64, 128, 4, 3), (128, 128, 4, 3)),
        64: ((128, 128, 4, 2), (128, 128, 4, 3), (64, 128, 4, 3)),
        128: ((128, 128, 8, 2), (128, 128, 8, 3), (64, 128, 4, 3), (256, 128, 8, 3)),
    },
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

    def why_unfit(self, layer: Layer, parameters: Mapping[str, int]) -> str | None:
        is_coarse = layer.weights == UNQUANTIZED and parameters["down.bits"] < 16
        return "16-bit weights need outputs of 16 bits" if is_coarse else None

    def tolerance(self, layer: Layer) -> float:
        return 0.03 if layer.weights == UNQUANTIZED else 0.15  # It quantises as vLLM does.

    def space(self, layer: Layer, tokens: int) -> list[Family]:
        each = tokens * layer.top_k / layer.routed_experts
        if self.why_not(layer):
            return []
        sizes = [min(next_power_of_two(int(each * room) + 1), 128) for room in (1, 3)]
        sizes = list(dict.fromkeys([*(max(size, 16) for size in sizes), *[64] * (each > 32)]))
        spans = (2, 1, 4) if each < 8 else (4, 2, 8, 16)
        up, down = (_tiles(layer, side, sizes) for side in _TILES)
        return [(up, down, [{"down.span": span} for span in spans])]


def _tiles(layer: Layer, side: str, sizes: list[int]) -> list[Parameters]:
    is_fp8, found = layer.weights != UNQUANTIZED, list[Parameters]()
    for tokens in sizes:
        for rows, depth, warps, stages in _TILES[side][tokens]:
            values = tokens, rows, depth // (2 - is_fp8), warps, stages, int(tokens < 64)
            tile = dict(zip(_TILE, values, strict=True))
            if side == "up":
                is_small = tokens * rows // warps <= 1024 and warps == 8
                tile |= {"joined": int(tokens >= 64), "registers": 128 if is_small else 255}
            else:
                tile |= {"bits": 8 if is_fp8 and tokens >= 64 else 16, "tma": int(tokens >= 64)}
                tile["holds"] = int(bool(found))
            if not (is_fp8 and rows > 128):
                found.append({f"{side}.{key}": value for key, value in tile.items()})
    return found
