"""vLLM's `_down` file, on a simulated kernel."""

import json
from dataclasses import replace

import pytest

from moetune._kernel.config import Config, ConfigByTokens
from moetune._kernel.setup import DownFile
from moetune._output.text import cells
from moetune._search.timings import SearchTimings
from moetune._tuning.checkpoint import Checkpoint
from moetune._tuning.hooks import SearchHooks
from moetune_operator._jobs.observe.run_records import Run
from moetune_operator._jobs.publish.config_maps import Cluster, publication
from moetune_operator._jobs.publish.setups import Setups
from moetune_operator._resource.spec import Spec
from tests.benchmarkers import Simulated, tune_and_store
from tests.samples import FAST, IMAGE, SHAPE, SLOW, tuning_job

FP8 = replace(SHAPE, dtype="fp8_w8a8", block_shape=(128, 128))
ON, OFF = (("USE_TMA", True),), Config.from_settings({"USE_TMA": False})
BUNDLED_ON = Config(16, 32, 128, 8, 4, 3, ON)
BEST = Config(16, 256, 128, 64, 8, 3, ON)
BUNDLED = ConfigByTokens.of([(1, OFF), (70, BUNDLED_ON), (2000, OFF)])


def kernel(main=SLOW):
    def time(config, call):
        up = {SLOW: 60, main: 50}.get(config.with_down(None), 90)
        return up + (40 if config.down_config == BEST else 50)

    return Simulated(time, down=DownFile(BUNDLED))


def tuned(benchmarker, tokens=(64,), **options):
    return tune_and_store(benchmarker, FP8, tokens=tokens, effort="quick", **options)


def served(tuning):
    """Each file's steps, as vLLM would read them."""
    tables = [json.loads(text) for text in tuning.files().values()]
    return [
        ConfigByTokens.nearest(
            {int(n): Config.from_settings(c) for n, c in t.items() if n.isdigit()}
        )
        for t in tables
    ]


def test_the_down_file_holds_what_the_main_winner_was_timed_with():
    main, down = served(tuned(kernel(main=FAST)))
    assert (main.at(64), down) == (FAST, BUNDLED)


def test_a_winner_ends_where_it_loses_beside_another_down_config():
    def time(config, call):
        return 100 if config == SLOW else 80 if config == FAST and call.tokens != 70 else 120

    main, _ = served(tuned(Simulated(time, down=DownFile(BUNDLED))))
    assert main.steps == ((1, SLOW), (57, FAST), (70, SLOW))


def test_a_down_config_from_a_checkpoint_is_written_as_it_was_timed():
    timings = SearchTimings({64: {SLOW.with_down(BEST): 90}}, {})
    hooks = SearchHooks(resume=lambda search, tokens: timings)
    tuning = tuned(kernel(), hooks=hooks)
    assert served(tuning)[1].steps == ((1, OFF), (57, BEST), (81, BUNDLED_ON), (2000, OFF))
    (row,) = tuning.shapes[0].rows
    assert cells(tuning, row)[-1] == "16x64x128 g1 w4 s4, down 16x256x128 g64 w8 s3"


def test_a_portable_tuning_has_no_down_file_and_sets_an_earlier_one_aside(tmp_path):
    first, portable = (tuned(kernel(FAST), portable=p) for p in (False, True))
    first.write(tmp_path)
    portable.write(tmp_path)
    main, down = first.files()
    assert {path.name for path in tmp_path.iterdir()} == {main, f"{down}.old", "result.json"}
    assert (tmp_path / f"{down}.old").read_text() == first.files()[down]


@pytest.mark.parametrize("wins", [True, False])
def test_pods_get_both_files_or_neither(wins):
    tuning = tuned(kernel(FAST if wins else SLOW))
    run = Run(device="h100", images=[IMAGE], request="0", generation=1, result=tuning)
    published = publication(
        "qwen3", [run], [IMAGE], Spec.model_validate(tuning_job()["spec"]), Cluster(), Setups()
    )
    (mount,) = published.mounts
    assert {f.name: published.data[f.key] for f in mount.files} == (tuning.files() if wins else {})


def test_a_checkpoint_keeps_down_configs():
    timings = SearchTimings({64: {FAST.with_down(BEST): 9}}, {FAST.with_down(OFF): "crashed"})
    text = Checkpoint().searching("key", timings).model_dump_json()
    assert Checkpoint.model_validate_json(text).timings("key", (64,)) == timings
