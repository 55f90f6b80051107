"""The configs of vLLM's four fused-MoE LoRA kernels. Imports only the standard library."""

from typing import NamedTuple

from moetune._kernel.config import Config

KERNELS = ("w13_shrink", "w13_expand", "w2_shrink", "w2_expand")
NAIVE = "naive_block_assignment"


class Adapters(NamedTuple):
    """A server's --max-loras and --max-lora-rank."""

    max_loras: int
    rank: int

    def __str__(self) -> str:
        return f"--max-loras {self.max_loras} --max-lora-rank {self.rank}"


class Tile(NamedTuple):
    """One LoRA kernel's settings, named as in vLLM's files."""

    block_n: int
    block_k: int
    group_size_m: int
    num_warps: int
    num_stages: int
    split_k: int = 1


class LoraConfig(NamedTuple):
    block_m: int  # Tokens are sorted once, so all kernels must agree on it.
    tiles: tuple[Tile, Tile, Tile, Tile]  # in the order of KERNELS
    naive: bool | None = None  # whether to skip the sort. Only the plugin reads it.

    @classmethod
    def unpack(cls, config: Config) -> "LoraConfig":
        values = dict(config.extra)
        a, b, c, d = (Tile(*(values[f"{name}.{key}"] for key in Tile._fields)) for name in KERNELS)
        return cls(config.block_m, (a, b, c, d), bool(values[NAIVE]) if NAIVE in values else None)

    def pack(self) -> Config:
        """Return it as a `Config`, which the benchmarker and `select` work with."""
        values = {
            f"{name}.{key}": value
            for name, tile in zip(KERNELS, self.tiles, strict=True)
            for key, value in tile._asdict().items()
        }
        return Config.from_settings({"BLOCK_SIZE_M": self.block_m} | values | self._flag())

    def entry(self, kernel: str) -> dict[str, int]:
        """Return the entry of one kernel's file. Only the first kernel's decides on the sort."""
        settings = {"block_m": self.block_m, **self.tiles[KERNELS.index(kernel)]._asdict()}
        return settings | self._flag() if kernel == KERNELS[0] else settings

    def _flag(self) -> dict[str, int]:
        return {} if self.naive is None else {NAIVE: self.naive}
