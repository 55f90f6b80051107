from dataclasses import replace
from statistics import geometric_mean

import pytest

from benchmarks.search_quality import ReplayBenchmarker, disturbed, losses
from hack.paths import RECORDINGS
from moetune import MoetuneError
from moetune._kernel.benchmark import Failure
from moetune._records.options import Options
from moetune._search.space import candidates
from moetune._tuning.hooks import SearchHooks
from moetune._tuning.replay import read_recording
from moetune._tuning.shape import tune_shape
from tests.benchmarkers import Replayed, Simulated, tune
from tests.samples import FAST, H100_RECORDING, SHAPE


def search(recording, **options):
    benchmarker = ReplayBenchmarker(recording)
    return benchmarker, tune_shape(benchmarker, recording.shape, Options(**options), SearchHooks())


@pytest.mark.parametrize(("noise", "mean", "worst"), [(0, 1.007, 1.035), (0.005, 1.015, 1.05)])
@pytest.mark.parametrize("path", sorted(RECORDINGS.glob("*.gz")), ids=lambda path: path.name)
def test_90_configs_come_close_to_the_whole_grid(path, noise, mean, worst):
    recording = disturbed(read_recording(path), noise, seed=1)
    benchmarker, result = search(recording)
    assert result.configs_tried == len(benchmarker.asked) <= 90
    assert geometric_mean(losses(recording, result)) <= mean
    assert max(losses(recording, result)) <= worst


def test_a_config_is_compiled_for_other_token_counts_only_where_that_may_pay():
    recording = read_recording(H100_RECORDING)
    specializations = {
        tokens: min(index, 2) for index, tokens in enumerate(sorted(recording.defaults))
    }
    benchmarker = Replayed(recording, specializations=specializations)
    result = tune(benchmarker, recording.shape)
    builds = {
        (c, specializations[each.tokens]) for each in benchmarker.requests for c in each.configs
    }
    assert len(builds) < 1.5 * result.configs_tried
    assert geometric_mean(losses(recording, result)) <= 1.015


@pytest.mark.parametrize("deadline", [None, 0])
def test_batches_overlap_and_none_is_left_behind(deadline):
    recording, under_way, overlaps = read_recording(H100_RECORDING), [], []
    benchmarker = Replayed(recording)

    def start(requests):
        overlaps.append(bool(under_way))
        under_way.append(requests)
        return lambda: benchmarker.run(under_way.pop(0))

    benchmarker.start = start
    tune(benchmarker, recording.shape, SearchHooks(deadline=deadline))
    assert (any(overlaps), under_way) == (True, [])


def test_token_counts_that_were_not_tuned_keep_the_engines_choice():
    recording = read_recording(H100_RECORDING)
    _, result = search(recording, tokens=[4096])
    assert [row.won for row in result.rows] == [True]
    assert {n: c.settings() for n, c in recording.defaults.items() if n != 4096} == {
        n: settings for n, settings in result.configs.items() if n != 4096
    }


def test_when_every_candidate_fails_the_engines_choice_is_written():
    recording = read_recording(H100_RECORDING)
    broken = {
        c: Failure("crashed: oops") for c in recording.rows if c not in recording.defaults.values()
    }
    _, result = search(replace(recording, rows=recording.rows | broken))
    assert result.dropped["crashed"] > 0
    assert {tuple(c.values()) for c in result.configs.values()} <= {
        config[:6] for config in recording.defaults.values()
    }


def test_nothing_is_claimed_if_the_engines_own_choice_fails():
    recording = read_recording(H100_RECORDING)
    rows = recording.rows | {recording.defaults[8]: Failure("wrong output")}
    with pytest.raises(MoetuneError, match=r"own config fails at 8 tokens.*wrong output"):
        search(replace(recording, rows=rows))


def test_the_space_holds_every_config_that_ever_led_a_recording():
    for path in RECORDINGS.glob("*.gz"):
        recording = read_recording(path)
        timed = {c: row for c, row in recording.rows.items() if not isinstance(row, Failure)}
        best_configs = {min(timed, key=lambda c: timed[c][tokens]) for tokens in recording.defaults}
        assert best_configs <= set(candidates(recording.shape, 232_448))


def test_the_space_has_no_tile_deeper_than_the_fp8_block():
    shape = replace(SHAPE, dtype="fp8_w8a8", block_shape=(64, 64))
    assert {config.block_k for config in candidates(shape, 232_448)} == {32, 64}


def test_the_space_has_lower_tiles_only_where_the_engine_uses_them_itself():
    def lowest(*baseline):
        return min(config.block_m for config in candidates(SHAPE, 232_448, baseline=baseline))

    assert (lowest(FAST), lowest(FAST, FAST._replace(block_m=8))) == (16, 8)


def test_the_search_ends_early_where_nothing_more_is_gained():
    flat = tune(Simulated(lambda config, call: 100), tokens=[64])
    arrival = {}  # Each config is a little faster than all before it.
    falling = Simulated(lambda config, call: 1000 - arrival.setdefault(config, len(arrival)))
    assert flat.configs_tried < 80 < tune(falling, tokens=[64]).configs_tried <= 90
