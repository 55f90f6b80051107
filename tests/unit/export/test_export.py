import json
import sys
from dataclasses import replace

import pytest
import yaml

from moetune import MoetuneError
from moetune._export.run import export
from moetune._export.sources import find_results
from moetune._export.targets import Target
from moetune._records.options import Options
from moetune._store.runs import open_store
from tests.samples import (
    FAST,
    H100_FILE,
    H200,
    H200_FILE,
    SHAPE,
    SLOW,
    result,
    with_plugin,
    work_of,
)
from tests.world import World

OTHER = FAST._replace(stages=2)


def names(folder):
    return sorted(str(p.relative_to(folder)) for p in folder.rglob("*") if p.is_file())


def test_nothing_is_overwritten_unless_asked_and_then_nothing_is_lost(tmp_path):
    runs = [result(), result(device=H200)]
    (tmp_path / H200_FILE).write_text("theirs")
    with pytest.raises(MoetuneError, match="would be replaced, so nothing was written"):
        export(runs, Target.VLLM, tmp_path)
    assert names(tmp_path) == [H200_FILE]
    export(runs, Target.VLLM, tmp_path, force=True)
    assert f"Unchanged: {tmp_path / H200_FILE}" in export(runs, Target.VLLM, tmp_path)
    export([result(device=H200, winner=OTHER)], Target.VLLM, tmp_path, force=True)
    assert (tmp_path / f"{H200_FILE}.old").read_text() == "theirs"
    assert (tmp_path / f"{H200_FILE}.old1").read_text() == runs[1].files()[H200_FILE]


@pytest.mark.parametrize("target", [Target.VLLM, Target.KERNELS, Target.MODEL])
def test_the_plugins_file_is_written_or_said_to_be_left_out(tmp_path, target):
    lines = export([with_plugin(result())], target, tmp_path)
    is_written = any("moetune-table," in name for name in names(tmp_path))
    is_said = any("tables are left out" in line for line in lines)
    assert (is_written, is_said) == (target is Target.MODEL, target is not Target.MODEL)


def test_a_device_name_chooses_a_run_and_never_renames_one(tmp_path):
    runs = [result(), result(device=H200)]
    with pytest.raises(MoetuneError, match="never filed under another device"):
        export(runs, Target.VLLM, tmp_path, device_name="NVIDIA H100 PCIe", force=True)
    export(runs, Target.VLLM, tmp_path, device_name=" nvidia-h200 ")
    assert names(tmp_path) == [H200_FILE]


def test_two_runs_for_one_file_need_a_choice(tmp_path):
    first, second = result(), result(winner=OTHER)
    with pytest.raises(MoetuneError, match=f"--run: {first.run} .*{second.run}"):
        export([first, second], Target.VLLM, tmp_path)
    export([first, second], Target.VLLM, tmp_path, run=second.run[:6].upper())
    assert (tmp_path / H100_FILE).read_text() == second.files()[H100_FILE]


@pytest.mark.parametrize(
    ("run", "target", "message"),
    [
        (result(replay=True), Target.VLLM, "is a replay"),
        (result(options=Options(engine="sglang")), Target.KERNELS, "results of vLLM only"),
        (result(), Target.SGLANG, "results of SGLang only"),
    ],
)
def test_what_does_not_belong_there_is_refused(tmp_path, run, target, message):
    with pytest.raises(MoetuneError, match=message):
        export([run], target, tmp_path)
    assert names(tmp_path) == []


def test_a_file_that_gains_nothing_is_not_planted_in_an_engine(tmp_path):
    assert "nothing is written" in export([result(winner=None)], Target.VLLM, tmp_path)[-1]
    assert names(tmp_path) == []


@pytest.mark.parametrize(
    ("dtype", "block_m", "replaced"),
    [("bfloat16", 4, True), ("float16", 8, True), ("bfloat16", 16, False), ("fp8_w8a8", 4, False)],
)
def test_vllms_own_folder_gets_no_tile_on_which_its_lora_kernels_fail(
    tmp_path, dtype, block_m, replaced
):
    winner = FAST._replace(block_m=block_m)
    done = result([replace(SHAPE, dtype=dtype)], winner=winner)
    lines = export([done], Target.VLLM, tmp_path)
    written = json.loads((tmp_path / done.shapes[0].file).read_text())
    assert written["8"] == (SLOW if replaced else winner).settings()
    assert any("lower than 16 rows" in line for line in lines) == replaced


def test_the_kernels_cache_gets_an_early_vllms_form(moetune, tmp_path):
    shape = replace(SHAPE, dtype="fp8_w8a8", block_shape=(64, 64))
    winner = FAST._replace(block_m=8, extra=(("USE_TMA", False),))
    result([shape], "NVIDIA H200 NVL", winner=winner).write(tmp_path / "tuned")
    done = moetune("export", "tuned", "--to", "Kernels")
    assert "unconfirmed" in done.stdout
    folder = tmp_path / "hf/hub/models--RedHatAI--moe/blobs/configs"
    start = "E=128,N=768,device_name=NVIDIA_H200_NVL,dtype=fp8_w8a8,block_shape="
    assert names(folder) == [f"{start}[64, 64].json", f"{start}[64,64].json"]
    content = json.loads((folder / names(folder)[0]).read_text())
    assert content == {"8": FAST._replace(block_k=64).settings()}


def test_results_are_found_in_a_folder_a_store_and_one_run_of_it(tmp_path):
    first, second = result(), result(device=H200)
    first.write(tmp_path / "tuned")
    store = open_store(str(tmp_path / "store"))
    address = store.put("team", first)
    store.put("other", second)
    for source in ("tuned", "tuned/result.json", address):
        assert find_results(str(tmp_path / source)) == [first]
    assert find_results(str(tmp_path / "store")) == [second, first]
    (tmp_path / "empty").mkdir()
    with pytest.raises(MoetuneError, match="There is no result of moetune in"):
        find_results(str(tmp_path / "empty"))


def test_saved_config_maps_give_the_run_that_is_served(tmp_path):
    world = World()
    world.succeed()
    world.edit(retune="again")
    served = world.succeed(winner=OTHER)
    saved = tmp_path / "saved.yaml"
    saved.write_text(yaml.safe_dump({"kind": "List", "items": list(world.config_maps.values())}))
    assert find_results(str(saved)) == [served]
    saved.write_text(yaml.safe_dump(world.config_maps["qwen3-moetune"]))
    with pytest.raises(MoetuneError, match="kubectl get configmaps -l"):
        find_results(str(saved))


def test_a_job_may_reuse_what_its_claim_holds():
    claim = {"name": "models", "path": "/qwen/", "reuseTuned": True}
    world = World(model={"claim": claim})
    layer = {"experts": 128, "topK": 8, "hidden": 2048, "intermediate": 768}
    world.end(output=json.dumps([layer]))
    assert work_of({"spec": world.pod}).model_folder == "/mnt/model/qwen"
    mounted = {"name": "model", "persistentVolumeClaim": {"claimName": "models", "readOnly": True}}
    assert mounted in world.pod["volumes"]


def test_no_engine_is_named(moetune, tmp_path):
    result().write(tmp_path)
    done = moetune("export", ".", "--to", "vllm", MOETUNE_ENGINE_PYTHON=sys.executable)
    assert (done.returncode, "vLLM is not installed" in done.stderr) == (2, True)
