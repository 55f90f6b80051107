"""Triton functions that all kernels use."""

import triton
import triton.language as tl


@triton.jit  # type: ignore[untyped-decorator]
def local_experts(ids: tl.tensor, expert_map: tl.tensor, ROUTED: tl.constexpr) -> tl.tensor:
    """Return this rank's index of each expert, or -1 for padding and for other ranks' experts."""
    ids = ids.to(tl.int64)
    is_real = (ids >= 0) & (ids < ROUTED)
    if expert_map is not None:
        ids = tl.load(expert_map + ids, is_real, -1).to(tl.int64)
    return tl.where(is_real, ids, -1)


@triton.jit  # type: ignore[untyped-decorator]
def gated(
    gate: tl.tensor, value: tl.tensor, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr
) -> tl.tensor:
    if LIMIT is not None:  # Comparing keeps a NaN, which `minimum` would drop.
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        value = tl.where(value > LIMIT, LIMIT, tl.where(value < -LIMIT, -LIMIT, value))
    if ACTIVATION == "silu":
        passed = tl.sigmoid(gate)
    elif ACTIVATION == "gelu":
        passed = 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
    else:  # gelu_tanh, since (1 + tanh(x)) / 2 is sigmoid(2x)
        passed = tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    return gate * passed * value
