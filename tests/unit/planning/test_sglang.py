"""The shapes that SGLang serves."""

import json

import pytest

from moetune import plan
from tests.samples import (
    BLOCK_FP8,
    QWEN,
    QWEN_FP8,
    write_json,
)

DEEPSEEK = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "hidden_size": 7168,
    "moe_intermediate_size": 2048,
    "quantization_config": BLOCK_FP8,
}


NEXT = QWEN | {"model_type": "qwen3_next", "shared_expert_intermediate_size": 768}


GROUP = {"weights": {"num_bits": 8, "type": "float", "strategy": "channel"}}


KEEPS_SHARED = {
    "quant_method": "compressed-tensors",
    "config_groups": {"a": GROUP | {"targets": ["Linear"], "input_activations": {"num_bits": 8}}},
    "ignore": ["re:.*shared_experts.*"],
}


@pytest.mark.parametrize(
    ("config", "how", "experts", "top_k"),
    [
        (DEEPSEEK, {"tp": 8}, 257, 9),
        (DEEPSEEK, {"tp": 8, "ep": True}, 32, 8),
        (DEEPSEEK, {"fuse_shared_experts": False}, 256, 8),
        (DEEPSEEK, {"engine": "vllm"}, 256, 8),
        (DEEPSEEK | {"n_routed_experts": 384}, {}, 384, 8),
        (DEEPSEEK | {"n_routed_experts": 384}, {"fuse_shared_experts": True}, 385, 9),
        (DEEPSEEK | {"quantization_config": KEEPS_SHARED}, {}, 256, 8),
        (
            DEEPSEEK | {"architectures": ["Glm4MoeForCausalLM"], "model_type": "glm4_moe"},
            {},
            257,
            9,
        ),
        (NEXT, {"tp": 2, "ep": True}, 65, 9),
        (NEXT | {"shared_expert_intermediate_size": 512}, {}, 128, 8),
        (NEXT | {"model_type": "qwen3_5_moe"}, {}, 128, 8),
    ],
)
def test_shared_experts_are_fused_where_sglang_does_it(tmp_path, config, how, experts, top_k):
    (shape,) = plan(write_json(tmp_path / "config.json", config), **{"engine": "sglang"} | how)
    assert (shape.experts, shape.top_k) == (experts, top_k)
    assert shape.routed_experts == config.get("n_routed_experts", 128)


def test_the_command_prints_sglangs_name(moetune, tmp_path):
    model = write_json(tmp_path / "config.json", DEEPSEEK)
    args = ("--engine", "SGLang", "--tp", 8, "--device-name", "NVIDIA H200 NVL", "--json")
    (shape,) = json.loads(moetune("plan", model, *args).stdout)["shapes"]
    assert shape["file"] == (
        "E=257,N=256,device_name=NVIDIA_H200_NVL,dtype=fp8_w8a8,block_shape=[128, 128].json"
    )


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--tp", "3", "--ep"], "as SGLang needs"),
        (["--dp", "2"], "Give its --tp-size alone"),
        (["--max-loras", "8"], "Tuning LoRA is for vLLM"),
        (["--fuse-shared-experts", "--engine", "vllm"], "Only SGLang fuses"),
    ],
)
def test_what_sglang_cannot_do_is_refused(moetune, tmp_path, args, message):
    model = write_json(tmp_path / "config.json", QWEN_FP8)
    done = moetune("tune", model, "--out", "out", "--engine", "sglang", *args)
    assert (done.returncode, message in done.stderr) == (2, True)
