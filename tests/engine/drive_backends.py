"""Loads weights through vLLM's own classes. Triton, which alone runs here, is the other backend."""

import json
from dataclasses import replace
from unittest.mock import MagicMock, patch

import cpu_ops
import hopper
import interpreted
import torch
from vllm.forward_context import get_forward_context

from moetune._base.errors import MoetuneError
from moetune._kernel.benchmark import BenchmarkRequest
from moetune._kernel.candidate import OnBackend
from moetune._kernel.config import Config
from moetune._kernel.setup import BenchmarkSpec
from moetune._kernel.shape import Shape
from moetune._worker.gpu.workload import Traffic
from moetune._worker.vllm.backends import autotuner, layer, permute
from moetune._worker.vllm.experts import layer_config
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


def time_backend(changes):
    """Return each repetition's time beside a config's, or why there is none."""
    kernel_info = timer.load(BenchmarkSpec(replace(SHAPE, **changes), (2,)))
    both = Config(16, 128, 128, 1, 4, 3, kernel_info.needed_keys), OnBackend("other")
    with (
        patch.object(layer, "refusal", lambda *args, **kwargs: None),
        patch.object(layer, "layer_config", lambda shape, *_: layer_config(shape, "triton")),
    ):
        if isinstance(why := attempt(timer.prepare, "other"), str):
            return why
    outcome = timer.run(BenchmarkRequest(both, 3, 1))
    return [getattr(outcome[each], "reason", None) or outcome[each].repetitions for each in both]


def released():
    time_backend({})
    timer.release("other")
    return timer.run(BenchmarkRequest((OnBackend("other"),), 2, 1))[OnBackend("other")].reason


def with_logits():
    """Return whether a slot's logits give the routing that it follows."""
    shape = replace(SHAPE, experts=8)
    first, second = (each[0] for each in Traffic(BenchmarkSpec(shape, (8,)), "cpu").routings)
    slot = first.slot().with_logits(shape)
    slot.follow(second)
    return torch.equal(slot.logits.topk(2).indices.sort().values, second.expert_ids.sort().values)


def like_humming(*args, forward=layer.RoutedExperts.forward_modular):
    assert get_forward_context().dp_metadata is None
    return forward(*args)


def triton_permutes(shape):
    batch = Traffic(BenchmarkSpec(shape, (4,)), "cpu").uneven
    return attempt(lambda: len(permute.Permuters(shape, batch, torch.float8_e4m3fn).triton()))


def flashinfer_that_fails(sizes, successes):
    """Stand in for its autotuner, which cannot be imported without CUDA."""
    tuner = MagicMock()
    tuner.stats.failed_profiling_count = {"fused_moe": set(range(sizes)), "gemm": {0}}
    tuner.stats.tuned_op_successful_configs = {"fused_moe": successes}
    return patch.object(autotuner, "_autotuner", lambda: tuner)


hopper.pretend()
cpu_ops.install()
timer = VllmTimer(interpreted.gpu())
answers = {"timed": {name: time_backend(changes) for name, changes in KINDS.items()}}
with patch.object(layer, "_copy", lambda target, values, halves: target.fill_(1)):
    answers["unloaded"] = time_backend({})
with patch.object(layer.RoutedExperts, "forward_modular", like_humming):
    answers["timed"]["in a step's context"] = time_backend({})
answers["not run"] = {name: attempt(timer.prepare, name) for name in timer.other_backends()}
answers["released"], answers["logits"] = released(), with_logits()
answers["flag"] = attempt(timer.flag_of, "MARLIN")
with flashinfer_that_fails(sizes=2, successes=0):
    answers["autotuner"] = [time_backend({})]
with flashinfer_that_fails(sizes=2, successes=2):
    answers["autotuner"].append(time_backend({}))
timer.load(BenchmarkSpec(replace(SHAPE, **KINDS["fp8 channel"]), (2,)))
answers["flag"] = [answers["flag"], attempt(timer.flag_of, "VLLM_CUTLASS")]
answers["permutes"] = [triton_permutes(replace(SHAPE, remote_experts=n)) for n in (0, 2)]
with patch.object(permute.in_triton, "deepgemm_unpermute_and_reduce"):
    answers["permutes"].append(triton_permutes(SHAPE))
print(json.dumps(answers))
