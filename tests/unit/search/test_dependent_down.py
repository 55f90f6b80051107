"""The search for vLLM's `_down` file, on a simulated kernel."""

import json
from dataclasses import replace

import pytest

from moetune._kernel.config import Config, ConfigByTokens
from moetune._kernel.setup import DownFile
from moetune._output.text import cells
from moetune._records.search_space import SearchSpace
from moetune._search.timings import SearchTimings
from moetune._tuning.checkpoint import Checkpoint
from moetune_operator._jobs.publish import Cluster, publication
from moetune_operator._jobs.run_records import Run
from moetune_operator._jobs.setups import Setups
from moetune_operator._resource.spec import Spec
from tests.benchmarkers import Simulated, tune_and_store
from tests.samples import FAST, IMAGE, SHAPE, SLOW, tuning_job

FP8 = replace(SHAPE, dtype="fp8_w8a8", block_shape=(128, 128))
ON, OFF = (("USE_TMA", True),), Config.from_settings({"USE_TMA": False})
BUNDLED_ON = Config(16, 32, 128, 8, 4, 3, ON)
BEST = Config(16, 256, 128, 64, 8, 3, ON)  # two steps from where the search starts
BUNDLED = ConfigByTokens.of([(1, OFF), (70, BUNDLED_ON), (2000, OFF)])


def kernel(down_us, main=SLOW):
    def time(config, call):
        up = {SLOW: 60, main: 50}.get(config.with_down(None), 90)
        return up + down_us(config.down_config or BUNDLED.at(call.tokens), call.tokens)

    def down(spec):
        return DownFile(baseline=BUNDLED, tokens=spec.tokens, switch_on=ON, off=OFF)

    return Simulated(time, down=down)


def nearer_is_faster(down, tokens):
    return 50 if down == OFF else 40 + 3 * sum(a != b for a, b in zip(down, BEST, strict=True))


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


def test_a_down_config_wins_by_itself_and_the_bundled_one_stays_elsewhere():
    tuning = tuned(kernel(nearer_is_faster))
    main, down = served(tuning)
    assert main.steps == ((1, SLOW),)
    assert down.steps == ((1, OFF), (57, BEST), (81, BUNDLED_ON), (2000, OFF))
    (row,) = tuning.shapes[0].rows
    assert (row.won, row.before_us, row.after_us) == (True, 100, 90)
    assert cells(tuning, row)[-1] == "16x64x128 g1 w4 s4, down 16x256x128 g64 w8 s3"


def test_it_goes_with_the_main_winner():
    main, down = served(tuned(kernel(nearer_is_faster, main=FAST)))
    assert (main.at(64), down.at(64)) == (FAST, BEST)


def test_a_bundled_down_config_that_slows_is_turned_off():
    _, down = served(tuned(kernel(lambda down, _: 50 if down == OFF else 60), tokens=[128]))
    assert down.steps == ((1, OFF), (70, BUNDLED_ON), (113, OFF), (193, BUNDLED_ON), (2000, OFF))


def test_a_winner_ends_where_the_bundled_down_config_begins_to_beat_it():
    def us(down, tokens):
        return 10 if down == BUNDLED_ON and 70 <= tokens < 75 else nearer_is_faster(down, tokens)

    assert served(tuned(kernel(us)))[1].steps == (
        (1, OFF),
        (57, BEST),
        (70, BUNDLED_ON),
        (2000, OFF),
    )


def test_a_users_search_space_leaves_the_down_projection_as_it_was():
    space = SearchSpace(configs=[FAST.settings()])
    main, down = served(tuned(kernel(nearer_is_faster, main=FAST), search_space=space))
    assert (main.at(64), down) == (FAST, BUNDLED)


def test_a_portable_tuning_has_no_down_file_and_sets_an_earlier_one_aside(tmp_path):
    first, portable = (tuned(kernel(nearer_is_faster), portable=p) for p in (False, True))
    first.write(tmp_path)
    portable.write(tmp_path)
    main, down = first.files()
    assert {path.name for path in tmp_path.iterdir()} == {main, f"{down}.old", "result.json"}
    assert (tmp_path / f"{down}.old").read_text() == first.files()[down]


@pytest.mark.parametrize("wins", [True, False])
def test_pods_get_both_files_or_neither(wins):
    tuning = tuned(kernel(nearer_is_faster if wins else lambda *_: 50))
    run = Run(device="h100", images=[IMAGE], request="0", generation=1, result=tuning)
    published = publication(
        [run], [IMAGE], Spec.model_validate(tuning_job()["spec"]), Cluster(), Setups()
    )
    (mount,) = published.mounts
    assert {f.name: published.data[f.key] for f in mount.files} == (tuning.files() if wins else {})


def test_a_checkpoint_keeps_down_configs():
    timings = SearchTimings({64: {FAST.with_down(BEST): 9}}, {FAST.with_down(OFF): "crashed"})
    text = Checkpoint().searching("key", timings).model_dump_json()
    assert Checkpoint.model_validate_json(text).timings("key", (64,)) == timings
