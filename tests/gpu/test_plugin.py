"""The plugin's hook on each backend's real layer, and in a compiled engine."""

import json
import logging
import os
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from moetune._base.plugin_folder import PACKAGE, write_plugin
from moetune._kernel.setup import BenchmarkSpec
from moetune._kernel.shape import Shape
from moetune._plugin.kernels import KERNELS
from moetune._plugin.layer import Layer
from moetune._plugin.log_lines import SERVES, STANDS_ASIDE, log_once
from moetune._plugin.table import Range, Table, file_name, file_text
from moetune._records.verification import MAX_OUTPUT_ERROR
from tests.gpu.engine import OFFLINE_ENGINE, REST_OF_MODEL, serve_and_generate
from tests.gpu.test_verify import LITTLE_MEMORY
from tests.samples import QWEN, QWEN_FP8, write_json

torch = pytest.importorskip("torch")
from tests.kernel_cases import candidates, largest_tiles  # noqa: E402

DEVICE, LARGEST = "cuda", 4096
SMALL = Shape(experts=32, top_k=4, hidden=2048, intermediate=256)
FP8 = replace(SMALL, dtype="fp8_w8a8")
BY_CHANNEL = replace(FP8, per_channel=True, quant_method="compressed-tensors")
BLOCKS = replace(FP8, block_shape=(128, 128), remote_experts=32, ranks=2)
LAYERS = {
    "triton-bf16": ("triton", "TritonExperts", replace(SMALL, clamped=True), "unquantized"),
    "triton-static": ("triton", "TritonExperts", replace(FP8, static_inputs=True), "fp8 by tensor"),
    "triton-blocks": ("triton", "TritonExperts", BLOCKS, "fp8 by 128x128"),
    "triton-fine": ("triton", "TritonExperts", replace(FP8, block_shape=(64, 64)), "fp8 by 64x64"),
    "triton-deep": ("triton", "TritonExperts", replace(BLOCKS, hidden=7168), "fp8 by 128x128"),
    "cutlass": ("cutlass", "TritonOrCutlassExperts", BY_CHANNEL, "fp8 by channel"),
    "cutedsl": ("flashinfer_cutedsl", "FlashInferCuteDSLSm90Experts", SMALL, "unquantized"),
    "flashinfer": ("flashinfer_cutlass", "FlashInferExperts", BLOCKS, "fp8 by 128x128"),
}


@pytest.fixture(scope="module")
def tables():
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.v1.worker.workspace import init_workspace_manager

    from moetune._plugin import hook

    hook.install(installed := [])
    init_workspace_manager(torch.device(DEVICE, 0))
    with set_current_vllm_config(VllmConfig()), torch.no_grad():
        yield installed


def untuned(layer, experts_class):
    from vllm.platforms import current_platform

    spans = (1, 3, "decode"), (4, 64, "grouped")
    ranges = tuple(Range(a, b, k, candidates(k, layer, b)[0]) for a, b, k in spans)
    ranges += (Range(65, LARGEST, "grouped", largest_tiles(layer)),)
    return Table(
        current_platform.get_device_name(0), layer, experts_class, "", "", ranges
    ).checked()


def started(name, tables):
    """Return a layer after a server's memory profile, which is the backend's to compute."""
    from moetune._worker.gpu.reference import Reference
    from moetune._worker.gpu.workload import Workload
    from moetune._worker.vllm.backends.layer import BackendLayer

    backend, experts_class, shape, weights = LAYERS[name]
    sizes = shape.experts, shape.routed_experts, shape.top_k, shape.hidden, shape.intermediate
    tables[:] = [untuned(Layer(*sizes, "silu", "bfloat16", weights, shape.clamped), experts_class)]
    spec = BenchmarkSpec(shape, (LARGEST,))
    work = Workload(spec, torch.float8_e4m3fn, DEVICE)
    built, batch = BackendLayer(spec, shape, backend, work.up, work.down), work.uneven.head(LARGEST)
    log_once.cache_clear()
    with patch.object(logging.getLogger("vllm.moetune"), "log") as log:
        stock = built(batch)
    return SimpleNamespace(
        run=lambda tokens: built(batch.head(tokens)),
        stock=stock,
        reference=Reference(shape, work.up, work.down, batch),
        log=[call.args[-1] for call in log.call_args_list],
    )


