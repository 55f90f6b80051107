"""The grouped kernel's launches that sort tokens by expert, and that sum each token's outputs.

A pair is a token with one of its experts. Its place in that expert's list varies from run to run,
but no sum depends on it, so every run gives the same bits.
"""

import triton
import triton.language as tl

from .shared_triton import local_experts

SPACING = tl.constexpr(8)  # Counters that share a sector of L2 would queue for it.
SUMMED = tl.constexpr(1024)  # by a program of `total`: 16 bytes for each thread
_SMALLER = tl.constexpr(416 / 448)  # fp8's two largest values


@triton.jit  # type: ignore[untyped-decorator]
def clear(counts: tl.tensor, EXPERTS: tl.constexpr, PDL: tl.constexpr) -> None:
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    tl.store(counts + experts * SPACING, 0, experts < EXPERTS)


@triton.jit(do_not_specialize=["capacity"])  # type: ignore[untyped-decorator]
def route(
    inputs: tl.tensor,
    quantised: tl.tensor,
    scales: tl.tensor,
    ids: tl.tensor,
    expert_map: tl.tensor,
    counts: tl.tensor,
    lists: tl.tensor,
    sorted_rows: tl.tensor,
    capacity: tl.tensor,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    SLOTS: tl.constexpr,
    ROUTED: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    LARGEST: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Append a token to its experts' lists, and quantise it if the weights are."""
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()
    token, slots = tl.program_id(0), tl.arange(0, SLOTS)
    pairs, groups = token * TOP_K + slots, tl.arange(0, GROUPS)
    experts = local_experts(tl.load(ids + pairs, slots < TOP_K, -1), expert_map, ROUTED)
    start, at = token.to(tl.int64) * HIDDEN, groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    if scales is not None:
        values = tl.load(inputs + start + at, at < HIDDEN, 0.0).to(tl.float32)
    if PDL:
        tl.extra.cuda.gdc_wait()
    places = tl.atomic_add(counts + experts * SPACING, 1, experts >= 0, sem="relaxed")
    if scales is not None:
        ACROSS: tl.constexpr = (HIDDEN + GROUP - 1) // GROUP
        FP8: tl.constexpr = quantised.dtype.element_ty
        values, scale = in_fp8(values, 1, FP8, LARGEST, min(GROUP, HIDDEN) > BLOCK_COLUMNS)
        tl.store(quantised + start + at, values, at < HIDDEN)
        tl.store(scales + token * ACROSS + groups, scale, groups < ACROSS)
    tl.store(sorted_rows + pairs, -1, slots < TOP_K)
    tl.store(lists + experts * capacity + places, pairs, experts >= 0)


@triton.jit  # type: ignore[untyped-decorator]
def in_fp8(
    values: tl.tensor,
    AXIS: tl.constexpr,
    FP8: tl.constexpr,
    LARGEST: tl.constexpr,
    IS_COARSE: tl.constexpr,
) -> tl.tensor:
    """Return the values quantised, and one scale for all that lie along an axis."""
    scales = tl.max(tl.abs(values), AXIS) * (1 / LARGEST) + 1e-30  # `maximum` would drop a NaN.
    values *= tl.expand_dims(1 / scales, AXIS)
    if IS_COARSE:  # vLLM would round in smaller groups. The better of two scales is as exact.
        first = values.to(FP8).to(tl.float32) - values
        second = (values * _SMALLER).to(FP8).to(tl.float32) * (1 / _SMALLER) - values
        factors = tl.where(tl.sum(second * second - first * first, AXIS) < 0, _SMALLER, 1.0)
        values, scales = values * tl.expand_dims(factors, AXIS), scales / factors
    return values.to(FP8), scales


@triton.jit  # type: ignore[untyped-decorator]
def find_tile(
    counts: tl.tensor, tile: tl.tensor, EXPERTS: tl.constexpr, TOKENS: tl.constexpr
) -> tl.tensor:
    """Return a tile's expert, its size, and its start in that expert's list and among all pairs."""
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    sizes = tl.load(counts + experts * SPACING, experts < EXPERTS, 0)
    tiles = (sizes + TOKENS - 1) // TOKENS
    firsts = (tile - tl.cumsum(tiles, 0) + tiles) * TOKENS
    is_own = (firsts >= 0) & (firsts < sizes)
    both = tl.sum(tl.where(is_own, experts << 16 | tl.minimum(sizes - firsts, TOKENS), 0), 0)
    row = tl.sum(tl.minimum(tl.maximum(firsts, 0), sizes), 0)
    return both >> 16, both & 0xFFFF, tl.sum(tl.where(is_own, firsts, 0), 0), row


@triton.jit  # type: ignore[untyped-decorator]
def total(
    parts: tl.tensor,
    sorted_rows: tl.tensor,
    shares: tl.tensor,
    outputs: tl.tensor,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    STRIDE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Compute part of a token's output, as the weighted sum over its experts."""
    CHUNKS: tl.constexpr = (HIDDEN + SUMMED - 1) // SUMMED
    token = tl.program_id(0) // CHUNKS
    columns = tl.program_id(0) % CHUNKS * SUMMED + tl.arange(0, SUMMED)
    pairs: tl.tuple = ()
    for slot in tl.static_range(TOP_K):
        pair = token * TOP_K + slot
        pairs += ((tl.load(sorted_rows + pair), tl.load(shares + pair).to(tl.float32)),)
    if PDL:
        tl.extra.cuda.gdc_wait()
    sums = tl.zeros([SUMMED], tl.float32)
    for slot in tl.static_range(TOP_K):
        row, share = pairs[slot]
        part = tl.load(
            parts + row.to(tl.int64) * STRIDE + columns, (row >= 0) & (columns < HIDDEN), 0
        )
        sums += tl.where(row < 0, 0, share) * part.to(tl.float32)
    outputs += token.to(tl.int64) * HIDDEN + columns
    tl.store(outputs, sums.to(outputs.dtype.element_ty), columns < HIDDEN)
