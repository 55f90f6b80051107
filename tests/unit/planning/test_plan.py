import json
from functools import partial

import pytest
from huggingface_hub import hf_hub_download

from moetune import MoetuneError, Shape, plan
from moetune._base.errors import UnreachableError
from moetune._formats.vllm import file_name
from moetune._planning import source
from tests.hub import TOKEN
from tests.samples import BLOCK_FP8, DENSE, H100, QWEN, QWEN_FP8, SHAPE, write_json


@pytest.fixture
def plan_of(tmp_path):
    return lambda config, **how: plan(write_json(tmp_path / "config.json", config), **how)


def without(config, *names):
    return {name: value for name, value in config.items() if name not in names}


def test_tp_divides_the_experts_width(plan_of):
    assert plan_of(QWEN) == [SHAPE]
    assert plan_of(QWEN, tp=2, dp=2) == [
        Shape(experts=128, top_k=8, hidden=2048, intermediate=192, ranks=4)
    ]


def test_ep_divides_the_experts_and_uneven_ranks_need_two_files(plan_of):
    shapes = plan_of(QWEN | {"num_experts": 60}, tp=8, ep=True)
    assert [(s.experts, s.routed_experts, s.intermediate) for s in shapes] == [
        (8, 60, 768),
        (7, 60, 768),
    ]


@pytest.mark.parametrize(("tp", "block"), [(1, 128), (2, 128), (4, 64), (8, 32)])
def test_fp8_blocks_get_finer_with_the_rank(plan_of, tp, block):
    (shape,) = plan_of(QWEN_FP8, tp=tp)
    assert file_name(shape, H100) == (
        f"E=128,N={768 // tp},device_name=NVIDIA_H100_80GB_HBM3,"
        f"dtype=fp8_w8a8,block_shape=[{block},{block}].json"
    )


def test_quantisation_outside_a_nested_config_counts(plan_of):
    nested = {
        "vision_config": {"hidden_size": 1152, "intermediate_size": 4304},
        "text_config": QWEN,
        "quantization_config": BLOCK_FP8,
    }
    assert plan_of(nested) == plan_of(QWEN_FP8)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (
            {"num_local_experts": 8, "num_experts_per_tok": 2}
            | {"hidden_size": 4096, "intermediate_size": 14336, "torch_dtype": "float16"},
            [Shape(experts=8, top_k=2, hidden=4096, intermediate=14336, dtype="float16")],
        ),
        (
            {
                "d_model": 64,
                "ffn_config": {"moe_num_experts": 4, "moe_top_k": 2, "ffn_hidden_size": 96},
            },
            [Shape(experts=4, top_k=2, hidden=64, intermediate=96)],
        ),
        (
            QWEN | {"mlp_hidden_act": "relu2", "moe_latent_size": 1024},
            [
                Shape(
                    experts=128,
                    top_k=8,
                    hidden=1024,
                    intermediate=768,
                    gated=False,
                    activation="relu2",
                )
            ],
        ),
        (
            QWEN | {"moe_intermediate_size": [768, 768, 512]},
            [SHAPE, Shape(experts=128, top_k=8, hidden=2048, intermediate=512)],
        ),
    ],
    ids=["plain", "ffn-section", "latent-and-not-gated", "per-layer"],
)
def test_families_of_config(plan_of, config, expected):
    assert plan_of(config) == expected


