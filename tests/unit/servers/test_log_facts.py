import json
import re

import pytest

from moetune_operator._servers.log_facts import LogFacts
from tests.samples import H200_FILE, server_log


def test_a_real_servers_log():
    facts = LogFacts.of(server_log(H200_FILE))
    assert facts.loaded == (f"/etc/moetune/vllm/{H200_FILE}",)
    assert (facts.backends, facts.has_started) == (("TritonExperts",), True)
    assert facts.args.words(with_model=True) == ("--model=/models/moe", "--moe-backend=triton")


def test_nothing_after_the_start_up_counts_since_it_may_be_a_prompt():
    prompt = f"\nUsing configuration from /etc/moetune/vllm/{H200_FILE} for MoE layer."
    assert LogFacts.of(server_log() + prompt).loaded == ()


def test_a_log_that_ends_early_is_not_final():
    assert not LogFacts.of(server_log(H200_FILE).partition("Using configuration")[0]).is_final


def test_the_file_that_was_not_found_is_named():
    paths = f"/etc/moetune/vllm/{H200_FILE}, /vllm/configs/{H200_FILE}"
    line = "Using default MoE config. Performance might be sub-optimal! Config file not found at "
    assert LogFacts.of(f"\x1b[0;36m(Worker)\x1b[0;0m {line}{paths}\r\n").missing == (H200_FILE,)


def test_only_the_top_level_of_the_arguments_counts_and_no_secret_is_kept():
    facts = LogFacts.of(
        "non-default args: {'api_key': ['hunter2'], 'model': 'acme/moe', 'speculative_config': "
        "{'model': 'draft', 'dtype': 'half', 'method': 'mtp'}, 'compilation_config': "
        "CompilationConfig(mode=<Mode.NONE: 0>), 'enable_eplb': True, 'tensor_parallel_size': 8, "
        "'eplb_config': EPLBConfig(window_size=1000, num_redundant_experts=32)}"
    )
    assert " ".join(facts.args.words(with_model=True)) == (
        "--model=acme/moe --tensor-parallel-size=8 --enable-eplb "
        "--eplb-config.num_redundant_experts=32 --speculative-config.method=mtp"
    )
    assert "hunter2" not in repr(facts)


def test_sglangs_log():
    name = "E=257,N=256,device_name=NVIDIA_H200,dtype=fp8_w8a8,block_shape=[128, 128].json"
    facts = LogFacts.of(
        "server_args={'model_path': 'acme/moe', 'tp_size': 8, 'lora_paths': None}\n"
        f"Using MoE kernel config from /etc/moetune/sglang/configs/triton_3_6_0/{name}."
    )
    assert (facts.args.engine, facts.args.words(), facts.wanted) == (
        "sglang",
        ("--tp-size=8",),
        [name],
    )


@pytest.mark.parametrize("prefix", ["", "(Worker_TP0 pid=7) "])
def test_json_logging_reads_like_text(prefix):
    text = re.sub(r"(?m)^.*?\.py:\d+\] ", "", server_log(H200_FILE))
    messages = re.split(r"\n(?!  )", text)  # The table is one message.
    lines = (prefix + json.dumps({"levelname": "INFO", "message": each}) for each in messages)
    assert LogFacts.of("\n".join(lines)) == LogFacts.of(server_log(H200_FILE))


def test_a_table_that_is_cut_off_does_not_make_a_model_dense():
    assert LogFacts.of(server_log().partition("moe   ")[0]).backends is None
    assert LogFacts.of(server_log(moe=None)).backends == ()


def test_what_ray_appends_is_no_part_of_a_line():
    line = f"Using default MoE config. Config file not found at /configs/{H200_FILE}"
    ray = "\x1b[32m [repeated 2x across cluster] (Ray deduplicates logs, see a/b.json)\x1b[0m"
    assert LogFacts.of(line + ray).missing == (H200_FILE,)


def test_sglangs_fallback_to_another_tritons_file_is_not_the_tuned_file():
    new, old = (f"/etc/moetune/sglang/configs/triton_{v}/{H200_FILE}" for v in ("3_6_0", "3_2_0"))
    facts = LogFacts.of(
        f"Config file not found at {new}. Fallback to triton version 3.2.0 and use MoE kernel "
        f"config from {old}. Performance might be sub-optimal!"
    )
    assert (facts.loaded, facts.wanted) == ((), [H200_FILE])


@pytest.mark.parametrize(
    ("overrides", "config"),
    [
        ("{'text_config': {'num_experts': 64}}", {"text_config.num_experts": 64}),
        ("{'rope_scaling': {'factor': 4.0, 'rope_type': 'yarn'}}", {}),
        ("{'llm_config': {'num_experts': 64}}", None),
    ],
)
def test_nested_overrides_in_a_log(overrides, config):
    args = LogFacts.of(f"non-default args: {{'hf_overrides': {overrides}}}").args
    assert (None if args.unknown() else args.layer_flags.config) == config
