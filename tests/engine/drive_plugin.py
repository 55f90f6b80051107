"""Runs the plugin on vLLM's own layers under Triton's interpreter: in the timer, and as a server.

vLLM converts the weights for each backend. Their CUDA kernels cannot run here, so the float32
reference on the weights as they were loaded takes their place.
"""

import json
import logging
import os
import sys
from dataclasses import replace
from importlib import import_module, metadata
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import cpu_ops
import hopper
import interpreted
import torch
import triton
from vllm import envs
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.plugins import load_general_plugins

from moetune._kernel.benchmark import BenchmarkRequest
from moetune._kernel.candidate import OnBackend
from moetune._kernel.config import Config
from moetune._kernel.setup import BenchmarkSpec
from moetune._kernel.shape import Shape
from moetune._plugin import backend_weights
from moetune._plugin.kernels import KERNELS
from moetune._plugin.table import Layer, Range, Table, file_name, file_text
from moetune._worker.gpu.reference import Reference
from moetune._worker.gpu.workload import Batch, Workload
from moetune._worker.vllm.backends import layer as backend_layer
from moetune._worker.vllm.experts import VllmExperts
from moetune._worker.vllm.timer import VllmTimer
from tests.kernel_cases import candidates

GPU = "NVIDIA H200"
SHAPE = Shape(experts=4, top_k=2, hidden=128, intermediate=64, dtype="float16")
FP8 = replace(SHAPE, dtype="fp8_w8a8", float16_inputs=True)
TILE = {"rows": 16, "columns": 128, "warps": 4}
TILES = {f"{side}.{key}": TILE[key] for side in ("up", "down") for key in TILE}
BLOCKS = replace(FP8, hidden=256, intermediate=256, block_shape=(128, 128))
LAYOUTS = {
    "triton": ("triton", replace(SHAPE, clamped=True)),
    "cutlass": ("cutlass", replace(FP8, per_channel=True, quant_method="compressed-tensors")),
    "cutedsl, padded": ("flashinfer_cutedsl", replace(SHAPE, intermediate=80)),
    "flashinfer": ("flashinfer_cutlass", SHAPE),
    "flashinfer, static": ("flashinfer_cutlass", replace(FP8, static_inputs=True)),
    "flashinfer, blocks": ("flashinfer_cutlass", replace(BLOCKS, remote_experts=4, ranks=2)),
    "flashinfer, padded blocks": (
        "flashinfer_cutlass",
        replace(FP8, block_shape=(64, 64), ranks=2),
    ),
}


class Backend:
    """Stands in for every backend's kernels, and notes the token counts that it is given."""

    def __init__(self):
        self.counts, self.loaded, fill = [], None, backend_layer.BackendLayer._fill

        def noting(layer, up, down):
            self.loaded = layer._shape, up, down
            fill(layer, up, down)

        backend_layer.BackendLayer._fill = noting
        modular_kernel.FusedMoEKernelModularImpl.apply = self
        VllmExperts.down_file = lambda *args: None  # Finding it takes a real launch.

    def __call__(self, hidden_states, topk_ids, topk_weights, **_):
        self.counts.append(len(hidden_states))
        batch = Batch(hidden_states, topk_ids, topk_weights)
        return Reference(*self.loaded, batch).output.to(hidden_states.dtype)


def pretend_that_backends_are_installed():
    experts = "vllm.model_executor.layers.fused_moe.experts"
    for module, name in (
        ("flashinfer_cutlass_moe", "FlashInferExperts"),
        ("flashinfer_cutedsl_sm90_moe", "FlashInferCuteDSLSm90Experts"),
    ):
        found = getattr(import_module(f"{experts}.{module}"), name)
        found._supports_current_device = staticmethod(lambda: True)
    config = backend_layer.layer_config
    backend_layer.layer_config = lambda *args: replace(config(*args), device="cpu")


def verdicts(tried, tokens=2):
    outcome = timer.run(BenchmarkRequest(tuple(tried), tokens, 1))
    return [getattr(outcome[each], "reason", "right") for each in tried]


def ours(backend, parameters=TILES, kernel="decode"):
    return OnBackend(backend, kernel, tuple(parameters.items()))


