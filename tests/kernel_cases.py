"""Seeded random layers and routings for the plugin's kernels, on a CPU or a GPU. Needs no vLLM."""

import random
from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch.nn import functional

from moetune._plugin.kernels import KERNELS
from moetune._plugin.kernels.tensors import Form, Layout, Tensors
from moetune._plugin.layer import BY_CHANNEL, BY_TENSOR, UNQUANTIZED, Layer

SWAPPED, INTERLEAVED = Layout(gate_first=False), Layout(gate_first=False, run=32)
# The weights, their layout, and how many neighbouring scales are equal.
KINDS = {
    "16 bits": (UNQUANTIZED, Layout(), 1),
    "16 bits, swapped": (UNQUANTIZED, SWAPPED, 1),
    "16 bits, interleaved": (UNQUANTIZED, INTERLEAVED, 1),
    "by tensor, swapped": (BY_TENSOR, SWAPPED, 1),
    "by channel": (BY_CHANNEL, Layout(), 1),
    "blocks": ("fp8 by 128x128", Layout(), 1),
    "blocks, swapped": ("fp8 by 128x128", SWAPPED, 1),
    "blocks of 64, cut from 128": ("fp8 by 64x64", Layout(), 2),
    "blocks of 64": ("fp8 by 64x64", Layout(), 1),
    "blocks of 32": ("fp8 by 32x32", Layout(), 1),
}
ROUTINGS = ("random", "padded", "named twice", "one expert", "no local expert", "not finite")
_GUARD = 1024


class Case(NamedTuple):
    form: Form
    given: Tensors
    up: torch.Tensor  # in float32, with the gate's rows first
    down: torch.Tensor

    def routed(self, routing, tokens):
        layer, device = self.form.layer, self.up.device
        inputs = torch.randn(tokens, layer.hidden, device=device).to(getattr(torch, layer.inputs))
        ids = torch.rand(tokens, layer.routed_experts, device=device).topk(layer.top_k).indices
        local = self._local()
        if routing == "padded":
            ids[::3], ids[1::3, 0], inputs[::3] = -1, layer.routed_experts, torch.nan
        elif routing == "named twice":
            ids[::2, -1] = ids[::2, 0]
        elif routing == "one expert":
            ids[:] = local.argmax()
        elif routing == "no local expert":
            ids[:] = local.argmin() if local.min() < 0 else -1
        elif routing == "not finite":
            inputs[::4, 3], inputs[1::4, -1] = torch.nan, torch.inf
        shares = torch.randn(ids.shape, device=device).softmax(1)
        ids = ids.to(torch.int64 if layer.top_k == 3 else torch.int32)
        return self._replace(given=self.given._replace(inputs=inputs, ids=ids, shares=shares))

    def _local(self):
        own = torch.arange(self.form.layer.experts, device=self.up.device)
        return own if self.given.expert_map is None else self.given.expert_map

    def expected(self):
        given, limit = self.given, self.form.limit
        activation = {
            "silu": functional.silu,
            "gelu": functional.gelu,
            "gelu_tanh": lambda gate: functional.gelu(gate, approximate="tanh"),
        }[self.form.layer.activation]
        output = torch.zeros_like(given.inputs, dtype=torch.float32)
        for routed, expert in enumerate(self._local().tolist()):
            tokens, slots = torch.where((given.ids == routed) & (expert >= 0))
            gate, value = (given.inputs[tokens].float() @ self.up[expert].T).chunk(2, 1)
            if limit:
                gate, value = gate.clamp(max=limit), value.clamp(-limit, limit)
            part = activation(gate) * value @ self.down[expert].T
            output.index_add_(0, tokens, given.shares[tokens, slots, None] * part)
        return output

    def error(self, output):
        """Return the worst token's relative error. What should be NaN must not be finite."""
        expected = self.expected()
        if output[expected.isnan().any(1) & self.given.inputs.isnan().any(1)].isfinite().any():
            return float("inf")
        errors = (output - expected).norm(dim=1) / expected.norm(dim=1).clamp_min(1e-9)
        is_clear = self.given.inputs.isfinite().all(1) | (expected == 0).all(1)
        return float(errors.nan_to_num(torch.inf).where(is_clear, 0).max())


