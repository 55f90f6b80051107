"""Small inputs that many tests share."""

import json
import re
from datetime import UTC, datetime
from itertools import product
from pathlib import Path

from prometheus_client import CollectorRegistry, Histogram, generate_latest

from hack.paths import RECORDINGS, ROOT
from moetune import __version__
from moetune._formats.engines import ENGINES
from moetune._kernel.candidate import Prepared
from moetune._kernel.config import Config
from moetune._kernel.lora_config import LoraConfig, Tile
from moetune._kernel.setup import Backend, Environment
from moetune._kernel.shape import Shape
from moetune._plugin import source_digest
from moetune._plugin.layer import Layer
from moetune._records.backend_comparison import BackendComparison, DefaultBackend
from moetune._records.lora_result import LoraResult, LoraRow
from moetune._records.metrics_page import METRIC
from moetune._records.options import Options
from moetune._records.result import Result
from moetune._records.shape_result import Row, ShapeResult
from moetune._records.table import PluginTable, Range, Table
from moetune._records.task import Task
from moetune._records.verification import Step, Verification

QWEN = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "torch_dtype": "bfloat16",
    "hidden_act": "silu",
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}
BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
QWEN_FP8 = QWEN | {"quantization_config": BLOCK_FP8}
WHOLE_MODEL = json.loads((ROOT / "hack" / "demo-model.json").read_text()) | {"num_hidden_layers": 4}
EAGLE = {
    "architectures": ["LlamaForCausalLMEagle3"],
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "num_hidden_layers": 1,
    "draft_vocab_size": 32000,
    **{k: v for k, v in WHOLE_MODEL.items() if "head" in k or k.endswith(("_size", "embeddings"))},
}
DENSE = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336}

SHAPE = Shape(experts=128, top_k=8, hidden=2048, intermediate=768)
INLINE_SHAPE = {"experts": 128, "topK": 8, "hidden": 2048, "intermediate": 768}
IMAGE = "vllm/vllm-openai:v0.35.0"
H100, H200 = "NVIDIA H100 80GB HBM3", "NVIDIA H200"
H100_FILE = "E=128,N=768,device_name=NVIDIA_H100_80GB_HBM3.json"
H200_FILE = "E=128,N=768,device_name=NVIDIA_H200.json"
H100_RECORDING = RECORDINGS / "qwen3-30b-a3b-bf16-h100.json.gz"
H200_RECORDING = RECORDINGS / "qwen3-30b-a3b-bf16-h200.json.gz"

SLOW, FAST = Config(16, 64, 128, 1, 4, 4), Config(16, 128, 128, 1, 4, 3)
PLAIN_LORA = LoraConfig(64, (Tile(16, 32, 8, 4, 3), Tile(64, 16, 8, 4, 3)) * 2)
SGLANG = {"name": "sglang", "image": "lmsysorg/sglang:v1.0.1"}
CUTLASS = Backend(name="VLLM_CUTLASS", reads_files=False, flag="--moe-backend triton")
TRITON = Backend(name="TRITON", reads_files=True)
LAYER = Layer(128, 128, 8, 2048, 768, "silu", "bfloat16", "unquantized")
TILES = {
    "down.columns": 256,
    "down.rows": 4,
    "down.warps": 4,
    "up.columns": 512,
    "up.rows": 8,
    "up.warps": 2,
}


def prepared(backend):
    return Prepared(LAYER._asdict(), f"{backend.title()}Experts")


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))
    return path


def environment(device=H100, *, replay=False, engine="vllm"):
    return Environment(
        device_name=device,
        engine=engine,
        engine_version="0.35.0",
        triton_version="3.6.0",
        torch_version="2.11.0",
        kernel_digest="0123456789abcdef",
        recording="fedcba9876543210" if replay else None,
    )


def result(
    shapes=(SHAPE,), device=H100, *, winner=FAST, replay=False, backend=TRITON, options=None
):
    """A made-up result: 1.25 times faster at 8 tokens, unless `winner` is None."""
    after, options = (winner or SLOW).settings(), options or Options()
    lora_row = LoraRow(tokens=8, before_us=60, unfiled_us=90, after_us=60, plugin_us=60)
    if winner:
        lora_row = lora_row.model_copy(update={"after_us": 50, "plugin_us": 40})
    lora = [
        LoraResult(**each._asdict(), configs_tried=2, rows=[lora_row], steps={1: PLAIN_LORA})
        for each in (options.lora.adapters if options.lora else ())
    ]
    times = {"triton": {8: 80, 512: 300}, "cutlass": {8: 90, 512: 200}}
    standings = BackendComparison(times=times, not_run={"marlin": "<b>no</b>"}, permutes={})
    row = Row(
        tokens=8, before_us=100, after_us=80 if winner else 100, before=SLOW.settings(), after=after
    )
    parts = [
        ShapeResult(
            shape=shape,
            file=ENGINES[options.engine].file_name(shape, device),
            fingerprint="0" * 16,
            baseline="heuristic",
            backend=backend,
            configs_tried=2,
            dropped={},
            rows=[row],
            configs={8: after},
            lora=lora,
            standings=standings if options.compare_backends else None,
        )
        for shape in shapes
    ]
    return Result(
        tuner_version=__version__,
        replay=replay,
        created=datetime.now(UTC),
        seconds=1,
        environment=environment(device, replay=replay, engine=options.engine.value),
        options=options,
        configs_tried=2,
        shapes=parts,
    )