@pytest.mark.parametrize("name", LAYERS)
def test_it_serves_each_layout_and_is_as_exact_as_the_backend(tables, name):
    layer = started(name, tables)
    assert layer.log == [f"{SERVES}E=32,N=256: decode at 1-3; grouped at 4-{LARGEST}"]
    for tokens, kernel in (3, "decode"), (5, "grouped"), (LARGEST, "grouped"):
        code = KERNELS[kernel].code
        with patch.object(code, "launch", wraps=code.launch) as launch:
            output, graph = layer.run(tokens), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                replayed = layer.run(tokens)
        graph.replay()
        assert (launch.call_count, replayed.equal(output)) == (2, True)
        assert layer.reference.error(output) < layer.reference.tolerance
    expected = layer.reference.output
    ours, stock = (
        float((each - expected).norm() / expected.norm()) for each in (output, layer.stock)
    )
    print(f"{name}: the error is {ours:.5f}, and the backend's {stock:.5f}")
    assert ours < 1.005 * stock


def test_with_a_wrong_layout_it_stands_aside_and_the_backend_serves(tables):
    from moetune._plugin.backend_weights import LAYOUTS, Layout

    with patch.dict(LAYOUTS, TritonExperts=Layout(gate_first=False)):
        layer = started("triton-blocks", tables)
        error = layer.reference.error(layer.run(5))
    (line,) = layer.log
    assert (line.startswith(STANDS_ASIDE), "differs from" in line) == (True, True)
    assert error < layer.reference.tolerance


@pytest.mark.parametrize("gate_first", [True, False])
def test_a_server_answers_whether_the_plugin_has_the_right_layout_or_not(
    tmp_path, monkeypatch, gate_first
):
    write_plugin(site := tmp_path / "site")
    with (site / PACKAGE / "backend_weights.py").open("a") as source:
        source.write(f"LAYOUTS[TRITON_EXPERTS] = Layout(gate_first={gate_first})\n")
    # vLLM's own dummy weights are so small that no layout changes an output.
    weights = "--worker-extension-cls=moetune._worker.vllm.server.extension.Extension"
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    layer = Layer(128, 128, 8, 2048, 768, "silu", "bfloat16", "unquantized")
    table, log = untuned(layer, "TritonExperts"), tmp_path / "vllm.log"
    (tmp_path / file_name(table)).write_text(file_text(table))
    model = write_json(tmp_path / "model" / "config.json", QWEN | REST_OF_MODEL).parent
    assert serve_and_generate([model, "--moe-backend=triton", weights], tmp_path, log) == 4
    said = log.read_text()
    print(*(line for line in said.splitlines() if "moetune's plugin" in line), sep="\n")
    assert (SERVES in said, "differs from that of" in said) == (gate_first, not gate_first)


def test_its_largest_buffer_is_the_backends_workspace(tables):
    layer = started("triton-bf16", tables)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    output = layer.run(LARGEST)
    assert torch.cuda.max_memory_allocated() - before < 2 * output.nbytes


def test_a_compiled_engine_loads_the_plugin_and_gives_the_same_outputs(tmp_path, moetune):
    model = write_json(tmp_path / "model" / "config.json", QWEN_FP8 | REST_OF_MODEL).parent
    server = ["--server-args", f"{model} -tp 4"]
    more = ["--tokens=1,16,512", "--effort=quick", "--out", tmp_path / "tuned"]
    tuned = moetune("tune", *server, *more, **OFFLINE_ENGINE)
    assert tuned.returncode == 0, tuned.stderr

    limits = write_json(tmp_path / "more.json", LITTLE_MEMORY)
    more = ["--engine-args", limits, "--json", "--decode=1,16", "--prefill=512", "--runs=1"]
    done = moetune("verify", *server, *more, "--configs", tmp_path / "tuned", **OFFLINE_ENGINE)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert (found["plugin"], found["output_error"] < MAX_OUTPUT_ERROR / 2) == (True, True)
