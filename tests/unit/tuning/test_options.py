"""Effort, the search space, the time limit and the checkpoint, on a recording."""

import random

import pytest

from benchmarks.search_quality import losses
from moetune._kernel.config import Config
from moetune._records.search_space import SearchSpace
from moetune._tuning.checkpoint import Checkpoint, CheckpointFile
from moetune._tuning.hooks import SearchHooks
from moetune._tuning.replay import read_recording
from tests import benchmarkers
from tests.benchmarkers import Replayed, Simulated
from tests.samples import H100_RECORDING

RECORDING = read_recording(H100_RECORDING)
BEST = Config(128, 256, 64, 16, 8, 4)  # at 4,096 tokens
NO_TMA = (("USE_TMA", False),)


def tune(benchmarker=None, hooks=None, **options):
    return benchmarkers.tune(benchmarker or Replayed(RECORDING), RECORDING.shape, hooks, **options)


def test_effort_sets_how_much_is_tried():
    assert tune(effort="quick").configs_tried <= 48
    every = tune(effort="exhaustive")
    assert every.configs_tried > 1000
    assert max(losses(RECORDING, every)) < 1.01  # A smaller gain is not taken.


def test_only_the_users_configs_can_win():
    result = tune(search_space=SearchSpace(configs=[BEST.settings()]))
    assert result.configs_tried == len(set(RECORDING.defaults.values())) + 1
    assert {Config.from_settings(row.after) for row in result.rows if row.won} == {BEST}


def test_values_narrow_one_key_and_leave_the_others():
    benchmarker = Replayed(RECORDING)
    tune(benchmarker, search_space=SearchSpace(values={"BLOCK_SIZE_N": [256]}))
    tried = benchmarker.asked - set(RECORDING.defaults.values())
    assert {config.block_n for config in tried} == {256}
    assert len({config.block_m for config in tried}) > 2


def test_a_time_limit_ends_with_what_is_verified_so_far():
    benchmarker = Replayed(RECORDING)
    result = tune(benchmarker, SearchHooks(deadline=0))
    assert result.configs_tried < 20
    assert "time limit" in result.warnings[0]
    validated = {request.tokens for request in benchmarker.requests if request.held_out}
    assert validated >= {row.tokens for row in result.rows if row.won} != set()


def test_a_killed_search_resumes_and_times_nothing_twice(tmp_path):
    checkpoint_store, first, second = (
        CheckpointFile(tmp_path),
        Replayed(RECORDING),
        Replayed(RECORDING),
    )

    def save_then_die(search, timings):
        checkpoint_store.write(Checkpoint().searching("key", timings).model_dump_json())
        if len(timings.tried) > 50:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tune(first, SearchHooks(save=save_then_die))
    saved = Checkpoint.read(checkpoint_store)
    result = tune(second, SearchHooks(resume=lambda _, tokens: saved.timings("key", tokens)))
    assert not set(first.requests) & set(second.requests)
    assert result.configs_tried <= 90
    assert max(losses(RECORDING, result)) <= 1.05
    assert not saved.timings("another fingerprint", (8,)).tried
    checkpoint_store.write("damaged")
    assert Checkpoint.read(checkpoint_store) == Checkpoint()


def test_a_token_count_at_the_roofline_is_searched_no_further():
    result = tune(Simulated(lambda *_: 101, rooflines={8: 100, 64: 100}), tokens=[8, 64])
    assert result.configs_tried < 20
    assert [row.floor_us for row in result.rows] == [100, 100]


def test_a_roofline_that_a_measurement_beats_ends_no_search_and_is_not_reported():
    best = {
        n: min(us[n] for us in RECORDING.rows.values() if isinstance(us, dict))
        for n in RECORDING.defaults
    }
    result = tune(Replayed(RECORDING, rooflines={n: 2 * us for n, us in best.items()}))
    assert result.configs == tune().configs
    assert {row.floor_us for row in result.rows} == {None}


@pytest.mark.parametrize("portable", [False, True])
def test_a_key_of_newer_engines_is_kept_unless_the_file_must_be_portable(portable):
    space = SearchSpace(configs=[BEST.settings() | dict(NO_TMA)])
    benchmarker = Simulated(lambda c, call: 90 if c.extra else 100, optional_keys=NO_TMA)
    result = tune(benchmarker, search_space=space, portable=portable)
    assert ('"USE_TMA":false' in result.model_dump_json()) != portable


def test_a_shared_or_noisy_gpu_is_said():
    rng = random.Random(0)
    benchmarker = Simulated(lambda *_: rng.uniform(100, 160), shared_with="9 GiB were in use")
    assert tune(effort="quick").warnings == ()
    shared, noisy = tune(benchmarker, effort="quick", tokens=[8, 64, 512]).warnings
    assert "shared: 9 GiB" in shared
    assert "too noisy" in noisy
