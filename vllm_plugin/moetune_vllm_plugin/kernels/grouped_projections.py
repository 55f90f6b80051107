"""The grouped kernel's two matrix products. Each program takes a tile of one expert's tokens.

Weights come through tensor descriptors, which give zeros beyond an expert's edges. Triton uses
the tensor memory accelerator for them where there is one, and plain loads elsewhere.
"""

import triton
import triton.language as tl

from .grouped_routing import find_tile, in_fp8
from .shared_triton import gated

_LEAST_UNIT = tl.constexpr(1e-25)  # No sum overflows in it, and a smaller scale is as good as 0.


@triton.jit  # type: ignore[untyped-decorator]
def _by_token(vector: tl.tensor, SWAP: tl.constexpr) -> tl.tensor:
    """Lay a vector along a product's axis of tokens. With `not SWAP`, along that of rows."""
    return tl.expand_dims(vector, 0 if SWAP else 1)


@triton.jit  # type: ignore[untyped-decorator]
def _product(
    tokens: tl.tensor, weights: tl.tensor, sums: tl.tensor, SWAP: tl.constexpr
) -> tl.tensor:
    return tl.dot(weights, tokens.T, sums) if SWAP else tl.dot(tokens, weights.T, sums)


@triton.jit  # type: ignore[untyped-decorator]
def _add(
    total: tl.tuple,
    tokens: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    SWAP: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tuple:
    """Add a scaled product to a total, which is a pair of sums and the unit that they are in."""
    sums, unit = total
    if scale is None:
        sums = _product(tokens, weights, sums, SWAP)
    elif sums.numel >= 128 * 128 and scale.numel == unit.numel:
        # The registers cannot hold so large a product beside the sums, so those change their unit.
        scale = tl.where(tl.abs(scale) < _LEAST_UNIT, _LEAST_UNIT, scale)
        sums, unit = _product(tokens, weights, sums * (unit / scale), SWAP), scale
    elif PTX:  # This adds at once. LLVM would first compute the next product, in more registers.
        parts = [_product(tokens, weights, tl.zeros_like(sums), SWAP), scale, sums]
        code: tl.constexpr = "fma.rn.f32 $0, $1, $2, $3;"
        sums = tl.inline_asm_elementwise(code, "=f,f,f,f", parts, tl.float32, False, 1)
    else:
        sums += _product(tokens, weights, tl.zeros_like(sums), SWAP) * scale
    return sums, unit


@triton.jit  # type: ignore[untyped-decorator]
def _no_total(TOKENS: tl.constexpr, ROWS: tl.constexpr, SWAP: tl.constexpr) -> tl.tuple:
    sums = tl.zeros([ROWS if SWAP else TOKENS, TOKENS if SWAP else ROWS], tl.float32)
    return sums, _by_token(tl.full([TOKENS], 1, tl.float32), SWAP)


@triton.jit  # type: ignore[untyped-decorator]
def _rows(
    first: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr, END: tl.constexpr, SWAP: tl.constexpr
) -> tl.tensor:
    """Return the rows whose scales a tile needs: only the first, if all lie in one block."""
    if BLOCK % ROWS != 0:
        first = _by_token(first + tl.arange(0, ROWS), not SWAP)
    return first if END % ROWS == 0 else tl.minimum(first, END - 1)


@triton.jit(do_not_specialize=["capacity"])  # type: ignore[untyped-decorator]
def project_up(  # noqa: C901  (All branches but one are taken at compile time.)
    inputs: tl.tensor,
    input_scales: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    counts: tl.tensor,
    lists: tl.tensor,
    sorted_rows: tl.tensor,
    inner: tl.tensor,
    inner_scales: tl.tensor,
    capacity: tl.tensor,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    GATE: tl.constexpr,
    RUN: tl.constexpr,
    TOP_K: tl.constexpr,
    GROUP: tl.constexpr,
    LARGEST: tl.constexpr,
    UNROLL: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    SWAP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Compute ROWS of a tile's gated activations, and store them in the order of the experts."""
    PARTS: tl.constexpr = (WIDTH + ROWS - 1) // ROWS
    ACROSS: tl.constexpr = (HIDDEN + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    IS_JOINED: tl.constexpr = weights.block_shape[1] * weights.block_shape[2] > ROWS
    tile, part = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS
    if PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    expert, size, first, row = find_tile(counts, tile, EXPERTS, TOKENS)
    if size == 0:
        return
    places, columns = tl.arange(0, TOKENS), tl.arange(0, DEPTH)[None, :]
    is_real = places < size
    pairs = tl.load(lists + expert.to(tl.int64) * capacity + first + places, is_real, 0)
    inputs += (pairs // TOP_K).to(tl.int64)[:, None] * HIDDEN + columns
    if scales is not None:
        input_scales += pairs // TOP_K * ((HIDDEN + GROUP - 1) // GROUP)
        scales += expert * ((2 * WIDTH + BLOCK_ROWS - 1) // BLOCK_ROWS * ACROSS)
        held = _rows(part * ROWS, ROWS, BLOCK_ROWS if WIDTH % ROWS == 0 else 1, WIDTH, SWAP)
        gate_scales = scales + (held + GATE * WIDTH) // BLOCK_ROWS * ACROSS
        value_scales = scales + (held + (1 - GATE) * WIDTH) // BLOCK_ROWS * ACROSS
    if ACROSS > 1:  # Each step's scales are loaded a step ahead.
        of_input, of_gate = tl.load(input_scales), tl.load(gate_scales)
        of_value = tl.load(value_scales)
    gates, values = _no_total(TOKENS, ROWS, SWAP), _no_total(TOKENS, ROWS, SWAP)
    both = _no_total(TOKENS, 2 * ROWS, SWAP)[0]
    for outer in range(0, HIDDEN, DEPTH * UNROLL):
        for within in tl.static_range(UNROLL):
            start, mask = outer + within * DEPTH, is_real[:, None]
            if HIDDEN % (DEPTH * UNROLL) != 0:
                mask &= start + columns < HIDDEN
            tokens = tl.load(inputs + start, mask, 0.0)
            if IS_JOINED:
                block = weights.load([expert, 0, part * weights.block_shape[2], start])
                both = _product(tokens, block.reshape(2 * ROWS, DEPTH), both, SWAP)
            else:
                one = weights.load([expert, GATE, part * ROWS, start]).reshape(ROWS, DEPTH)
                other = weights.load([expert, 1 - GATE, part * ROWS, start]).reshape(ROWS, DEPTH)
                for_gate, for_value = None, None
                if ACROSS > 1:
                    for_gate = _by_token(of_input, SWAP) * of_gate
                    for_value = _by_token(of_input, SWAP) * of_value
                    ahead = tl.minimum(start + DEPTH, HIDDEN - 1).to(tl.uint32)
                    of_input = tl.load(input_scales + ahead // GROUP)
                    of_gate = tl.load(gate_scales + ahead // BLOCK_COLUMNS)
                    of_value = tl.load(value_scales + ahead // BLOCK_COLUMNS)
                gates = _add(gates, tokens, one, for_gate, SWAP, PDL)
                values = _add(values, tokens, other, for_value, SWAP, PDL)
    gate, value = gates[0] * gates[1], values[0] * values[1]
    if IS_JOINED:
        runs = (both.T if SWAP else both).reshape(TOKENS, ROWS // RUN, 2, RUN)
        halves = runs.permute(0, 1, 3, 2).reshape(TOKENS, ROWS, 2).split()
        gate = halves[GATE].T if SWAP else halves[GATE]
        value = halves[1 - GATE].T if SWAP else halves[1 - GATE]
    if scales is not None and ACROSS == 1:
        of_input = _by_token(tl.load(input_scales), SWAP)
        gate *= of_input * tl.load(gate_scales)
        value *= of_input * tl.load(value_scales)
    result, places = gated(gate, value, ACTIVATION, LIMIT), row + places
    tl.store(sorted_rows + pairs, places, is_real & (part == 0))
    if scales is not None:
        FP8: tl.constexpr = inner.dtype.element_ty
        result, scale = in_fp8(result, 0 if SWAP else 1, FP8, LARGEST, ROWS > BLOCK_COLUMNS)
        tl.store(inner_scales + places * PARTS + part, scale, is_real)
    inner += _by_token(places.to(tl.int64) * PARTS + part, SWAP) * ROWS
    inner += _by_token(tl.arange(0, ROWS), not SWAP)
    tl.store(inner, result.to(inner.dtype.element_ty), _by_token(is_real, SWAP))


@triton.jit(do_not_specialize=["span"])  # type: ignore[untyped-decorator]
def project_down(  # noqa: C901
    inner: tl.tensor,
    inner_scales: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    counts: tl.tensor,
    parts: tl.tensor,
    span: tl.tensor,
    GROUP: tl.constexpr,
    HOLDS: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    SWAP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Compute `span` times ROWS of a tile's outputs, in one pipelined loop."""
    BLOCKS: tl.constexpr = (HIDDEN + ROWS - 1) // ROWS
    STEPS: tl.constexpr = (WIDTH + DEPTH - 1) // DEPTH
    ACROSS: tl.constexpr = (WIDTH + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    chunks = tl.cdiv(BLOCKS, span)
    tile, first = tl.program_id(0) // chunks, tl.program_id(0) % chunks * span
    expert, size, _, row = find_tile(counts, tile, EXPERTS, TOKENS)
    if PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    if size == 0:
        return
    places, is_real = row + tl.arange(0, TOKENS), tl.arange(0, TOKENS) < size
    if scales is not None:
        scales += expert * ((HIDDEN + BLOCK_ROWS - 1) // BLOCK_ROWS * ACROSS)
        inner_scales += tl.where(is_real, places, row) * ((WIDTH + GROUP - 1) // GROUP)
    if HOLDS:
        held: tl.tuple = ()
        for step in tl.static_range(STEPS):
            held += (_activations(inner, inner_scales, row, step * DEPTH, GROUP),)
    for block in tl.range(first, tl.minimum(first + span, BLOCKS), flatten=not HOLDS):
        total, rows = _no_total(TOKENS, ROWS, SWAP), block * ROWS
        own = None
        if scales is not None:
            own = scales + _rows(rows, ROWS, BLOCK_ROWS, HIDDEN, SWAP) // BLOCK_ROWS * ACROSS
        if not HOLDS:
            for step in range(STEPS):
                tokens = _activations(inner, inner_scales, row, step * DEPTH, GROUP)
                matrix = weights.load([expert, rows, step * DEPTH]).reshape(ROWS, DEPTH)
                at = step * DEPTH // BLOCK_COLUMNS
                total = _step(total, tokens, matrix, own, at, ACROSS, SWAP)
        else:
            for step in tl.static_range(STEPS):
                matrix = weights.load([expert, rows, step * DEPTH]).reshape(ROWS, DEPTH)
                at = step * DEPTH // BLOCK_COLUMNS
                total = _step(total, held[step], matrix, own, at, ACROSS, SWAP)
        sums = total[0] * total[1]
        if scales is not None and ACROSS == 1:
            sums *= tl.load(own)
        result = sums.T if SWAP else sums
        cells = (places.to(tl.int64)[:, None] * BLOCKS + block) * ROWS + tl.arange(0, ROWS)
        tl.store(parts + cells, result.to(parts.dtype.element_ty), is_real[:, None])


@triton.jit  # type: ignore[untyped-decorator]
def _activations(
    inner: tl.tensor, scales: tl.tensor, row: tl.tensor, column: tl.tensor, GROUP: tl.constexpr
) -> tl.tensor:
    scale = 1.0 if scales is None else tl.load(scales + column // GROUP)
    return inner.load([row, column]), scale


@triton.jit  # type: ignore[untyped-decorator]
def _step(
    total: tl.tuple,
    activations: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    block: tl.tensor,
    ACROSS: tl.constexpr,
    SWAP: tl.constexpr,
) -> tl.tuple:
    factor = None if scales is None else _by_token(activations[1], SWAP)
    if ACROSS > 1:
        factor = factor * tl.load(scales + block)
    return _add(total, activations[0], weights, factor, SWAP, False)
