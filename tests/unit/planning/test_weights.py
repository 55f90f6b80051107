"""The ways in which checkpoints declare their weights, and the families of vLLM's registry."""

from dataclasses import replace

import pytest

from moetune import MoetuneError, plan
from moetune._formats.vllm import file_name
from tests.samples import BLOCK_FP8, QWEN, SHAPE, write_json

FP8 = {"dtype": "fp8_w8a8"}
INT4 = {"dtype": "int4_w4a16", "group_size": 128}
CT = {"quant_method": "compressed-tensors"}


@pytest.fixture
def shape_of(tmp_path):
    def read(config=QWEN, scheme=None, **how):
        config = config | ({"quantization_config": scheme} if scheme else {})
        (shape,) = plan(write_json(tmp_path / "config.json", config), **how)
        return shape

    return read


def compressed(kind, bits, strategy, inputs=None, **more):
    weights = {"type": kind, "num_bits": bits, "strategy": strategy} | more
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return CT | {"config_groups": {"group_0": group}}


DYNAMIC, STATIC = {"num_bits": 8, "dynamic": True}, {"num_bits": 8, "dynamic": False}
MIXED = {
    "l.0.shared_experts.up": {"quant_algo": "NVFP4"},
    "l.0.experts.1.up": {"quant_algo": "FP8"},
}


@pytest.mark.parametrize(
    ("scheme", "expected"),
    [
        ({"quant_method": "FP8"}, FP8),
        ({"quant_method": "fp8", "activation_scheme": "static"}, FP8 | {"static_inputs": True}),
        (BLOCK_FP8 | {"weight_block_size": [128.0, 128.0]}, FP8 | {"block_shape": (128, 128)}),
        (BLOCK_FP8 | {"modules_to_not_convert": ["mlp.experts"]}, {}),
        (BLOCK_FP8 | {"ignore": ["re:.*shared_experts.*"]}, FP8 | {"block_shape": (128, 128)}),
        (compressed("float", 8, "channel", DYNAMIC), FP8 | CT | {"per_channel": True}),
        (compressed("float", 8, "tensor", STATIC), FP8 | CT | {"static_inputs": True}),
        (
            compressed("int", 8, "channel", DYNAMIC),
            CT | {"dtype": "int8_w8a8", "per_channel": True},
        ),
        (compressed("int", 4, "group", group_size=128), INT4 | CT),
        (compressed("int", 8, "group", group_size=128), INT4 | CT | {"dtype": "int8_w8a16"}),
        ({"quant_method": "gptq", "bits": 4, "group_size": 128}, INT4 | {"quant_method": "gptq"}),
        (
            {"quant_method": "awq", "bits": 4, "group_size": 128},
            INT4 | {"quant_method": "awq", "zero_points": True},
        ),
        (
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": MIXED},
            FP8 | {"static_inputs": True},
        ),
    ],
)
def test_declared_formats(shape_of, scheme, expected):
    assert shape_of(scheme=scheme) == replace(SHAPE, **expected)


@pytest.mark.parametrize(
    ("scheme", "name"),
    [
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "nvfp4"),
        (compressed("float", 4, "tensor_group", group_size=16), "nvfp4"),
        (compressed("float", 4, "group", group_size=32), "mxfp4"),
    ],
)
def test_weights_whose_kernels_read_no_config(shape_of, scheme, name):
    with pytest.raises(MoetuneError, match=f"{name}, whose kernels read no config"):
        shape_of(scheme=scheme)
    assert shape_of(scheme=scheme, quantization="none") == SHAPE


def test_the_second_file_declares_the_format(tmp_path):
    write_json(tmp_path / "config.json", QWEN)
    write_json(tmp_path / "hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}})
    assert plan(tmp_path) == [replace(SHAPE, **FP8, static_inputs=True)]


def test_the_servers_flags_override_the_checkpoint(shape_of):
    assert shape_of(dtype="float16").dtype == "float16"
    assert shape_of(quantization="fp8") == replace(SHAPE, **FP8)
    assert shape_of(scheme=BLOCK_FP8, quantization="fp8").block_shape == (128, 128)
    int4 = shape_of(quantization="int4_w4a16", dtype="float16", tp=4)
    assert (int4.group_size, int4.float16_inputs) == (64, True)
    assert file_name(int4, "X") == "E=128,N=192,device_name=X,dtype=int4_w4a16.json"


COUNTS = {"hidden_size": 2048, "n_routed_experts": 128}


@pytest.mark.parametrize(
    "config",
    [
        COUNTS | {"moe_topk": 8, "ffn_hidden_size": 9999, "expert_ffn_hidden_size": 768},
        COUNTS | {"num_experts_per_tok": 8, "intermediate_size": 9999, "expert_hidden_dim": 768},
        {"dim": 2048, "hidden_dim": 9999}
        | {"moe": {"num_experts": 128, "num_experts_per_tok": 8, "expert_hidden_dim": 768}},
        {"hidden_size": 2048, "num_experts_per_tok": 8, "moe_intermediate_size": 9999}
        | {
            "block_configs": [
                {"block_type": "mamba"},
                {"block_type": "moe", "n_routed_experts": 128, "moe_intermediate_size": 768},
            ]
        },
        {"thinker_config": {"text_config": QWEN}, "talker_config": QWEN | {"num_experts": 4}},
        COUNTS | {"top_k": 50, "moe_topk": [8, 8], "moe_intermediate_size": [768, 768]},
        COUNTS | {"num_experts_per_tok": 8, "intermediate_size": 9999, "moe_expert_inner_dim": 768},
    ],
    ids=[
        "longcat",
        "hunyuan-v3",
        "mistral-params",
        "pruned-by-layer",
        "omni",
        "lists",
        "moondream",
    ],
)
def test_other_spellings_of_the_same_layer(shape_of, config):
    assert shape_of(config) == SHAPE


def test_a_config_that_leaves_every_size_to_code_is_not_called_dense(shape_of):
    with pytest.raises(MoetuneError, match=r"does not give the number of experts.*inline"):
        shape_of({"model_type": "moondream3", "config": {}})


def test_what_only_vllms_code_says(shape_of):
    oss = shape_of(QWEN | {"model_type": "gpt_oss"})
    assert (oss.activation, oss.bias) == ("swigluoai", True)
    assert shape_of(QWEN | {"model_type": "kimi_linear"}, tp=8).intermediate == 256
    assert shape_of(QWEN | {"model_type": "inkling", "num_experts": 60}, tp=8, ep=True).experts == 8


@pytest.mark.parametrize(
    ("more", "activation", "clamped"),
    [
        ({"swiglu_limit": 10.0}, "silu", True),
        ({"swiglu_limit": 0}, "silu", False),
        ({"swiglu_limits": [0, None, 7]}, "silu", True),
        ({"swiglu_limits": [0.0, 0.0]}, "silu", False),
        ({"swiglu_limit": 7.0, "model_type": "minimax_m3_text"}, "swigluoai", False),
    ],
)
def test_a_limit_on_the_activation(shape_of, more, activation, clamped):
    shape = shape_of(QWEN | more)
    assert (shape.activation, shape.clamped) == (activation, clamped)


def test_redundant_experts_add_to_the_count(shape_of):
    assert shape_of(tp=8, ep=True, redundant_experts=32).experts == 20
