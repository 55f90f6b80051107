"""The shapes that the GPU benchmarks run on."""

from dataclasses import replace

from moetune._kernel.shape import Shape


def _shape(experts: int, width: int, hidden: int, top_k: int, ranks: int = 1) -> Shape:
    return Shape(experts=experts, intermediate=width, hidden=hidden, top_k=top_k, ranks=ranks)


def _fp8(shape: Shape, block: int) -> Shape:
    return replace(shape, dtype="fp8_w8a8", block_shape=(block, block))


SHAPES = {
    "qwen3": _shape(128, 768, 2048, 8),
    "qwen3-tp2": _shape(128, 384, 2048, 8, 2),
    "qwen3-tp4": _shape(128, 192, 2048, 8, 4),
    "qwen3-fp8": _fp8(_shape(128, 768, 2048, 8), 128),
    "qwen3-fp8-tp4": _fp8(_shape(128, 192, 2048, 8, 4), 64),
    "qwen3-fp8-tp8": _fp8(_shape(128, 96, 2048, 8, 8), 32),
    "kimi-vl": _shape(16, 1408, 2048, 6),
    "mixtral-tp2": _shape(8, 7168, 4096, 2, 2),
    "glm-air-fp8-tp4": replace(_shape(128, 352, 4096, 8, 4), dtype="fp8_w8a8", per_channel=True),
    "deepseek-fp8-tp8": _fp8(_shape(256, 256, 7168, 8, 8), 128),
    "qwen3-235b-fp8-tp4": _fp8(_shape(128, 384, 4096, 8, 4), 128),
    "qwen3-ep4": replace(_shape(32, 768, 2048, 8, 4), remote_experts=96),
}
# As a user's expert counts would give them: popularity falls as rank to this power.
ALONE = "qwen3-skew-1.5-alone"  # with --routing skewed
SKEWS = {"qwen3-skew-1": 1.0, "qwen3-skew-1.5": 1.5, ALONE: 1.5}
SHAPES |= dict.fromkeys(SKEWS, SHAPES["qwen3"])
SERVERS = {
    "qwen3": SHAPES["qwen3"],
    "qwen3-next-tp4": _shape(512, 128, 2048, 10, 4),
    "qwen3-235b-fp8-tp8": _fp8(_shape(128, 192, 4096, 8, 8), 64),
    "qwen3.5-35b-fp8": _fp8(_shape(256, 512, 2048, 8), 128),
    "glm-air-fp8-tp4": replace(SHAPES["glm-air-fp8-tp4"], quant_method="compressed-tensors"),
    "deepseek-fp8-tp8": SHAPES["deepseek-fp8-tp8"],
    "minimax-fp8-tp4": _fp8(_shape(256, 384, 3072, 8, 4), 128),
}
SGLANG_SHAPES = {
    "kimi-vl": SHAPES["kimi-vl"],
    "kimi-vl-ep4": replace(SHAPES["kimi-vl"], remote_experts=48, ranks=4),
    "qwen3-vl": SHAPES["qwen3"],
    "qwen3-vl-ep4": replace(SHAPES["qwen3"], experts=32, remote_experts=96, ranks=4),
}


def expert_counts(name: str) -> tuple[int, ...] | None:
    ranks = range(1, SHAPES["qwen3"].routed_experts + 1)
    return tuple(round(1e6 / rank ** SKEWS[name]) for rank in ranks) if name in SKEWS else None
