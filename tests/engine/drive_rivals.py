"""Loads weights through vLLM's own classes. Triton, which alone runs here, plays the rival."""

import json
from dataclasses import replace
from unittest.mock import patch

import cpu_ops
import hopper
import interpreted
import torch

from moetune._base.errors import MoetuneError
from moetune._kernel.config import Config, Schedule
from moetune._kernel.setup import Load
from moetune._kernel.shape import Shape
from moetune._worker.gpu.workload import Traffic
from moetune._worker.vllm.backends import layer as rival
from moetune._worker.vllm.backends import permute
from moetune._worker.vllm.timer import VllmTimer

SHAPE = Shape(experts=2, top_k=2, hidden=128, intermediate=128, dtype="float16")
FP8 = {"dtype": "fp8_w8a8", "float16_inputs": True}
KINDS = {
    "bias": {"bias": True, "ranks": 2},
    "expert parallel": {"remote_experts": 2, "ranks": 2},
    "fp8 static": FP8 | {"static_inputs": True},
    "fp8 channel": FP8 | {"per_channel": True, "quant_method": "compressed-tensors"},
    "fp8 padded blocks": FP8 | {"block_shape": (32, 32), "intermediate": 96, "ranks": 4},
    "int4": {"dtype": "int4_w4a16", "group_size": 32, "zero_points": True, "float16_inputs": True},
}


def attempt(call, *args):
    try:
        return call(*args)
    except MoetuneError as error:
        return str(error)


def duel(changes):
    setup = timer.load(Load(replace(SHAPE, **changes), (2,)))
    tuned = Schedule.of([(1, Config(16, 128, 128, 1, 4, 3, setup.needed_keys))])
    with patch.object(rival, "refusal", lambda *args, **kwargs: None):
        return attempt(timer.duel, "triton", tuned, 2)


def triton_permutes(shape):
    batch = Traffic(Load(shape, (4,)), "cpu").uneven
    return attempt(lambda: len(permute.Permuters(shape, batch, torch.float8_e4m3fn).triton()))


hopper.pretend()
cpu_ops.install()
timer = VllmTimer(interpreted.gpu())
answers = {"duels": {name: duel(changes) for name, changes in KINDS.items()}}
with patch.object(rival, "_copy", lambda target, values, halves: target.fill_(1)):
    answers["unloaded"] = duel({})
answers["not run"] = {name: attempt(timer.duel, name, None, 2) for name in timer.rivals()}
answers["permutes"] = [triton_permutes(replace(SHAPE, remote_experts=n)) for n in (0, 2)]
with patch.object(permute.in_triton, "deepgemm_unpermute_and_reduce"):
    answers["permutes"].append(triton_permutes(SHAPE))
print(json.dumps(answers))
