"""The benchmark that says "never worse" must be able to say otherwise."""

import pytest

from benchmarks import shapes
from benchmarks.audit import audit, figures, match_figures, matches, resamples, spread
from moetune._kernel.setup import BenchmarkSpec
from tests.benchmarkers import Simulated
from tests.samples import FAST, SHAPE, SLOW


def gains_except_under_skew_above_8_tokens(config, call):
    assert call.spec.seed != 0  # which the tuning used
    return 100 if config == SLOW else 125 if call.skewed and call.tokens > 8 else 80


def choose(tokens):
    return [(FAST, SLOW, SLOW)] * len(tokens)


@pytest.fixture
def benchmarker():
    return Simulated(gains_except_under_skew_above_8_tokens)


def test_a_loss_between_the_files_keys_is_found(benchmarker):
    found = figures([8], audit(benchmarker, BenchmarkSpec(SHAPE, (8,)), [1], choose))["over_engine"]
    assert found["skewed"] == {"mean": 1.25, "best": 1.25}
    assert found["worst"] == {"tokens": 9, "speedups": (1.25, 0.8)}


def test_more_counts_close_the_gaps_between_the_usual_ones(benchmarker):
    spec = BenchmarkSpec(SHAPE, (8192,))
    usual = {point.tokens for point in audit(benchmarker, spec, [], choose)}
    dense = {point.tokens for point in audit(benchmarker, spec, [], choose, 400)}
    assert usual < dense
    assert len(dense) > 4 * len(usual)


def test_chosen_counts_are_resampled_too_if_the_spec_has_room_for_them(benchmarker):
    spec = BenchmarkSpec(SHAPE, (8,))
    samples = resamples(benchmarker, spec, choose, 2, also=[9, 0, 3, spec.max_tokens + 1])
    assert [[point.tokens for point in points] for points in samples] == [[3, 8, 9]] * 2
    assert spread([8], samples)["worst"] == {"tokens": 9, "speedups": (1.25, 0.8)}


@pytest.mark.parametrize("count", ["0", "24577"])
def test_a_chosen_count_that_cannot_be_audited_is_refused(count, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["shapes", str(tmp_path), "--also", "1", "24576", count])
    with pytest.raises(SystemExit):
        shapes.main()
    assert f"--also takes token counts from 1 to 24576, not {count}\n" in capsys.readouterr().err


def test_a_hill_climb_that_wins_under_one_routing_is_seen(benchmarker):
    spec = BenchmarkSpec(SHAPE, (64,))
    found = match_figures(matches(benchmarker, spec, {8: SLOW, 64: SLOW}, choose))
    assert found["over_rival"] == {"mean": [1.25, 1], "best": [1.25, 1.25], "worst": [1.25, 0.8]}
    assert found["rival"]["over_engine"]["mean"] == [1, 1]
    assert found["ours"]["over_heuristic"] == found["over_rival"]


def test_a_gain_that_depends_on_the_routing_sample_shows_as_spread():
    def time(config, call):
        return 100 if config == FAST else 100 + 10 * call.spec.seed if call.skewed else 125

    found = spread([8, 64], resamples(Simulated(time), BenchmarkSpec(SHAPE, (8, 64)), choose, 3))
    assert found["over_engine.uniform.mean"] == {"average": 1.25, "deviation": 0}
    assert found["over_engine.skewed.mean"] == {"average": 1.3, "deviation": 0.1}
    assert found["worst"] == {"tokens": 8, "speedups": (1.25, 1.2)}