def against(*default, others=None, shapes=(SHAPE,), options=None, **how):
    """A made-up result with rows at 8 and 4,096 tokens, at each 1.25 times as fast as untuned.

    `default` and the values of `others` are a backend's time over tuned Triton's at those counts.
    """
    whole = result(shapes, backend=CUTLASS if default else TRITON, options=options, **how)
    (row,), tuned = whole.shapes[0].rows, {8: 80, 4096: 800}
    rows = (row, row.model_copy(update={"tokens": 4096, "before_us": 1000, "after_us": 800}))
    ratios = dict(zip(tuned, default, strict=False))
    timed = DefaultBackend(backend=CUTLASS.name, name="cutlass", time_ratios=ratios)
    times = {
        name: {n: tuned[n] * ratio for n, ratio in zip(tuned, each, strict=True)}
        for name, each in ({"triton": (1, 1)} | (others or {})).items()
    }
    standings = BackendComparison(times=times, not_run={}, permutes={}) if others else None
    stock = {n: us * ratios.get(n, 1.25) for n, us in tuned.items()}
    tables = tuple(
        Table(backend=name, speedups={n: stock[n] / us for n, us in each.items()})
        for name, each in times.items()
        if name != ("cutlass" if default else "triton")
    )
    update = {"rows": rows, "default": timed if default else None, "standings": standings}
    return whole.with_shapes(s.model_copy(update=update | {"tables": tables}) for s in whole.shapes)


def with_plugin(tuned, backend=None, kernel="decode", source=None):
    """The result with a plugin that, with this flag, is twice as fast as without at 8 tokens."""
    plugin = PluginTable(
        source=source or source_digest(),
        tried=(kernel,),
        ranges=[Range(first=5, last=12, kernel=kernel, parameters=TILES)],
        layer=LAYER._asdict(),
        experts_class=prepared(backend or tuned.shapes[0].backend.name).experts_class,
    )

    def added(part):
        speedups = part.table(backend).speedups
        table = Table(backend=backend, plugin=plugin, speedups=speedups | {8: speedups[8] * 2})
        return part.model_copy(update={"tables": (*part.tables, table)})

    return tuned.with_shapes(map(added, tuned.shapes))


def verified(tuned, backend, flags=(), *, speedup=1.2, plugin=False, **more):
    """The result with one more verification, in which every step has this speed-up."""
    verdict = "faster" if speedup > 1 else "slower" if speedup < 1 else "within noise"
    steps = [
        Step(phase=phase, size=size, before_ms=10 * speedup, after_ms=10, verdict=verdict)
        for phase, size in (("decode", 16), ("prefill", 4096))
    ]
    fields = {"flags": flags, "steps": steps, "output_error": 0.1} | more
    (own,) = (s for s in tuned.setups if (s.backend, bool(s.kernels)) == (backend, plugin))
    others = {each.name: each.verifications for each in tuned.setups}
    return tuned.with_verifications(others | {own.name: (Verification(**fields),)})


def metrics_page(steps, engines=1):
    """A server's /metrics page, as prometheus_client writes it. `steps` are counts by tokens."""
    registry, buckets = CollectorRegistry(), [1, *(2**n for n in range(3, 15))]
    labels = ["model_name", "engine"]
    histogram = Histogram(METRIC, "Tokens.", labels, buckets=buckets, registry=registry)
    for engine, (tokens, count) in product(range(engines), steps.items()):
        for _ in range(count):
            histogram.labels('a "model",le="3"}', engine).observe(tokens)
    return generate_latest(registry).decode()


def work_of(pod):
    env = {v["name"]: v.get("value") for v in pod["spec"]["containers"][0]["env"]}
    return Task.from_variables(env).work


def server_log(file=None, moe="TritonExperts"):
    """The start of a real vLLM's log. It has loaded `file`, and its MoE layers run `moe`."""
    lines = (Path(__file__).parent / "cases" / "vllm-0.36-start.log").read_text().splitlines()
    text = "\n".join(line for line in lines if file or "Using configuration" not in line)
    text = text.replace("TritonExperts", moe) if moe else re.sub(r".* moe .*\n", "", text)
    return re.sub(r"E=\S+\.json", str(file), text)


def tuning_job(name="qwen3", **spec):
    """A field that is given as None is left out."""
    whole = {"model": {"shape": INLINE_SHAPE}, "engine": {"image": IMAGE}} | spec
    return {
        "apiVersion": "moetune.dev/v1alpha1",
        "kind": "MoeTuningJob",
        "metadata": {"name": name},
        "spec": {key: value for key, value in whole.items() if value is not None},
    }
