"""Holds `plan` against the layers that the real vLLM builds for the same server."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from hack.paths import OLD_VLLMS
from moetune._cli.server import ServerOptions
from moetune._kernel.shape import Shape
from moetune._planning.layers import TESTED_FAMILIES
from moetune._planning.likely_backend import likely_backend
from tests.samples import BLOCK_FP8, QWEN, write_json

SMALL = {"num_hidden_layers": 4, "vocab_size": 1024, "torch_dtype": "bfloat16"}
SMALL |= {"hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 8}
SMALL |= {"head_dim": 128, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
ROUTED = {"n_routed_experts": 64, "num_experts_per_tok": 6, "moe_intermediate_size": 1024}
ROUTED |= {"n_shared_experts": 1, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
LOCAL = {"num_local_experts": 16, "num_experts_per_tok": 2, "intermediate_size": 3072}
LATENT = {"q_lora_rank": 512, "kv_lora_rank": 512, "num_key_value_heads": 16}
SIGMOID = {"rotary_dim": 64, "scoring_func": "sigmoid"}
MTP = '--speculative-config \'{"method": "mtp", "num_speculative_tokens": 1}\''
EP = "--enable-expert-parallel"


def model(family, architecture, *sizes):
    named = {"model_type": family, "architectures": [f"{architecture}ForCausalLM"]}
    return SMALL | named | {key: value for each in sizes for key, value in each.items()}


def qwen(scheme=None, **more):
    quantised = {"quantization_config": scheme} if scheme else {}
    return model("qwen3_moe", "Qwen3Moe", QWEN, {"decoder_sparse_step": 1}, quantised, more)


def group(targets, kind, bits, strategy, inputs=False):
    weights = {"type": kind, "num_bits": bits, "strategy": strategy, "symmetric": True}
    weights |= {"group_size": 128} if strategy == "group" else {}
    tokens = {"type": kind, "num_bits": 8, "strategy": "token", "dynamic": True}
    form = f"{kind}-quantized" if inputs else "pack-quantized"
    return {"targets": targets, "weights": weights, "format": form} | {
        "input_activations": tokens if inputs else None
    }


def compressed(*groups, ignore=()):
    scheme = {"quant_method": "compressed-tensors", "format": groups[0]["format"]}
    by_name = {f"group_{n}": each for n, each in enumerate(groups)}
    ignored = ["lm_head", "re:.*self_attn.*", "re:.*mlp.gate$", *ignore]
    return qwen(scheme | {"config_groups": by_name, "ignore": ignored})


def gptq(**more):
    scheme = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
    return qwen(scheme | more)


CHANNEL = group(["Linear"], "float", 8, "channel", inputs=True)
NEXT = model("qwen3_next", "Qwen3Next", {"num_experts": 512, "num_experts_per_tok": 10})
NEXT |= {"moe_intermediate_size": 512, "num_nextn_predict_layers": 1}
NO_DRAFT = {"modules_to_not_convert": ["mtp.layers.0.mlp.experts"]}
NEMOTRON = model("nemotron_h", "NemotronH", ROUTED, {"hybrid_override_pattern": "ME*E"})
SERVERS = {
    "tp": (qwen(), "-tp 2"),
    "underscores": (qwen(), "--tensor_parallel_size=4 --dtype half"),
    "dp": (qwen(), "-tp 2 -dp 2"),
    "uneven-ep": (qwen(num_experts=60), f"-tp 8 {EP}"),
    "balancing": (qwen(), f"-tp 8 {EP} --enable-eplb --eplb-config.num_redundant_experts 32"),
    "overridden": (qwen(), "--hf-overrides '{\"num_experts_per_tok\": 4}'"),
    "finer-blocks": (qwen(BLOCK_FP8), "-tp 4"),
    "static-fp8": (qwen({"quant_method": "fp8", "activation_scheme": "static"}), ""),
    "fp8-but-one-layer": (qwen(BLOCK_FP8 | {"ignored_layers": ["model.layers.2.mlp.experts"]}), ""),
    "online-fp8": (qwen(), "-q fp8"),
    "online-channel": (qwen(), "-q fp8_per_channel"),
    "channel-lora": (compressed(CHANNEL), "--enable-lora"),
    "online-blocks-pad": (qwen(), "-tp 4 --quantization fp8_per_block"),
    "online-int8": (qwen(), "--quantization int8_per_channel_weight_only"),
    "channel": (compressed(CHANNEL), "-tp 2"),
    "ignored-by-pattern": (compressed(CHANNEL, ignore=[r"re:.*layers\.[01]\.mlp.*"]), ""),
    "int8": (compressed(group(["Linear"], "int", 8, "channel", inputs=True)), ""),
    "groups-by-layer": (
        compressed(
            group([r"re:.*layers\.[01]\..*_proj$"], "int", 4, "group"),
            group([r"re:.*layers\.2\..*_proj$"], "int", 8, "group"),
        ),
        "-tp 2",
    ),
    "gptq": (gptq(), "-tp 4"),
    "gptq-dynamic": (gptq(dynamic={r"-:.*layers\.0\..*": {}}), "-tp 4"),
    "next": (NEXT, "-tp 4"),
    "draft": (NEXT | {"quantization_config": BLOCK_FP8 | NO_DRAFT}, MTP),
    "mixtral": (model("mixtral", "Mixtral", LOCAL), "-tp 2"),
    "phi": (model("phimoe", "PhiMoE", LOCAL), f"-tp 2 {EP}"),
    "llama4": (model("llama4_text", "Llama4", LOCAL, {"num_experts_per_tok": 1}), "-tp 4"),
    "minimax": (model("minimax_m2", "MiniMaxM2", LOCAL, SIGMOID), "-dp 2"),
    "deepseek-v2": (model("deepseek_v2", "DeepseekV2", ROUTED, LATENT), f"-dp 4 {EP}"),
    "deepseek-v3": (model("deepseek_v3", "DeepseekV3", ROUTED, LATENT), "-tp 8"),
    "context": (model("deepseek_v2", "DeepseekV2", ROUTED, LATENT), "-pcp 2 -tp 2"),
    "glm": (model("glm4_moe", "Glm4Moe", ROUTED), "-tp 4"),
    "nemotron": (NEMOTRON | {"mlp_hidden_act": "relu2"}, "-tp 2"),
}


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    folder, targets = tmp_path_factory.mktemp("models"), {}
    for name, (config, line) in SERVERS.items():
        path = write_json(folder / f"{name}.json", config)
        server = ServerOptions(str(path), server_args=line)
        targets[name] = SimpleNamespace(args=server.args, **server.estimate()._asdict())
    return targets


@pytest.fixture(scope="module")
def answers(in_vllm, planned, tmp_path_factory):
    questions = {name: (SERVERS[name][0], t.args.for_tuner()) for name, t in planned.items()}
    questions["marlin-only"] = gptq(), []
    questions["dense"] = model("qwen3", "Qwen3"), []
    questions["pinned"] = qwen(BLOCK_FP8), ["-tp=4", "--moe-backend=marlin"]
    path = write_json(tmp_path_factory.mktemp("questions") / "all.json", questions)
    return in_vllm("ask_layers.py", path, VLLM_HOST_IP="127.0.0.1")[0]


def shape_of(layer):
    block = layer["shape"]["block_shape"]
    return Shape(**layer["shape"] | {"block_shape": block and tuple(block)})


@pytest.mark.parametrize("name", SERVERS)
def test_plan_finds_the_layers_that_vllm_builds(planned, answers, name):
    assert isinstance(answers[name], list), answers[name]
    # vLLM hands some checkpoints on to another method, which serves them with the same kernel.
    asked = {replace(shape_of(layer), quant_method=None) for layer in answers[name]}
    assert {replace(shape, quant_method=None) for shape in planned[name].shapes} == asked
    assert planned[name].doubts == ()


def test_every_family_that_plan_is_sure_of_is_tested():
    families = {config["model_type"].removesuffix("_text") for config, _ in SERVERS.values()}
    assert families == set(TESTED_FAMILIES)


@pytest.mark.parametrize(
    "name", ["finer-blocks", "online-fp8", "online-channel", "channel", "channel-lora", "int8"]
)
def test_the_likely_backend_is_the_one_that_vllm_picks_on_hopper(planned, answers, name):
    (layer,), (shape,) = answers[name], planned[name].shapes
    likely = likely_backend(shape, "H100, H200", planned[name].args)
    assert likely.name.upper() in layer["backend"]["name"], json.dumps(layer)


def test_a_layer_that_triton_cannot_serve_has_no_shape(answers):
    (layer,) = answers["marlin-only"]
    assert (layer["shape"], layer["backend"]["flag"]) == (None, None)


@pytest.mark.parametrize("version", OLD_VLLMS)
def test_older_versions_answer_too(in_vllm, planned, tmp_path, version):
    names = "tp", "uneven-ep", "channel"
    questions = {name: (SERVERS[name][0], planned[name].args.for_tuner()) for name in names}
    path = write_json(tmp_path / "some.json", questions)
    answers, _ = in_vllm("ask_layers.py", path, version=version, VLLM_HOST_IP="127.0.0.1")
    for name in names:
        assert isinstance(answers[name], list), answers[name]
        assert list(map(shape_of, answers[name])) == planned[name].shapes


def test_a_dense_model_has_no_layer(answers):
    assert answers["dense"] == []


def test_under_another_backend_the_shape_is_still_the_one_that_triton_would_hold(answers):
    (layer,) = answers["pinned"]
    assert (shape_of(layer).intermediate, shape_of(layer).block_shape) == (192, (64, 64))
    expected = {"name": "MARLIN", "reads_files": False, "flag": "--moe-backend triton"}
    assert layer["backend"] == expected | {"reads_up_to": 0}
