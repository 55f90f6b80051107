"""The benchmark that says "never worse" must be able to say otherwise."""

from benchmarks.audit import audit, figures
from moetune._bench import Load, Timing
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
