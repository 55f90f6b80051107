import subprocess

import pytest

from hack.paths import SGLANG, VLLM
from moetune import Shape, plan
from moetune._formats.sglang import ENGINE
from moetune._records.options import Options
from moetune_operator._injection.init_containers import build_merger
from tests.samples import FAST, H200, QWEN_FP8, result, write_json

KIMI = Shape(experts=16, top_k=6, hidden=2048, intermediate=1408)
UP = {"BLOCK_SIZE_M": 32, "BLOCK_SIZE_N": 64, "num_stages": 5, "USE_TMA": False}
DOWN = {"BLOCK_SIZE_M": 32, "BLOCK_SIZE_N": 32, "num_stages": 2, "USE_TMA": True}


def merge(ours, merged, path=f"{VLLM}/bin:/usr/bin:/bin"):
    """The init container's own command, beside the real package."""
    command = build_merger({}, "volume", ENGINE)["command"][:-2]
    env = {"PATH": path, "PYTHONPATH": str(SGLANG)}
    subprocess.run([*command, ours, merged], env=env, check=True)
    return sorted(str(file.relative_to(merged)) for file in merged.rglob("*"))


@pytest.fixture(scope="module")
def answers(in_vllm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sglang")
    result([KIMI], H200, options=Options(engine="sglang")).write(folder / "ours")
    merge(folder / "ours", folder / "merged")
    how = {"TRITON_INTERPRET": "1", "TORCHDYNAMO_DISABLE": "1"}
    return in_vllm("drive_sglang.py", folder / "merged", **how)[0]


@pytest.mark.parametrize(
    "case", ["no file", "bundled", "bundled down", "per channel", "int8", "int4"]
)
def test_the_loader_takes_both_winners_and_changes_nothing_else(answers, case):
    answer = answers["apart"][case]
    assert answer["changed"] == list(range(49, 81))
    up, down = answer["at 64"]
    assert (up.items() >= UP.items(), down.items() >= DOWN.items()) == (True, True)
    assert answer["audited"] == ["32x64x64 g1 w4 s5, down 32x32x64 g8 w8 s2", False]


def test_without_a_down_file_the_up_config_serves_both(answers):
    alone = answers["alone"]["no file"]
    assert (alone["down file"], alone["at 64"][0]) == (False, alone["at 64"][1])
    assert alone["changed"] == answers["alone"]["bundled down"]["changed"] == list(range(49, 81))


def test_the_merged_folder_hides_no_bundled_file(answers):
    assert answers["merged"] == {"bundled kept": True, "ours": FAST.settings() | {"USE_TMA": False}}


def test_the_merge_leaves_a_folder_that_sglang_can_read_whatever_is_missing(tmp_path):
    assert "configs/triton_3_6_0" in merge(tmp_path / "no-config-map", tmp_path / "a")
    (tmp_path / "bin").mkdir()
    for program in ("sh", "mkdir"):
        (tmp_path / "bin" / program).symlink_to(f"/bin/{program}")
    assert merge(tmp_path, tmp_path / "b", path=str(tmp_path / "bin")) == ["configs"]


def test_its_kernels_agree_with_the_reference_unless_k_passes_the_block(answers):
    wrong = {
        (case, config): outcome
        for case, outcomes in answers["runs"].items()
        for config, outcome in outcomes.items()
        if outcome != "right"
    }
    assert wrong == {("blocks", "deep"): "wrong output"}
    assert [case for case, ran in answers["runs"].items() if "apart" not in ran] == ["int4"]


def test_tma_is_not_tried_where_scales_go_by_token(answers):
    assert answers["TMA"] == ["no file", "bundled", "bundled down"]


def test_the_plan_refines_fp8_blocks_as_sglang_does(answers, tmp_path):
    model = write_json(tmp_path / "config.json", QWEN_FP8)
    for tp, theirs in answers["blocks"].items():
        (shape,) = plan(model, tp=int(tp), engine="sglang")
        ours = shape.down_block_shape and [list(shape.block_shape), list(shape.down_block_shape)]
        assert ours == theirs
    assert answers["blocks"]["8"] == [[32, 128], [128, 32]]
