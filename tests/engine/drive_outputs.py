"""Judges faults and honest fp8 rounding in a layer of 128 experts, computed in plain torch."""

import json

import torch
from torch.nn.functional import silu

from moetune._worker.vllm.server.layer_outputs import error

EXPERTS, TOKENS, HIDDEN, WIDTH = 128, 64, 1024, 256


def rounded(values, group):
    """Return the values as fp8 holds them, with a scale for each group."""
    groups = values.unflatten(-1, (-1, group or values.shape[-1]))
    scales = groups.abs().amax(-1, keepdim=True) / 448
    return ((groups / scales).to(torch.float8_e4m3fn).float() * scales).flatten(-2)


def layer(expert, spoil=lambda up, down: None, group=None, rounds=True):
    seed = torch.Generator().manual_seed(expert)
    sizes = (TOKENS, HIDDEN), (2 * WIDTH, HIDDEN), (HIDDEN, WIDTH)
    inputs, up, down = (torch.randn(size, generator=seed) for size in sizes)
    inputs = inputs.sign()
    spoil(up, down)
    gate, value = ((rounded(inputs, group) if rounds else inputs) @ up.T / HIDDEN**0.5).chunk(2, -1)
    inner = silu(gate) * value
    return (rounded(inner, group) if rounds else inner) @ down.T


def with_one(**how):
    ours = stock.clone()
    ours[77] = layer(77, **how)
    return error({"": ours}, {"": stock})


def with_all(**how):
    return error({"": torch.stack([layer(n, **how) for n in range(EXPERTS)])}, {"": stock})


stock = torch.stack([layer(expert) for expert in range(EXPERTS)])
FAULTS = {
    "another's weights": lambda up, down: down.copy_(down.roll(1, 0)),
    "gate and up": lambda up, down: up.copy_(up.roll(WIDTH, 0)),
    "a tensor's scale": lambda up, down: down.mul_(2),
    "an up block's scale": lambda up, down: up[WIDTH:][:128, :128].mul_(2),
    "a down block's scale": lambda up, down: down[:128, :128].mul_(2),
    "a gate row's scale": lambda up, down: up[5].mul_(2),
    "a down row's scale": lambda up, down: down[5].mul_(2),
    "no number": lambda up, down: down[5, 5].fill_(torch.nan),
}
answers = {"faults": {name: min(with_one(spoil=f), 99) for name, f in FAULTS.items()}}
answers["honest"] = {"by groups": with_all(group=128), "not at all": with_all(rounds=False)}
answers["silent"] = error({"": stock * 0}, {"": stock * 0})
print(json.dumps(answers))