def on_layout(name, shape):
    timer.load(BenchmarkSpec(shape, (2,), moe_backend=name))
    prepared = timer.prepare(name)
    layer = Layer(**prepared.layer)
    others = (ours(name, candidates(k, layer, 3)[0], k) for k in KERNELS.keys() - {"decode"})
    found = verdicts([ours(name), *others], 3)
    return [prepared.experts_class, layer.intermediate, *set(found)]


def in_the_timer():
    def why_not(**changes):
        timer.load(replace(BenchmarkSpec(SHAPE, (2,)), **changes))
        return [timer.prepare("triton").why_no_plugin, *verdicts([ours("triton")])]

    answers = {"bias": why_not(shape=replace(SHAPE, bias=True)), "LoRA": why_not(with_lora=True)}
    timer.load(BenchmarkSpec(SHAPE, (2,)))
    unfit = ours("triton", TILES | {"up.rows": 12})
    answers["mixed"] = verdicts([Config(16, 64, 64, 1, 4, 2), ours("triton"), unfit])
    with patch.object(KERNELS["decode"].code, "project_up"):
        answers["first launch missing"] = verdicts([ours("triton")])
    with patch.object(KERNELS["decode"], "code", None):
        timer.load(BenchmarkSpec(SHAPE, (2,)))
        answers["no module"] = verdicts([Config(16, 64, 64, 1, 4, 2), ours("triton")])
    return answers | with_finer_blocks()


def with_finer_blocks():
    timer.load(BenchmarkSpec(replace(FP8, hidden=256, block_shape=(64, 64), ranks=2), (2,)))
    (weights, call), *_ = timer._benchmark._backends["triton"].plugin
    grouped = ours("triton", candidates("grouped", weights.form.layer, 2)[0], "grouped")
    with patch.object(backend_weights, "_LEAST_BORROWED", 0):
        loans = [backend_weights._borrow(size) is not None for size in (1024, 2**30)]
        answers = {"borrowed": [*loans, *verdicts([grouped])]}
    kernel = timer._benchmark._experts.kernel
    kernel.fused_experts.w1_scale[-1, -1, -1] *= 2
    uneven = backend_weights.BackendWeights(kernel, call)
    return answers | {"equal scales": [each.form.equal_scales for each in (weights, uneven)]}


class Server:
    """One layer, after the memory profile of a server that has the plugin."""

    def __init__(self, shape=SHAPE, change=lambda server: None, profile=8):
        installed.log_lines.log_once.cache_clear()
        self.work = Workload(BenchmarkSpec(shape, (8,)), torch.float8_e4m3fn, "cpu")
        self.experts, self.changes, self.log = VllmExperts(shape, self.work), {}, []
        backend.loaded, log.emit = (shape, self.work.up, self.work.down), self.note
        change(self)
        self.profile = self.who(profile)

    def note(self, record):
        self.log.append(record.getMessage())

    def who(self, tokens):
        backend.counts, batch = [], self.work.uneven.head(tokens)
        output = self.experts.kernel.apply(**self.experts.arguments(batch) | self.changes)
        is_right = Reference(*backend.loaded, batch).error(output) < 0.01
        return "wrong" if not is_right else "backend" if tokens in backend.counts else "plugin"

    def story(self):
        return [self.who(2), *self.log]


def write_tables():
    folder = Path(os.environ["HOME"])
    os.environ["VLLM_TUNED_CONFIG_FOLDER"] = str(folder)
    layer = Layer(4, 4, 2, 128, 64, "silu", "float16", "unquantized")
    ranges = tuple(Range(*span, "decode", TILES) for span in ((1, 1), (2, 3), (8, 16)))
    versions = metadata.version("vllm"), triton.__version__
    table = Table(GPU, layer, "TritonExperts", *versions, ranges)
    others = {"device_name": "NVIDIA B200", "experts_class": "Other", "vllm": "0.1", "triton": "2"}
    tables = [table, table._replace(layer=layer._replace(routed_experts=8))]
    for top_k, change in enumerate(others.items(), start=1):
        tables.append(
            table._replace(layer=layer._replace(experts=5, routed_experts=5, top_k=top_k))
        )
        tables[-1] = tables[-1]._replace(**dict([change]))
    for each in tables:
        (folder / file_name(each)).write_text(file_text(each))
    (folder / "moetune-table,cut.json").write_text("{")
    version_1 = {"format_version": 1, "device_name": GPU, "tokens": {2: {"up": TILE, "down": TILE}}}
    version_1["layer"] = dict(zip(Layer._fields[:8], layer._replace(top_k=1), strict=False))
    (folder / "moetune-decode,old.json").write_text(json.dumps(version_1))