@pytest.mark.parametrize(
    ("config", "how", "message"),
    [
        (DENSE, {}, "dense model"),
        (DENSE | {"num_experts": None, "top_k_experts": None}, {}, "dense model"),
        (QWEN | {"num_experts": 0}, {}, "dense model"),
        ({"hello": 1}, {}, "no model config"),
        (without(QWEN, "num_experts_per_tok"), {}, "num_experts_per_tok"),
        (without(QWEN, "num_experts"), {}, "number of experts"),
        (QWEN | {"num_experts": "many"}, {}, "num_experts is 'many'"),
        (QWEN | {"num_experts": 4}, {}, "top-k 8 is more than the 4 experts"),
        (QWEN | {"hidden_size": 10**9}, {}, "hidden"),
        (QWEN | {"quantization_config": {"quant_method": "mxfp4"}}, {}, "mxfp4"),
        (QWEN_FP8 | {"expert_dtype": "fp4"}, {}, "mxfp4"),
        (QWEN, {"tp": 5}, "TP 5 does not divide the experts' intermediate size 768"),
        (QWEN | {"quantization_config": {"quant_method": "gguf"}}, {}, "gguf.*--quantization"),
        (without(QWEN, "moe_intermediate_size"), {}, "moe_intermediate_size.*model.shape"),
        (QWEN, {"redundant_experts": 8}, "need expert parallelism"),
        (QWEN | {"moe_intermediate_size": [768] * 513}, {}, "lists more than 512 layers"),
        (QWEN | {"block_configs": [{"block_type": "moe"}] * 513}, {}, "more than 512 layers"),
        (QWEN, {"tp": 0}, "greater than or equal to 1"),
        (QWEN, {"tp": 256, "ep": True}, "more ranks than the model's 128 experts"),
        (QWEN_FP8, {"tp": 16}, "128x128 fp8 blocks"),
    ],
)
def test_what_cannot_be_tuned_is_named(plan_of, config, how, message):
    with pytest.raises(MoetuneError, match=message):
        plan_of(config, **how)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(tmp_path, encoding):
    text = json.dumps(QWEN | {"hidden_act": "SiLU"}, indent=2).replace("\n", "\r\n")
    (tmp_path / "Config.JSON").write_bytes(text.encode(encoding))
    assert plan(tmp_path) == [SHAPE]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"a": 1,\n}', "not valid JSON.*line 2"),
        (b"", "not valid JSON"),
        (b"[]", "no JSON object"),
        (b"[" * 100_000, "not valid JSON"),
        (b"\x1f\x8b broken", "Cannot read"),
        (b" " * (17 * 2**20), "limit of 16 MiB"),
    ],
    ids=["syntax", "empty", "list", "deep", "gzip", "huge"],
)
def test_a_broken_file_is_named(tmp_path, content, message):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(MoetuneError, match=message):
        plan(tmp_path)


def test_json_output_from_the_hub(moetune, hub):
    args = ("plan", "acme/moe-fp8", "--tp", 4, "--device-name", "NVIDIA H200 NVL", "--json")
    assert json.loads(moetune(*args, HF_ENDPOINT=hub).stdout) == {
        "shapes": [
            {
                "experts": 128,
                "top_k": 8,
                "hidden": 2048,
                "intermediate": 192,
                "gated": True,
                "dtype": "fp8_w8a8",
                "block_shape": [64, 64],
                "file": "E=128,N=192,device_name=NVIDIA_H200,"
                "dtype=fp8_w8a8,block_shape=[64,64].json",
                "backend": "Triton",
                "reads_file": True,
            }
        ],
        "unsure": [],
    }


def test_a_token_opens_a_gated_model(moetune, hub):
    assert "E=128 N=768" in moetune("plan", "acme/gated", HF_ENDPOINT=hub, HF_TOKEN=TOKEN).stdout


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["acme/dense"], "Cannot tune acme/dense: it is a dense model"),
        (["acme/typo"], "Unknown model acme/typo"),
        (["not a name"], "Unknown model not a name"),
        (["./missing"], "no file or folder ./missing"),
        (["acme/gated"], "is gated"),
        (["acme/empty"], "has no config.json"),
        (["acme/nvfp4"], "nvfp4"),
        (["acme/403"], "answered 403 for hf_quant_config.json"),
        (["acme/moe", "--revision", "v9"], "no revision v9"),
        (["acme/moe", "--tp", "7"], "TP 7 does not divide"),
    ],
)
def test_bad_input_gives_one_line_and_exit_code_2(moetune, hub, args, message):
    done = moetune("plan", *args, HF_ENDPOINT=hub)
    assert (done.returncode, done.stdout) == (2, "")
    (line,) = done.stderr.splitlines()
    assert message in line


@pytest.mark.parametrize("status", [429, 503])
def test_a_hub_that_withholds_the_second_file_gives_no_plan(hub, tmp_path, monkeypatch, status):
    download = partial(hf_hub_download, endpoint=hub, cache_dir=tmp_path)
    monkeypatch.setattr(source, "hf_hub_download", download)
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the client's own retries
    with pytest.raises(UnreachableError, match=str(status)):
        plan(f"acme/{status}")


def test_a_cached_model_is_planned_offline(moetune, hub):
    online = moetune("plan", "acme/moe", HF_ENDPOINT=hub).stdout
    assert moetune("plan", "acme/moe", HF_HUB_OFFLINE="1").stdout == online != ""


def test_an_unreachable_hub_is_not_called_an_unknown_model(moetune):
    done = moetune("plan", "acme/moe")
    assert done.returncode == 2
    (line,) = done.stderr.splitlines()
    assert "Cannot get acme/moe from the Hugging Face hub" in line
