"""Small inputs that many tests share."""

import json
from datetime import UTC, datetime

from hack.paths import RECORDINGS
from moetune._bench import Backend, Environment
from moetune._config import Config
from moetune._engines.vllm.files import file_name
from moetune._options import Options
from moetune._pod.task import TASK_VARIABLE, Task
from moetune._result import Result, Row, ShapeResult
from moetune._shape import Shape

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
TRITON = Backend(name="TRITON", reads_files=True)


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))
    return path


def environment(device=H100, *, replay=False):
    return Environment(
        device_name=device,
        engine="vllm",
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
    after = (winner or SLOW).settings()
    row = Row(
        tokens=8, before_us=100, after_us=80 if winner else 100, before=SLOW.settings(), after=after
    )
    parts = [
        ShapeResult(
            shape=shape,
            file=file_name(shape, device),
            fingerprint="0" * 16,
            baseline="heuristic",
            backend=backend,
            configs_tried=2,
            dropped={},
            rows=[row],
            configs={8: after},
        )
        for shape in shapes
    ]
    return Result(
        tuner_version="0.1.0",
        replay=replay,
        created=datetime.now(UTC),
        seconds=1,
        environment=environment(device, replay=replay),
        options=options or Options(),
        configs_tried=2,
        shapes=parts,
    )


def work_of(pod):
    env = {v["name"]: v["value"] for v in pod["spec"]["containers"][0]["env"]}
    return Task.model_validate_json(env[TASK_VARIABLE]).work


def tuning_job(name="qwen3", **spec):
    return {
        "apiVersion": "moetune.dev/v1alpha1",
        "kind": "MoeTuningJob",
        "metadata": {"name": name},
        "spec": {"model": {"shape": INLINE_SHAPE}, "engine": {"image": IMAGE}} | spec,
    }
