import pytest

from moetune import plan
from moetune._formats.arguments import Role
from moetune._formats.vllm import ENGINE
from moetune._planning.flag_parser import flags_of
from tests.samples import QWEN_FP8, write_json

READS = {"name": "TRITON", "reads_files": True, "flag": None}
IGNORES = {"reads_files": False, "flag": "--moe-backend triton"}


@pytest.fixture(scope="module")
def answers(in_vllm):
    return in_vllm("ask_vllm.py")[0]


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("bf16 alone", READS),
        ("bf16 with FlashInfer", IGNORES | {"name": "FLASHINFER_CUTEDSL"}),
        ("bf16 on triton", READS),
        ("fp8", READS),
        ("int4", IGNORES | {"name": "MARLIN"}),
        ("fp8 on marlin", IGNORES | {"name": "MARLIN"}),
    ],
)
def test_vllms_own_code_names_the_backend_on_hopper(answers, case, expected):
    assert answers["backends"][case] == expected | {"reads_up_to": 0}


def test_a_backend_that_vllm_does_not_have_is_refused(answers):
    assert "--moe-backend tritn" in answers["backends"]["typo"]


def test_no_file_is_made_for_the_batched_kernel(answers):
    assert "not the kernel that moetune times" in answers["backends"]["batched"]


def test_the_webhook_knows_every_backend_that_uses_the_batched_kernel(answers):
    removed = {"pplx"}  # which older versions have
    assert set(answers["batched_backends"]) == set(ENGINE.batched_backends) - removed


def test_the_webhook_knows_every_switch_of_lora(answers):
    """A new switch fails this test, until somebody has decided whether it changes the kernels."""
    flags = {k: {name.replace("_", "-") for name in v} for k, v in answers["lora_flags"].items()}
    assert flags["enabling"] == {flag.name for flag in flags_of("vllm", Role.LORA)}
    harmless = {"enable-embedding-modules", "enable-tower-connector-lora", "specialize-active-lora"}
    assert flags["all"] - harmless == {flag.name for flag in flags_of("vllm", Role.UNTIMED_LORA)}


def test_the_listed_variables_are_vllms(answers):
    older = {"VLLM_ALL2ALL_BACKEND", "VLLM_USE_FLASHINFER_MOE_FP8", "VLLM_USE_FLASHINFER_MOE_FP16"}
    assert set(ENGINE.arguments.variables) - set(answers["variables"]) == older


def test_what_differs_on_other_gpus(answers):
    found = answers["other_gpus"]
    assert found["fp8 on an A100"].startswith("There is nothing to tune on this GPU")
    assert found["shared"] == ["20 GiB of its memory were in use", None]
    assert found["TB/s"] == {"H200": 4.8, "MI300X": 5.3}  # as their data sheets say


def test_the_plan_refines_fp8_blocks_as_vllm_does(answers, tmp_path):
    model = write_json(tmp_path / "config.json", QWEN_FP8)
    ours = {tp: list(plan(model, tp=int(tp))[0].block_shape) for tp in answers["blocks"]}
    assert ours == answers["blocks"]


def test_the_timer_finds_what_a_compile_worker_built(answers):
    assert answers["cache_hits"] == {"noted": 1, "built_early": False, "hits": [True]}


def test_the_tuner_times_the_machine_code_that_a_server_builds(answers):
    served, lean = answers["machine_code"]
    assert lean["bytes"] < served["bytes"]
    assert "HMMA" in served["code"]
    assert lean["code"] == served["code"]


def test_the_reference_passes_the_right_output_only(answers):
    assert answers["reference"] == {
        "right": True,
        "head": True,
        "spoiled": False,
        "poisoned": False,
    }
