"""Runs `moetune tune` and the reuse of its results, on real Ray."""

import json
from dataclasses import replace

from hack.paths import ROOT
from moetune import Result
from moetune._export.sources import MODEL_FOLDER, kept_with_model
from moetune._kernel.protocol import WorkerFactory, Workers
from moetune._records.options import Options
from moetune._tuning import run as tuning
from tests import faulty_engine
from tests.samples import (
    H100_FILE,
    H100_RECORDING,
    QWEN,
    SHAPE,
    write_json,
)


def names(folder):
    return sorted(str(p.relative_to(folder)) for p in folder.rglob("*") if p.is_file())


def test_a_models_folder_is_reused_only_by_an_equal_tuning(moetune, tmp_path, monkeypatch):
    monkeypatch.setenv("MOETUNE_ENGINE_ENV_PYTHONPATH", str(ROOT))
    workers = Workers(WorkerFactory(faulty_engine.__name__, "BackendTimer"), None, needs_gpu=False)
    model, options = (
        write_json(tmp_path / "m" / "config.json", QWEN),
        Options(effort="quick", tokens=[8]),
    )

    def tune():
        return tuning.run(
            [SHAPE], options, tuning.RunContext(workers, earlier=kept_with_model(str(model)))
        )

    first = tune()
    first.write(tmp_path / "tuned")
    done = moetune("export", "tuned", "--to", "model", "--dir", "m")
    assert done.returncode == 0, done.stderr
    kept = model.with_name(MODEL_FOLDER)
    assert names(kept) == [*first.files(), f"result-{first.run}.json"]
    (kept / "result-damaged.json").write_text("{")
    again = tune()
    assert (again.configs_tried, again.files()) == (0, first.files())

    record = kept / f"result-{first.run}.json"
    other = first.model_copy(update={"environment": replace(first.environment, triton_version="1")})
    record.write_text(other.with_shapes(first.shapes).model_dump_json())  # That names its set-ups.
    assert Result.read(record).environment.triton_version == "1"
    assert tune().configs_tried > 0


def test_a_replay_writes_the_files_and_says_what_it_is(moetune, tmp_path):
    done = moetune("tune", "--replay", H100_RECORDING, "--out", "out [x]")
    out = tmp_path / "out [x]"
    assert done.returncode == 0, done.stderr
    assert sorted(path.name for path in out.iterdir()) == [H100_FILE, "result.json"]
    stored = Result.model_validate_json((out / "result.json").read_text())
    assert stored.replay
    assert 0 < stored.configs_tried <= 150
    assert stored.files() == {H100_FILE: (out / H100_FILE).read_text()}
    assert "replay" in json.loads((out / H100_FILE).read_text())["triton_version"]

    assert done.stdout.startswith("REPLAY")
    lines = [line.split() for line in done.stdout.splitlines()]
    assert ["tokens", "before", "(us)", "after", "(us)", "speed-up", "config"] in lines
    last = stored.shapes[0].rows[-1]
    cells = ["4096", f"{last.before_us:.1f}", "864.4", f"{last.speedup:.3f}x"]
    assert cells in [line[:4] for line in lines]
    assert lines[-1][:4] == ["Gain", "over", "the", "server's"]
    assert "configs tried" in done.stderr
    assert "\x1b" not in done.stderr


def test_no_gpu_gives_one_message(moetune, tmp_path):
    model = write_json(tmp_path / "config.json", QWEN)
    done = moetune("tune", model, "--out", "out", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 2
    progress, message = done.stderr.splitlines()
    assert "starting" in progress
    assert message.startswith("moetune: No GPU is visible")
