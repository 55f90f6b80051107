"""The down projection's own file, on a bench whose truth is known."""

import json
from dataclasses import replace

import pytest

from moetune._kernel import benchmark as _bench
from moetune._kernel.benchmark import Timing
from moetune._kernel.config import Config, Schedule
from moetune._kernel.setup import DownFile, Setup
from moetune._output.text import cells
from moetune._records.options import Options, SearchSpace
from moetune._records.result import Result
from moetune._search.timings import Findings
from moetune._tuning.checkpoint import Checkpoint
from moetune._tuning.shape import Watch, tune_shape
from moetune_operator._jobs.publish import Cluster, publication
from moetune_operator._jobs.run_records import Run
from moetune_operator._resource.spec import Spec
from tests.samples import FAST, IMAGE, SHAPE, SLOW, environment, result, tuning_job

FP8 = replace(SHAPE, dtype="fp8_w8a8", block_shape=(128, 128))
ON, OFF = (("USE_TMA", True),), Config.from_settings({"USE_TMA": False})
THEIRS = Config(16, 32, 128, 8, 4, 3, ON)
BEST = Config(16, 256, 128, 64, 8, 3, ON)  # two steps from where the walk starts
BUNDLED = Schedule.of([(1, OFF), (70, THEIRS), (2000, OFF)])


class Bench(_bench.Bench):
    environment = environment()

    def __init__(self, down_us, main=SLOW):
        self.down_us, self.main = down_us, main

    def load(self, load):
        down = DownFile(baseline=BUNDLED, tokens=load.tokens, switch_on=ON, off=OFF)
        return Setup(baseline=Schedule.of([(1, SLOW)]), baseline_source="heuristic", down=down)

    def run(self, heats):
        return [
            {c: Timing(((self.us(c, h.tokens),) * h.rounds,)) for c in h.configs} for h in heats
        ]

    def us(self, config, tokens):
        up = {SLOW: 60, self.main: 50}.get(config.with_down(None), 90)
        return up + self.down_us(config.down_config or BUNDLED.at(tokens), tokens)


def nearer_is_faster(down, tokens):
    return 50 if down == OFF else 40 + 3 * sum(a != b for a, b in zip(down, BEST, strict=True))


def tuned(bench, tokens=(64,), **options):
    part = tune_shape(bench, FP8, Options(tokens=tokens, effort="quick", **options), Watch())
    return Result.model_validate_json(
        result().model_copy(update={"shapes": (part,)}).model_dump_json()
    )


def served(tuning):
    """Each file's steps, as vLLM would read them."""
    tables = [json.loads(text) for text in tuning.files().values()]
    return [
        Schedule.nearest({int(n): Config.from_settings(c) for n, c in t.items() if n.isdigit()})
        for t in tables
    ]


def test_a_down_config_wins_by_itself_and_the_bundled_one_stays_elsewhere():
    tuning = tuned(Bench(nearer_is_faster))
    main, down = served(tuning)
    assert main.steps == ((1, SLOW),)
    assert down.steps == ((1, OFF), (57, BEST), (81, THEIRS), (2000, OFF))
    (row,) = tuning.shapes[0].rows
    assert (row.won, row.before_us, row.after_us) == (True, 100, 90)
    assert cells(tuning, row)[-1] == "16x64x128 g1 w4 s4, down 16x256x128 g64 w8 s3"


def test_it_goes_with_the_main_winner():
    main, down = served(tuned(Bench(nearer_is_faster, main=FAST)))
    assert (main.at(64), down.at(64)) == (FAST, BEST)


def test_a_bundled_down_config_that_slows_is_turned_off():
    _, down = served(tuned(Bench(lambda down, _: 50 if down == OFF else 60), tokens=[128]))
    assert down.steps == ((1, OFF), (70, THEIRS), (113, OFF), (193, THEIRS), (2000, OFF))


def test_a_winner_ends_where_the_bundled_down_config_begins_to_beat_it():
    def us(down, tokens):
        return 10 if down == THEIRS and 70 <= tokens < 75 else nearer_is_faster(down, tokens)

    assert served(tuned(Bench(us)))[1].steps == ((1, OFF), (57, BEST), (70, THEIRS), (2000, OFF))


def test_a_users_search_space_leaves_the_down_projection_as_it_was():
    space = SearchSpace(configs=[FAST.settings()])
    main, down = served(tuned(Bench(nearer_is_faster, main=FAST), search_space=space))
    assert (main.at(64), down) == (FAST, BUNDLED)


def test_a_portable_tuning_has_no_down_file_and_sets_an_earlier_one_aside(tmp_path):
    first, portable = (tuned(Bench(nearer_is_faster), portable=p) for p in (False, True))
    first.write(tmp_path)
    portable.write(tmp_path)
    main, down = first.files()
    assert {path.name for path in tmp_path.iterdir()} == {main, f"{down}.old", "result.json"}
    assert (tmp_path / f"{down}.old").read_text() == first.files()[down]


@pytest.mark.parametrize("wins", [True, False])
def test_pods_get_both_files_or_neither(wins):
    tuning = tuned(Bench(nearer_is_faster if wins else lambda *_: 50))
    run = Run(device="h100", images=[IMAGE], request="0", generation=1, result=tuning)
    published = publication([run], [IMAGE], Spec.model_validate(tuning_job()["spec"]), Cluster())
    (mount,) = published.mounts
    assert {f.name: published.data[f.key] for f in mount.files} == (tuning.files() if wins else {})


def test_a_checkpoint_keeps_down_configs():
    findings = Findings({64: {FAST.with_down(BEST): 9}}, {FAST.with_down(OFF): "crashed"})
    text = Checkpoint().searching("key", findings).model_dump_json()
    assert Checkpoint.model_validate_json(text).findings("key", (64,)) == findings