def offload(server):
    server.work.down.values._vllm_is_uva_offloaded = True


def with_lora(server):
    server.experts.kernel.moe_config.is_lora_enabled = True


def reasons():
    found = {
        name: Server(replace(SHAPE, **changes)).story()
        for name, changes in {
            "tuned": {},
            "expert parallel": {"remote_experts": 4, "ranks": 2},
            "version 1": {"top_k": 1},
            **{f"other {top_k}": {"experts": 5, "top_k": top_k} for top_k in (1, 2, 3, 4)},
            "clamp": {"clamped": True},
            "bias": {"bias": True},
            "activation": {"activation": "relu2"},
        }.items()
    }
    for name, change in {
        "offloaded": offload,
        "LoRA": with_lora,
        "weighted inputs": lambda server: server.changes.update(apply_router_weight_on_input=True),
    }.items():
        found[name] = Server(change=change).story()
    reader, kernel = installed.backend_weights, installed.kernels.KERNELS["decode"].code
    for name, fault in {
        "batch-invariant": patch.object(envs, "VLLM_BATCH_INVARIANT", True, create=True),
        "traced": patch.object(torch.compiler, "is_compiling", return_value=True),
        "wrong layout": patch.dict(reader.LAYOUTS, TritonExperts=reader.Layout(gate_first=False)),
        "cannot compile": patch.object(kernel, "launch", side_effect=RuntimeError("no\nptxas")),
    }.items():
        with fault:
            found[name] = Server().story()
    return found


def in_its_life():
    server = Server()
    life = {"profile": server.profile, "counts": [n for n in range(1, 9) if "p" in server.who(n)]}
    life["warm-up"] = Worker().compile_or_warm_up_model(lambda: server.who(2))
    life["larger than all before"] = [server.who(9), server.who(9)]
    server.changes = {"topk_ids": server.work.uneven.expert_ids[:2].long()}
    life["other type"] = server.who(2)
    fresh = Workload(BenchmarkSpec(SHAPE, (8,), seed=1), torch.float8_e4m3fn, "cpu")
    server.changes = {"w1": fresh.up.values, "w2": fresh.down.values}
    backend.loaded = SHAPE, fresh.up, fresh.down
    life["other weights"] = server.who(2)
    with patch.object(installed.kernels.KERNELS["decode"].code, "launch", side_effect=MemoryError):
        life["failed launch"] = [server.who(2), server.log[-1]]
    return life


class Worker:
    def compile_or_warm_up_model(self, work):
        return work()


hopper.pretend(GPU)
cpu_ops.install()
timer = VllmTimer(interpreted.gpu())
answers = {"timer": in_the_timer()}
backend = Backend()
if sys.argv[1:] == ["all layouts"]:
    pretend_that_backends_are_installed()
    answers["layouts"] = {name: on_layout(*case) for name, case in LAYOUTS.items()}
write_tables()
logging.getLogger("vllm.moetune").addHandler(log := logging.Handler())
logging.getLogger("vllm.moetune").setLevel(logging.INFO)
log.emit = lambda record: answers.setdefault("registered", []).append(record.getMessage())
sys.modules["vllm.v1.worker.gpu_worker"] = SimpleNamespace(Worker=Worker)
load_general_plugins()  # by its entry point, from the wheel
installed = sys.modules["moetune_vllm_plugin"]
installed.register()
installed.self_check._TOKENS = 4  # The interpreter is slow.
answers |= {"reasons": reasons(), "life": in_its_life()}
print(json.dumps(answers))
