"""The MoE layer for a few tokens, in two launches, with no sort and no quantising of the inputs.

Each sum has a fixed order, so every run gives the same bits. Tokens are each grid's first axis, so
that those which share an expert read its rows at the same time, and all but one find them in L2.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from .decode_files import Tile, Tiles


@triton.jit  # type: ignore[untyped-decorator]
def _local(ids: tl.tensor, expert_map: tl.tensor, ROUTED: tl.constexpr) -> tl.tensor:
    """Return this rank's index of each expert, or -1 for padding and for other ranks' experts."""
    ids = ids.to(tl.int64)
    is_real = (ids >= 0) & (ids < ROUTED)
    if expert_map is not None:
        ids = tl.load(expert_map + ids, is_real, -1).to(tl.int64)
    return tl.where(is_real, ids, -1)


@triton.jit  # type: ignore[untyped-decorator]
def _load(pointers: tl.tensor, mask: tl.tensor, IS_WHOLE: tl.constexpr) -> tl.tensor:
    values = tl.load(pointers) if IS_WHOLE else tl.load(pointers, mask, 0.0)
    return values.to(tl.float32)


@triton.jit  # type: ignore[untyped-decorator]
def _activate(gate: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        passed = tl.sigmoid(gate)
    elif ACTIVATION == "gelu":
        passed = 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
    else:  # gelu_tanh, since (1 + tanh(x)) / 2 is sigmoid(2x)
        passed = tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    return gate * passed


@triton.jit  # type: ignore[untyped-decorator]
def project_up(
    inputs: tl.tensor,
    inner: tl.tensor,
    ids: tl.tensor,
    expert_map: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    ACTIVATION: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    ROUTED: tl.constexpr,
    EXPERT_STRIDE: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Compute ROWS of the gated activations, for one of a token's experts."""
    pair, first = tl.program_id(0), tl.program_id(1) * ROWS
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()
    expert = _local(tl.load(ids + pair), expert_map, ROUTED)
    if expert < 0:
        return
    IS_WHOLE: tl.constexpr = HIDDEN % COLUMNS == 0
    ACROSS: tl.constexpr = (HIDDEN + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    if scales is not None:
        scales += expert * ((2 * WIDTH + BLOCK_ROWS - 1) // BLOCK_ROWS * ACROSS)
    rows = first + tl.arange(0, ROWS)
    weights += expert * EXPERT_STRIDE + rows[:, None] * ROW_STRIDE
    gates, values = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in tl.static_range(0, HIDDEN, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        within = columns < HIDDEN
        for_gates = _load(inputs + pair // TOP_K * HIDDEN + columns, within, IS_WHOLE)
        for_values = for_gates
        if ACROSS > 1:  # The rows share their scales, so scaling the inputs is cheaper.
            blocks = scales + columns // BLOCK_COLUMNS
            for_gates *= _load(blocks + first // BLOCK_ROWS * ACROSS, within, IS_WHOLE)
            for_values *= _load(blocks + (WIDTH + first) // BLOCK_ROWS * ACROSS, within, IS_WHOLE)
        gates += for_gates * _load(weights + columns, within, IS_WHOLE)
        values += for_values * _load(weights + WIDTH * ROW_STRIDE + columns, within, IS_WHOLE)
    gate, value = tl.sum(gates, 1), tl.sum(values, 1)
    if scales is not None and ACROSS == 1:
        gate *= tl.load(scales + rows // BLOCK_ROWS)
        value *= tl.load(scales + (WIDTH + rows) // BLOCK_ROWS)
    activated = _activate(gate, ACTIVATION) * value
    tl.store(inner + pair * WIDTH + rows, activated.to(inner.dtype.element_ty))


@triton.jit  # type: ignore[untyped-decorator]
def project_down(
    inner: tl.tensor,
    outputs: tl.tensor,
    ids: tl.tensor,
    expert_map: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    shares: tl.tensor,
    SLOTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    ROUTED: tl.constexpr,
    EXPERT_STRIDE: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Compute ROWS of a token's output, as the weighted sum over its experts."""
    token, first = tl.program_id(0), tl.program_id(1) * ROWS
    slots = tl.arange(0, SLOTS)[:, None, None]
    pairs = token * TOP_K + slots
    experts = _local(tl.load(ids + pairs, slots < TOP_K, -1), expert_map, ROUTED)
    is_here = experts >= 0
    share = tl.load(shares + pairs, is_here, 0.0).to(tl.float32)
    ACROSS: tl.constexpr = (WIDTH + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    if scales is not None:
        scales += experts * ((HIDDEN + BLOCK_ROWS - 1) // BLOCK_ROWS * ACROSS)
    rows = first + tl.arange(0, ROWS)[None, :, None]
    weights += experts * EXPERT_STRIDE + rows * ROW_STRIDE
    sums = tl.zeros([SLOTS, ROWS, COLUMNS], tl.float32)
    for start in tl.static_range(0, WIDTH, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, None, :]
        within = is_here & (columns < WIDTH)
        tile, factor = tl.load(weights + columns, within, 0.0), share
        if ACROSS > 1:
            blocks = first // BLOCK_ROWS * ACROSS + columns // BLOCK_COLUMNS
            factor = share * tl.load(scales + blocks, within, 0.0)
        if PDL and start == 0:  # Only now, so that weights arrive while `project_up` still runs.
            tl.extra.cuda.gdc_wait()
        sums += tile.to(tl.float32) * (
            factor * _load(inner + pairs * WIDTH + columns, within, False)
        )
    parts = tl.sum(sums, 2, keep_dims=True)
    if scales is not None and ACROSS == 1:
        parts *= tl.load(scales + rows // BLOCK_ROWS, is_here, 0.0)
    total = tl.sum(parts, 0, keep_dims=True)
    tl.store(outputs + token * HIDDEN + rows, total.to(outputs.dtype.element_ty))


KERNELS = (project_up, project_down)


class Projection(NamedTuple):
    weights: torch.Tensor  # experts x rows x columns
    scales: torch.Tensor | None  # one for each block, contiguous
    block: tuple[int, int]  # If it is narrower than the matrix, its rows are a multiple of 16.

    def arguments(self, tile: Tile) -> dict[str, Any]:
        return {
            "weights": self.weights,
            "scales": self.scales,
            "EXPERT_STRIDE": self.weights.stride(0),
            "ROW_STRIDE": self.weights.stride(1),
            "BLOCK_ROWS": self.block[0],
            "BLOCK_COLUMNS": self.block[1],
            "ROWS": tile.rows,
            "COLUMNS": tile.columns,
            "num_warps": tile.warps,
            "num_stages": 1,
        }


class Experts(NamedTuple):
    up: Projection  # The gate's rows come first.
    down: Projection
    activation: str
    expert_map: torch.Tensor | None
    # Programmatic dependent launch, which starts the second kernel early. It needs Hopper or later.
    has_pdl: bool

    @property
    def routed_experts(self) -> int:
        return len(self.up.weights if self.expert_map is None else self.expert_map)

    def __call__(
        self, inputs: torch.Tensor, ids: torch.Tensor, shares: torch.Tensor, tiles: Tiles
    ) -> torch.Tensor:
        (tokens, top_k), (_, hidden, width), (up, down) = ids.shape, self.down.weights.shape, tiles
        inner, outputs = inputs.new_empty(tokens * top_k, width), torch.empty_like(inputs)
        both = {"ids": ids, "expert_map": self.expert_map, "ROUTED": self.routed_experts}
        both |= {"HIDDEN": hidden, "WIDTH": width, "TOP_K": top_k, "PDL": self.has_pdl}
        project_up[tokens * top_k, width // up.rows](
            inputs, inner, ACTIVATION=self.activation, **both, **self.up.arguments(up)
        )
        both |= {"launch_pdl": True} if self.has_pdl else {}  # AMD's Triton has no such option.
        slots = triton.next_power_of_2(top_k)
        project_down[tokens, hidden // down.rows](
            inner, outputs, shares=shares, SLOTS=slots, **both, **self.down.arguments(down)
        )
        return outputs
