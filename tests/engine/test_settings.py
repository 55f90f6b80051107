"""What the real vLLM makes of a server's flags, drafts included, on Hopper and on Blackwell."""

import json

import pytest

from moetune._planning.drafts import draft_files, with_local_draft
from moetune._planning.server_args import ServerArgs
from tests.samples import EAGLE, write_json
from tests.samples import WHOLE_MODEL as MODEL

BF16 = {key: value for key, value in MODEL.items() if key != "quantization_config"}


def speculating(method, draft, **more):
    config = {"method": method, "model": "acme/draft", "num_speculative_tokens": 2}
    args = ServerArgs.parse("vllm", ["-sc", json.dumps(config)])
    files = draft_files("acme/draft", {"config.json": draft})
    return MODEL, with_local_draft(args, files).words(with_step=True), {"files": files} | more


@pytest.fixture(scope="module")
def answers(in_vllm, tmp_path_factory):
    parallel, on_b200 = ["-dp=2", "-ep"], {"settings": True, "blackwell": True}
    ngram = ["--spec-method=ngram", "--spec-tokens=2", "--speculative-config.prompt_lookup_max=3"]
    questions = {
        "H100": (MODEL, []),
        "plain": (MODEL, [], {"settings": True}),
        "eagle": speculating("eagle3", EAGLE),
        "eagle's settings": speculating("eagle3", EAGLE, settings=True),
        "MoE draft": speculating("draft_model", MODEL | {"moe_intermediate_size": 256}),
        "ngram": (MODEL, ngram),
        "H100, pinned": (BF16, [*parallel, "--moe-backend=triton"], {"settings": True}),
        "H100, by itself": (BF16, parallel, {"settings": True}),
        # Last, since the GPU stays changed.
        "B200, by itself": (BF16, parallel, on_b200),
        "B200, pinned": (BF16, [*parallel, "--moe-backend=triton"], on_b200),
        "B200": (MODEL, ["--moe-backend=cutlass"], {"blackwell": True}),
    }
    path = write_json(tmp_path_factory.mktemp("questions") / "all.json", questions)
    found = in_vllm("ask_layers.py", path, VLLM_HOST_IP="127.0.0.1")[0]
    assert [each for each in found.values() if isinstance(each, str)] == []
    return found


def test_cutlass_hands_small_batches_to_triton_only_on_blackwell(answers):
    found = [answers[gpu][0]["backend"] for gpu in ("H100", "B200")]
    assert [(each["name"], each["reads_files"], each["reads_up_to"]) for each in found] == [
        ("VLLM_CUTLASS", False, 0),
        ("VLLM_CUTLASS", None, 32),
    ]


def test_a_server_with_a_draft_model_has_its_own_layers_and_those_of_the_draft(answers):
    assert answers["eagle"] == answers["ngram"] == answers["H100"]
    assert [each["shape"]["intermediate"] for each in answers["MoE draft"]] == [768, 256]


def test_speculation_changes_the_tokens_of_a_step_and_its_graphs(answers):
    plain, eagle = answers["plain"], answers["eagle's settings"]
    assert (plain["tokens_per_sequence"], eagle["tokens_per_sequence"]) == (1, 3)
    assert (3 in plain["graph_sizes"], 3 in eagle["graph_sizes"]) == (False, True)
    assert (plain["max_length"], plain["site_packages"].endswith("site-packages")) == (40960, True)


def test_a_pinned_backend_changes_the_all_to_all_backend_on_blackwell(answers):
    found = [
        answers[f"{gpu}, {how}"] for gpu in ("H100", "B200") for how in ("by itself", "pinned")
    ]
    default, own = "allgather_reducescatter", "flashinfer_nvlink_one_sided"
    assert [each["all_to_all"] for each in found] == [default, default, own, default]
