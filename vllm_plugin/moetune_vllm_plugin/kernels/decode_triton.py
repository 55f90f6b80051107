"""The MoE layer for a few tokens, in two launches, with no sort and no quantising of the inputs.

Each sum has a fixed order, so every run gives the same bits. Tokens are each grid's first axis, so
that those which share an expert read its rows at the same time, and all but one find them in L2.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from .kernel import Parameters, next_power_of_two
from .shared_triton import gated, local_experts
from .tensors import Form, Tensors


@triton.jit  # type: ignore[untyped-decorator]
def _load(pointers: tl.tensor, mask: tl.tensor, IS_WHOLE: tl.constexpr) -> tl.tensor:
    values = tl.load(pointers) if IS_WHOLE else tl.load(pointers, mask, 0.0)
    return values.to(tl.float32)


@triton.jit  # type: ignore[untyped-decorator]
def project_up(
    inputs: tl.tensor,
    inner: tl.tensor,
    ids: tl.tensor,
    expert_map: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    GATE_FIRST: tl.constexpr,
    RUN: tl.constexpr,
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
    expert = local_experts(tl.load(ids + pair), expert_map, ROUTED)
    if expert < 0:
        return
    IS_WHOLE: tl.constexpr = HIDDEN % COLUMNS == 0
    ACROSS: tl.constexpr = (HIDDEN + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    if scales is not None:
        scales += expert * ((2 * WIDTH + BLOCK_ROWS - 1) // BLOCK_ROWS * ACROSS)
    # The gate's rows and the value's lie this far from `held`. A tile never spans two runs.
    GATE: tl.constexpr = 0 if GATE_FIRST else RUN
    VALUE: tl.constexpr = RUN - GATE
    held = first
    if RUN < WIDTH:
        held += first // RUN * RUN
    rows = held + tl.arange(0, ROWS)
    weights += expert * EXPERT_STRIDE + rows[:, None] * ROW_STRIDE
    gates, values = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in tl.static_range(0, HIDDEN, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        within = columns < HIDDEN
        for_gates = _load(inputs + pair // TOP_K * HIDDEN + columns, within, IS_WHOLE)
        for_values = for_gates
        if ACROSS > 1:  # The rows share their scales, so scaling the inputs is cheaper.
            blocks = scales + columns // BLOCK_COLUMNS
            for_gates *= _load(blocks + (GATE + held) // BLOCK_ROWS * ACROSS, within, IS_WHOLE)
            for_values *= _load(blocks + (VALUE + held) // BLOCK_ROWS * ACROSS, within, IS_WHOLE)
        gates += for_gates * _load(weights + GATE * ROW_STRIDE + columns, within, IS_WHOLE)
        values += for_values * _load(weights + VALUE * ROW_STRIDE + columns, within, IS_WHOLE)
    gate, value = tl.sum(gates, 1), tl.sum(values, 1)
    if scales is not None and ACROSS == 1:
        gate *= tl.load(scales + (GATE + rows) // BLOCK_ROWS)
        value *= tl.load(scales + (VALUE + rows) // BLOCK_ROWS)
    activated = gated(gate, value, ACTIVATION, LIMIT).to(inner.dtype.element_ty)
    tl.store(inner + pair * WIDTH + first + tl.arange(0, ROWS), activated)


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
    experts = local_experts(tl.load(ids + pairs, slots < TOP_K, -1), expert_map, ROUTED)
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


FUNCTIONS = (project_up, project_down)


def launch(form: Form, given: Tensors, parameters: Parameters) -> torch.Tensor:
    layer, inputs, tokens = form.layer, given.inputs, len(given.inputs)
    inner = inputs.new_empty(tokens * layer.top_k, layer.intermediate)
    outputs = inputs.new_empty(inputs.shape)

    def arguments(side: str, weights: torch.Tensor, scales: torch.Tensor | None) -> dict[str, Any]:
        block = form.block(weights)
        return {
            "ids": given.ids,
            "expert_map": given.expert_map,
            "weights": weights,
            "scales": scales,
            "HIDDEN": layer.hidden,
            "WIDTH": layer.intermediate,
            "TOP_K": layer.top_k,
            "ROUTED": layer.routed_experts,
            "EXPERT_STRIDE": weights.stride(0),
            "ROW_STRIDE": weights.stride(1),
            "BLOCK_ROWS": block[0],
            "BLOCK_COLUMNS": block[1],
            "ROWS": parameters[f"{side}.rows"],
            "COLUMNS": parameters[f"{side}.columns"],
            "PDL": form.has_pdl,
            "num_warps": parameters[f"{side}.warps"],
            "num_stages": 1,
        }

    project_up[len(inner), layer.intermediate // parameters["up.rows"]](
        *(inputs, inner),
        ACTIVATION=layer.activation,
        LIMIT=form.limit,
        GATE_FIRST=form.layout.gate_first,
        RUN=form.layout.run or layer.intermediate,
        **arguments("up", given.up, given.up_scales),
    )
    project_down[tokens, layer.hidden // parameters["down.rows"]](
        *(inner, outputs),
        shares=given.shares,
        SLOTS=next_power_of_two(layer.top_k),
        **arguments("down", given.down, given.down_scales),
        **form.launch_early,
    )
    return outputs
