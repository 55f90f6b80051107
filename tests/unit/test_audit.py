"""The benchmark that says "never worse" must be able to say otherwise."""

import pytest

from benchmarks import shapes
from benchmarks.audit import audit, figures, match_figures, matches, redraws, spread
from moetune._kernel.benchmark import Timing
from moetune._kernel.setup import Load
from tests.samples import FAST, SHAPE, SLOW


class Bench:
    """FAST gains, except under skew at over 8 tokens."""

    def load(self, load):
        self.seed = load.seed

    def run(self, heats):
        return [{c: self.timing(c, heat) for c in heat.configs} for heat in heats]

    def timing(self, config, heat):
        times = (100, 100) if config == SLOW else (80, 125 if heat.tokens > 8 else 80)
        return Timing([[us] * heat.rounds for us in times])


def test_a_loss_between_the_files_keys_is_found():
    bench = Bench()
    points = audit(bench, Load(SHAPE, (8,)), [1], lambda ns: [(FAST, SLOW, SLOW)] * len(ns))
    found = figures([8], points)["over_engine"]
    assert bench.seed != 0
    assert found["skewed"] == {"mean": 1.25, "best": 1.25}
    assert found["worst"] == {"tokens": 9, "speedups": (1.25, 0.8)}


def test_more_counts_close_the_gaps_between_the_usual_ones():
    load, choose = Load(SHAPE, (8192,)), lambda ns: [(FAST, SLOW, SLOW)] * len(ns)
    usual = {point.tokens for point in audit(Bench(), load, [], choose)}
    dense = {point.tokens for point in audit(Bench(), load, [], choose, 400)}
    assert usual < dense
    assert len(dense) > 4 * len(usual)


def test_chosen_counts_are_redrawn_too_if_the_load_has_room_for_them():
    load, choose = Load(SHAPE, (8,)), lambda ns: [(FAST, SLOW, SLOW)] * len(ns)
    draws = redraws(Bench(), load, choose, 2, also=[9, 0, 3, load.max_tokens + 1])
    assert [[point.tokens for point in points] for points in draws] == [[3, 8, 9]] * 2
    assert spread([8], draws)["worst"] == {"tokens": 9, "speedups": (1.25, 0.8)}


@pytest.mark.parametrize("count", ["0", "24577"])
def test_a_chosen_count_that_cannot_be_audited_is_refused(count, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["shapes", str(tmp_path), "--also", "1", "24576", count])
    with pytest.raises(SystemExit):
        shapes.main()
    assert f"--also takes token counts from 1 to 24576, not {count}\n" in capsys.readouterr().err


def test_a_rival_that_wins_under_one_routing_is_seen():
    raced = matches(
        Bench(), Load(SHAPE, (64,)), {8: SLOW, 64: SLOW}, lambda ns: [(FAST, SLOW, SLOW)] * len(ns)
    )
    found = match_figures(raced)
    assert found["over_rival"] == {"mean": [1.25, 1], "best": [1.25, 1.25], "worst": [1.25, 0.8]}
    assert found["rival"]["over_engine"]["mean"] == [1, 1]
    assert found["ours"]["over_heuristic"] == found["over_rival"]


def test_a_gain_that_depends_on_the_draw_of_routings_shows_as_spread():
    class Drawn(Bench):
        def timing(self, config, heat):
            times = (100, 100) if config == FAST else (125, 100 + 10 * self.seed)
            return Timing([[us] * heat.rounds for us in times])

    draws = redraws(Drawn(), Load(SHAPE, (8, 64)), lambda ns: [(FAST, SLOW, SLOW)] * len(ns), 3)
    found = spread([8, 64], draws)
    assert found["over_engine.uniform.mean"] == {"average": 1.25, "deviation": 0}
    assert found["over_engine.skewed.mean"] == {"average": 1.3, "deviation": 0.1}
    assert found["worst"] == {"tokens": 8, "speedups": (1.25, 1.2)}