def case_of(layer, layout=SWAPPED, repeats=1, device="cpu", capability=0, padding=0):
    def matrix(rows, columns, repeats):
        values = torch.randn(layer.experts, rows, columns, device=device)
        if layer.weights == UNQUANTIZED:
            values = (values / columns**0.5).to(getattr(torch, layer.inputs))
            return values, None, values.float()
        values, block = values.to(torch.float8_e4m3fn), form.block(values)
        blocks = -(-rows // block[0]), -(-columns // block[1])
        scales = (0.25 + 1.5 * torch.rand(layer.experts, *blocks, device=device)) / columns**0.5
        scales = scales[:, :, torch.arange(blocks[1]) // repeats]
        spread = scales.repeat_interleave(block[0], 1).repeat_interleave(block[1], 2)
        return values, scales, values.float() * spread[:, :rows, :columns]

    def in_layout(rows):
        if rows is None or rows.shape[1] == 1:
            return rows
        halves = rows.chunk(2, 1)[:: 1 if layout.gate_first else -1]
        runs = zip(*(each.split(layout.run or each.shape[1], 1) for each in halves), strict=True)
        return torch.cat([run for pair in runs for run in pair], 1)

    def padded(values):
        room = values.new_empty(*values.shape[:2], values.shape[2] + padding)
        room.view(torch.uint8).fill_(255)
        return room[..., : values.shape[2]].copy_(values)

    form = Form(layer, layout, 1.5 if layer.clamped else None, capability, repeats)
    up, up_scales, true_up = matrix(2 * layer.intermediate, layer.hidden, repeats)
    down, down_scales, true_down = matrix(layer.hidden, layer.intermediate, 1)
    expert_map = None
    if layer.routed_experts > layer.experts:
        places = torch.randperm(layer.routed_experts, device=device).int()
        expert_map = places.where(places < layer.experts, -1)
    weights = padded(in_layout(up)), padded(down), in_layout(up_scales), down_scales
    return Case(form, Tensors(None, None, None, expert_map, *weights), true_up, true_down)


def random_case(kind, seed, device="cpu", capability=0):
    rng, (weights, layout, repeats) = random.Random(f"{kind} {seed}"), KINDS[kind]
    torch.manual_seed(rng.getrandbits(32))
    experts = rng.randint(3, 5)
    layer = Layer(
        *(experts, experts * rng.choice((1, 2)), rng.randint(2, 3), 16 * rng.randint(9, 26), 0),
        rng.choice(("silu", "gelu", "gelu_tanh")),
        *(rng.choice(("bfloat16", "float16")), weights, rng.random() < 0.4),
    )
    unit = layer.block[0] if layer.block else layout.run or 16
    layer = layer._replace(intermediate=unit * rng.randint(-(-64 // unit), 384 // unit))
    return case_of(layer, layout, repeats, device, capability, rng.choice((0, 32)))


def candidates(name, layer, tokens):
    """Return each choice that the search tries, beside the likeliest of the other parts."""
    parts = KERNELS[name].space(layer, tokens)
    return [
        {key: value for each in (*(p[0] for p in parts), choice) for key, value in each.items()}
        for part in parts
        for choice in part
    ]


def largest_tiles(layer):
    """Return the last choice for each part, which for the grouped kernel has the largest tiles."""
    parts = KERNELS["grouped"].space(layer, 2**14)
    return {key: value for part in parts for key, value in part[-1].items()}


def with_zero_blocks(case):
    """Give some blocks of the weights a scale of 0, and some tokens a group of zeros."""
    for scales, true in (case.given.up_scales, case.up), (case.given.down_scales, case.down):
        scales[0, :, 1], true[0, :, 128:256] = 0, 0
    case.given.inputs[::2, 128:256] = 0
    return case


def random_parameters(name, layer, seed):
    """Return any that a table may hold."""
    rng, kernel = random.Random(seed), KERNELS[name]
    while True:
        found = {key: rng.choice(list(values)) for key, values in kernel.values.items()}
        if not kernel.why_unfit(layer, found):
            return found


@contextmanager
def guarded():
    """Put each new buffer between guard zones, fill it with NaN or -1, and check the zones."""
    blocks = []

    def new_empty(like, *size, dtype=None, device=None):
        if device:  # Triton's interpreter makes its views like this.
            return torch.empty(*size, dtype=like.dtype, device=device)
        meta = torch.empty(*size, dtype=dtype or like.dtype, device="meta")
        blocks.append(like.new_full([meta.nbytes + 2 * _GUARD], 255, dtype=torch.uint8))
        inside.append(blocks[-1][_GUARD:-_GUARD].view(meta.dtype).view(meta.shape))
        return inside[-1]

    inside = []
    with patch.object(torch.Tensor, "new_empty", new_empty):
        yield inside
    assert all(torch.cat([each[:_GUARD], each[-_GUARD:]]).eq(255).all() for each in blocks)
