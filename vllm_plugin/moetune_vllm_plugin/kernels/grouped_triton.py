"""The MoE layer for any token count, with the tokens grouped by expert.

    clear          zeroes the experts' counters, so that no call depends on an earlier one
    route          quantises each token, and appends it to its experts' lists
    project_up     gathers a tile of one expert's tokens, multiplies, gates and quantises
    project_down   multiplies that by the expert's second matrix
    total          sums each token's outputs in a fixed order

vLLM also writes the ungated activations to memory, and launches a kernel for each step between
the products. On Hopper each launch here starts while the one before it still runs.
"""

import math
from typing import Any

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from .grouped_projections import project_down, project_up
from .grouped_routing import SPACING, SUMMED, clear, route, total
from .kernel import Parameters, next_power_of_two
from .tensors import Form, Tensors

FUNCTIONS = (clear, route, project_up, project_down, total)
_GROUP = 128  # With weights in blocks, this many inputs share a scale.


def launch(form: Form, given: Tensors, parameters: Parameters) -> torch.Tensor:
    layer = form.layer
    counts = given.ids.new_empty(layer.experts * SPACING.value, dtype=torch.int32)
    sorted_rows = counts.new_empty(given.ids.numel())
    inner = _up(form, given, parameters, counts, sorted_rows)
    parts = _down(form, given, parameters, counts, *inner)
    outputs = given.inputs.new_empty(given.inputs.shape)
    total[outputs.shape[0] * -(-layer.hidden // SUMMED.value),](
        *(parts, sorted_rows, given.shares, outputs),
        *(layer.hidden, layer.top_k, parts.shape[1], form.has_pdl),
        **form.launch_early,
    )
    return outputs


def _up(
    form: Form, given: Tensors, chosen: Parameters, counts: torch.Tensor, sorted_rows: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return each pair's gated activations in the order of the experts, and their scales."""
    layer, weights, run, pairs = form.layer, given.up, form.layout.run, given.ids.numel()
    tiles, tile = _tile(form, weights, chosen, "up", pairs)
    hidden, width, parts = layer.hidden, layer.intermediate, -(-layer.intermediate // tile["ROWS"])
    group, depth = next_power_of_two(hidden), tile["DEPTH"]
    if hidden > tile["BLOCK_COLUMNS"]:  # A deeper step is unrolled into those of one scale.
        group, tile["DEPTH"] = _GROUP, min(depth, tile["BLOCK_COLUMNS"] * form.equal_scales)
    groups, largest = -(-hidden // group), torch.finfo(weights.dtype).max
    inputs, input_scales, inner_scales = given.inputs, None, None
    if given.up_scales is not None:
        inputs = weights.new_empty(inputs.shape)
        input_scales = given.up_scales.new_empty(inputs.shape[0], groups)
        inner_scales = given.up_scales.new_empty(pairs, parts)
    # One expert may get every pair, since a token may name it several times.
    lists = _scratch(given, torch.int32, layer.experts, pairs)
    clear[1,](counts, layer.experts, form.has_pdl)
    route[inputs.shape[0],](
        *(given.inputs, inputs, input_scales, given.ids, given.expert_map, counts, lists),
        *(sorted_rows, pairs, hidden, layer.top_k, next_power_of_two(layer.top_k)),
        *(layer.routed_experts, group, next_power_of_two(groups), largest),
        *(tile["BLOCK_COLUMNS"], form.has_pdl),
        **form.launch_early,
    )
    halves, stride = 1 if run else 2, weights.stride(1)
    # One product takes the gate and the value, unless they have scales of their own in each step.
    # Swapped, Triton would pass two halves through registers.
    together = 1 if hidden > tile["BLOCK_COLUMNS"] or tile["SWAP"] else halves
    described = TensorDescriptor(
        weights,
        [layer.experts, halves, 2 * width // halves, hidden],
        [weights.stride(0), 2 * width // halves * stride, stride, 1],
        [1, together, 2 * tile["ROWS"] // halves, tile["DEPTH"]],
    )
    inner = weights.new_empty(pairs, parts * tile["ROWS"])
    project_up[tiles * parts,](
        *(inputs, input_scales, described, given.up_scales, counts, lists, sorted_rows, inner),
        *(inner_scales, pairs, layer.activation, form.limit, int(not form.layout.gate_first)),
        *(run or tile["ROWS"], layer.top_k, group, largest, depth // tile["DEPTH"]),
        **tile,
    )
    return inner, inner_scales


def _down(
    form: Form,
    given: Tensors,
    chosen: Parameters,
    counts: torch.Tensor,
    inner: torch.Tensor,
    inner_scales: torch.Tensor | None,
) -> torch.Tensor:
    """Return each pair's outputs, in the same order."""
    pairs, span, group = given.ids.numel(), chosen["down.span"], chosen["up.rows"]
    tiles, tile = _tile(form, given.down, chosen, "down", pairs)
    if inner_scales is not None:
        tile["DEPTH"] = min(tile["DEPTH"], group, next_power_of_two(max(tile["BLOCK_COLUMNS"], 32)))
    rows, depth, blocks = tile["ROWS"], tile["DEPTH"], -(-form.layer.hidden // tile["ROWS"])
    parts = _scratch(given, given.inputs.dtype, pairs, blocks * rows)
    holds = bool(chosen["down.holds"]) and form.layer.intermediate <= 4 * depth
    project_down[tiles * -(-blocks // span),](
        *(TensorDescriptor.from_tensor(inner, [tile["TOKENS"], depth]), inner_scales),
        *(TensorDescriptor.from_tensor(given.down, [1, rows, depth]), given.down_scales),
        *(counts, parts, span, 0 if inner_scales is None else group, holds),
        **tile,
    )
    return parts


def _scratch(given: Tensors, dtype: torch.dtype, *size: int) -> torch.Tensor:
    """Return a large buffer. Its content may be lost once a launch writes to the next."""
    lent = given.borrow(math.prod(size) * dtype.itemsize)
    return given.ids.new_empty(size, dtype=dtype) if lent is None else lent.view(dtype).view(size)


def _tile(
    form: Form, weights: torch.Tensor, chosen: Parameters, side: str, pairs: int
) -> tuple[int, dict[str, Any]]:
    """Return the most tiles that any routing gives, and a projection's constants."""
    layer, block, tokens = form.layer, form.block(weights), chosen[f"{side}.tokens"]
    return min(pairs, layer.experts + pairs // tokens), {
        "HIDDEN": layer.hidden,
        "WIDTH": layer.intermediate,
        "EXPERTS": layer.experts,
        "BLOCK_ROWS": block[0],
        "BLOCK_COLUMNS": block[1],
        "TOKENS": tokens,
        "ROWS": chosen[f"{side}.rows"],
        "DEPTH": chosen[f"{side}.depth"],
        "SWAP": tokens < 64,  # The weights then take the tensor core's 64 rows.
        "PDL": form.has_pdl,
        "num_warps": chosen[f"{side}.warps"],
        "num_stages": chosen[f"{side}.stages"],
    } | form.launch_early
