"""One rank of a tiny model on our random weights, in the real vLLM's layers."""

import pytest

from moetune._base.plugin_folder import write_plugin
from moetune._plugin.layer import UNQUANTIZED
from moetune._plugin.table import TRITON_EXPERTS, Layer, Range, Table, file_name, file_text
from moetune._records.verification import MAX_OUTPUT_ERROR
from tests.samples import BLOCK_FP8, H100, QWEN, write_json

TINY = QWEN | {
    "torch_dtype": "float16",  # Triton's interpreter has no bfloat16.
    **dict.fromkeys(["hidden_size", "intermediate_size", "moe_intermediate_size"], 128),
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 256,
}
DENSE_LAYERS = [
    f"model.layers.{layer}.{name}"
    for layer in (0, 1)
    for name in ("mlp.gate", *(f"self_attn.{letter}_proj" for letter in "qkvo"))
]
FP8 = TINY | {"quantization_config": BLOCK_FP8 | {"modules_to_not_convert": DENSE_LAYERS}}
TP, DP = {"tensor_parallel_size": 2}, {"data_parallel_size": 2}
CASES = {
    "tp": [TINY, TP],
    "dp": [TINY, DP],
    "ep": [TINY, TP | DP | {"enable_expert_parallel": True}],
    "tp and ep": [TINY, TP | {"enable_expert_parallel": True}],
    "fp8": [FP8, TP],
    "padded": [FP8, TP, "padded", "fp8"],
    "fp8 for fp16": [FP8, TP, None, "tp"],
    "int8 while loading": [TINY, TP | {"quantization": "int8_per_channel_weight_only"}, None, "tp"],
}
FAULTS = ("one expert", "swapped", "w13", "w2")
CASES |= {fault: [FP8, TP, fault, "fp8"] for fault in FAULTS}
WITH_PLUGIN = ("tp", "tp and ep", "fp8", "dp")


@pytest.fixture(scope="module")
def ran(in_vllm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cases")
    write_plugin(folder)
    tile = {"rows": 16, "columns": 128, "warps": 4}
    tiles = {f"{side}.{key}": tile[key] for side in ("up", "down") for key in tile}
    for experts, width, kind in (
        (8, 64, UNQUANTIZED),
        (8, 64, "fp8 by 64x64"),
        (4, 128, UNQUANTIZED),
    ):
        layer = Layer(experts, 8, 2, 128, width, "silu", "float16", kind)
        table = Table(H100, layer, TRITON_EXPERTS, "", "", (Range(3, 8, "decode", tiles),))
        (folder / file_name(table)).write_text(file_text(table))
    # Last, since the plugin stays once it is installed.
    cases = CASES | {f"{name}, plugin": [*CASES[name], str(folder), name] for name in WITH_PLUGIN}
    settings = {"TRITON_INTERPRET": "1", "VLLM_HOST_IP": "127.0.0.1"}
    path = write_json(folder / "cases.json", cases)
    return in_vllm("drive_one_rank.py", path, beside=[folder], **settings)[0]


def test_the_experts_of_every_layout_give_outputs_to_compare(ran):
    stock = [name for name, case in CASES.items() if len(case) == 2]
    assert {name: ran[name]["error"] for name in stock} == dict.fromkeys(stock, 0)


def test_a_rank_has_its_share_of_the_layer_and_the_tokens_of_all_data_parallel_ranks(ran):
    shares = {name: (ran[name]["width"], len(ran[name]["routed"])) for name in ("tp", "dp", "ep")}
    assert shares == {"tp": (64, 4), "dp": (64, 8), "ep": (128, 8)}


def test_the_absent_data_parallel_ranks_report_the_same_batch(ran):
    assert ran["dp"]["batches"] == [4, 4]


def test_tokens_spread_over_the_experts(ran):
    assert len({tuple(each) for each in ran["tp"]["routed"]}) == 4
    assert ran["dp"]["routed"][:4] != ran["dp"]["routed"][4:]


def test_the_weights_are_the_same_however_a_backend_holds_them(ran):
    assert (ran["fp8"]["width"], ran["padded"]["width"]) == (64, 128)
    assert ran["padded"]["error"] < MAX_OUTPUT_ERROR / 2
    assert ran["int8 while loading"]["error"] < MAX_OUTPUT_ERROR / 2
    assert ran["fp8 for fp16"]["error"] < MAX_OUTPUT_ERROR  # Here the weights are rounded too.


@pytest.mark.parametrize("name", WITH_PLUGIN)
def test_the_plugin_takes_a_models_own_layers_and_gives_their_outputs(ran, name):
    ours = ran[f"{name}, plugin"]
    assert ours["backend ran"] == (name == "dp")
    assert ours["error"] < (MAX_OUTPUT_ERROR / 2 if name == "fp8" else 0.01)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_expert_swapped_rows_and_one_wrong_scale_are_found(ran, fault):
    assert ran[fault]["error"] > MAX_OUTPUT_ERROR
