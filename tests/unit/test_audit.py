"""The benchmark that says "never worse" must be able to say otherwise."""

from benchmarks.audit import audit
from benchmarks.shapes import figures
from moetune._bench import Timing
from tests.samples import FAST, SLOW, result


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
    bench, (part,) = Bench(), result().shapes
    points = audit(bench, part, lambda tokens: [(FAST, SLOW, SLOW)] * len(tokens))
    found = figures(part, points)
    assert bench.seed != 0
    assert found["over_vllm"]["skewed"] == {"mean": 1.25, "best": 1.25}
    assert found["worst"]["speedup"] == 0.8
    assert found["worst"]["tokens"] not in part.configs
