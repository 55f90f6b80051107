"""The decode kernel's parameters and layers. Imports only the standard library."""

from typing import NamedTuple

from moetune._kernel.config import Config
from moetune._kernel.shape import Shape

# The kernel reads an expert's weights anew for each token, so it cannot win with many.
MAX_TOKENS = 16


class DecodeTile(NamedTuple):
    """The part of a weight matrix that one program reads at a time."""

    rows: int
    columns: int
    warps: int

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns} w{self.warps}"


class DecodeConfig(NamedTuple):
    up: DecodeTile
    down: DecodeTile

    @classmethod
    def unpack(cls, config: Config) -> "DecodeConfig | None":
        """Return None for a config of the engine's own kernel."""
        if config.block_m:
            return None
        values = dict(config.extra)
        tiles = ([values[f"{name}.{key}"] for key in DecodeTile._fields] for name in cls._fields)
        return cls(*map(DecodeTile._make, tiles))

    def pack(self) -> Config:
        """Return it as a `Config`, which the benchmarker and the selector work with."""
        tiles = self.settings().items()
        return Config.from_settings({f"{n}.{k}": v for n, tile in tiles for k, v in tile.items()})

    def settings(self) -> dict[str, dict[str, int]]:
        return {name: tile._asdict() for name, tile in self._asdict().items()}

    def __str__(self) -> str:
        return f"up {self.up}, down {self.down}"


def why_unsupported(shape: Shape) -> str | None:
    if shape.weight_bits != 16 and shape.dtype != "fp8_w8a8":
        return f"it does not take {shape.dtype} weights"
    if not shape.gated or shape.activation not in ("silu", "gelu", "gelu_tanh") or shape.clamped:
        return "it takes only gated SiLU and GELU, without a clamp"
    return "it does not take experts with a bias" if shape.bias else None


def layer_of(shape: Shape) -> dict[str, int | str]:
    """Return the layer as the plugin describes it."""
    scales = "channel" if shape.per_channel else "tensor"
    scales = "{}x{}".format(*shape.block_shape) if shape.block_shape else scales
    return {
        "experts": shape.experts,
        "routed_experts": shape.routed_experts,
        "top_k": shape.top_k,
        "hidden": shape.hidden,
        "intermediate": shape.intermediate,
        "activation": shape.activation,
        "inputs": "float16" if shape.dtype == "float16" or shape.float16_inputs else "bfloat16",
        "weights": "unquantized" if shape.weight_bits == 16 else f"fp8 by {scales}",
    }
