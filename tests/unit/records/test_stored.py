"""What a release stored must open whole. Never write the samples in tests/stored again."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.search_quality import ReplayBenchmarker
from moetune import Result
from moetune._base.schema import digest
from moetune._export.sources import find_results
from moetune._formats.engines import ENGINES
from moetune._records.options import Options
from moetune._store.runs import open_store
from moetune._tuning.checkpoint import Checkpoint
from moetune._tuning.hooks import SearchHooks
from moetune._tuning.replay import read_recording
from moetune._tuning.shape import fingerprint, tune_shape
from moetune_operator._resource.status import Status
from moetune_operator._tasks.manifests import NOTES_ANNOTATION, JobAnnotation
from tests.samples import FAST, H100_FILE, H100_RECORDING, IMAGE, SHAPE, environment, write_json
from tests.world import World

STORED = Path(__file__).parents[2] / "stored"
# By sample: the run's name, its fingerprint, a digest of its files' content, and its speed-up.
RESULTS = {
    "1": ("330207e949a9", "7adf5650533a0bac", "5cc27f57c07c13ef", 1.063),
    "1-compared": ("2a601726d1ee", "33ec3e8a3b602ee3", "09fa1e4a4d86aad2", 1.139),
    "1-down": ("af8857f9b53d", "dd8d5d0408d61b19", "dfd3618b43d1aa7c", 1.111),
    "1-lora": ("73cf0add072d", "b5ae837d757487d3", "5b7a586027ac567f", 1.087),
    "1-replay": ("42a938af9151", "d5b4d0d456bd332b", "8e12a43756bae95f", 1.03),
    "1-sglang": ("971d1c976698", "3212a94582da0fdb", "8f6187855a4c22b8", 1.258),
}
IN_STORE = {"971d1c976698", "af8857f9b53d", "dc7ac45310c8"}


def load(name):
    return json.loads((STORED / name).read_text())


def leaves(value, *place):
    if isinstance(value, dict | list):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(each, *place, key)
    else:
        yield place, value


def is_whole(stored, model):
    """Keys that format 2 has in another place are checked by the tests of the migration."""
    kept = {
        (k, v)
        for k, v in leaves(stored)
        if not {"format_version", "decode", "verifications"} & {*k}
    }
    return kept <= set(leaves(json.loads(model.model_dump_json())))


@pytest.fixture
def _another_renderer(monkeypatch):
    for name, engine in ENGINES.items():
        changed = replace(engine, file_text=lambda *args, old=engine.file_text: old(*args) + "\n")
        monkeypatch.setitem(ENGINES, name, changed)


@pytest.mark.parametrize("name", RESULTS)
def test_a_result_opens_whole_with_the_same_name_fingerprint_and_files(name):
    result = Result.read(STORED / f"result-{name}.json")
    content = {path: json.loads(text) for path, text in result.files().items()}
    key = fingerprint(result.environment, result.shapes[0].shape, result.options)
    assert is_whole(load(f"result-{name}.json"), result)
    assert (result.run, key, digest(content), round(result.speedup, 3)) == RESULTS[name]
    again = Result.from_json(result.model_dump_json())
    assert (again, again.run, again.format_version) == (result, result.run, 2)


def test_a_store_gives_its_runs_by_name_and_by_fingerprint():
    store = open_store(str(STORED / "store-1"), write=False)
    assert {result.run for result in store.everything()} == IN_STORE
    (replay,) = store.reusable("by_fingerprint/561048885982e057", replay=True)
    assert replay.shapes[0].file == H100_FILE
    assert store.reusable("team/35d956c7796f5fa5", replay=False)[0].run == RESULTS["1-down"][0]


def test_a_run_of_an_older_method_opens_but_does_not_stand_in_for_a_new_tuning():
    store = open_store(str(STORED / "store-1"), write=False)
    assert store.find("561048885982e057", replay=True) is None
    assert not Result.read(STORED / "result-1.json").is_reusable


@pytest.mark.usefixtures("_another_renderer")
def test_another_layout_of_the_files_renames_and_hides_no_run(tmp_path):
    assert {result.run for result in find_results(str(STORED / "store-1"))} == IN_STORE
    job = load("tuned-job-1.json")
    saved = write_json(tmp_path / "saved", {"kind": "List", "items": [*job["configMaps"].values()]})
    assert [each.run for each in find_results(str(saved))] == [job["status"]["devices"][0]["run"]]


def test_a_stored_run_that_cannot_be_read_is_left_and_reported(tmp_path, caplog):
    folder = shutil.copytree(STORED / "store-1", tmp_path / "store")
    (path,) = folder.glob("replays/**/result.json")
    write_json(path, json.loads(path.read_text()) | {"format_version": 3})
    assert {result.run for result in find_results(str(folder))} == IN_STORE - {path.parent.name}
    assert (path.parent.name in caplog.text, path.exists()) == (True, True)


def test_a_checkpoint_opens_whole_and_its_search_goes_on():
    stored, recording = load("checkpoint-1.json"), read_recording(H100_RECORDING)
    checkpoint = Checkpoint.model_validate(stored)
    assert is_whole(stored, checkpoint)
    options, notes = Options(tokens=(512, 4096), effort="quick"), []
    key = fingerprint(recording.environment, recording.shape, options)
    hooks = SearchHooks(lambda _, text: notes.append(text), lambda _, n: checkpoint.timings(key, n))
    assert tune_shape(ReplayBenchmarker(recording), recording.shape, options, hooks).won
    assert "resuming after 23 configs" in notes


def test_a_running_job_is_taken_over_with_its_notes():
    stored, world = load("running-job-1.json"), World()
    ((name, job),) = stored["jobs"].items()
    text = job["metadata"]["annotations"][NOTES_ANNOTATION]
    assert JobAnnotation.model_validate_json(text).annotations == {NOTES_ANNOTATION: text}
    world.jobs, world.reports = stored["jobs"], stored["reports"]
    world.settle()
    assert (list(world.jobs), world.report) == ([name], {"checkpoint": "half"})
    world.succeed()
    assert world.condition("Ready") == ("True", "Tuned")


def test_an_early_run_record_is_served():
    record, world = load("record-1.json"), World()
    world.config_maps[record["metadata"]["name"]] = record
    world.settle()
    stored = json.loads(record["data"]["run.json"])["result"]["shapes"][0]["configs"]
    assert stored.items() <= json.loads(world.served()[IMAGE][H100_FILE]).items()


def tuned_job(edit=None):
    """Return the stored job as an operator finds it, after `edit` has changed each run record."""
    stored, world = load("tuned-job-1.json"), World()
    world.spec, world.generation = stored["spec"], stored["generation"]
    world.status, world.config_maps = Status.model_validate(stored["status"]), stored["configMaps"]
    world.jobs, world.reports = {}, {}
    for body in world.config_maps.values():
        if edit and "run.json" in body["data"]:
            record = json.loads(body["data"]["run.json"])
            edit(record)
            body["data"]["run.json"] = json.dumps(record)
    before = json.loads(json.dumps(world.config_maps))
    world.settle()
    return world, before


def test_a_tuned_job_stays_as_it_is():
    world, before = tuned_job()
    mounted = world.config_maps.pop(name := world.status.mounts[0].config_map)
    assert mounted["binaryData"].keys() == before["qwen3-moetune"]["data"].keys()
    assert (world.config_maps, world.jobs) == (before, {})
    status, stored = world.status.manifest(), load("tuned-job-1.json")["status"]
    assert status["mounts"][0].pop("layouts")[0]["gpus"] == 1
    assert (status.pop("gain"), status["devices"][0].pop("gain")["over"]) == ("1.25x", "TRITON")
    assert (status["mounts"][0].pop("configMap"), bool(status["devices"][0].pop("setup"))) == (
        name,
        True,
    )
    assert status | {"filesChanged": stored["filesChanged"]} == stored


@pytest.mark.parametrize("edit", [{"format_version": 9}, {"from_the_future": 1}])
def test_an_unreadable_record_is_reported_and_never_deleted(edit):
    world, before = tuned_job(lambda record: record.update(edit))
    assert ".run cannot be read, and is kept: " in world.status.message
    new = world.succeed(winner=FAST._replace(stages=7))
    assert (world.served(), world.condition("Ready")[0]) == ({IMAGE: new.files()}, "True")
    assert all(world.config_maps[name] == body for name, body in before.items() if ".run" in name)


def test_new_fields_make_no_earlier_run_unfindable():
    assert fingerprint(environment(), SHAPE, Options()) == "d9858316dc0e099e"
    world = World(devices=[{"name": "a", "nodeSelector": {"a": "b"}}])
    assert world.task_requests[0].job_template.request == "8140f6f5252d7e378e0049f23b46d09f"
