"""The benchmark of the five servers must be able to report a loss."""

from benchmarks.servers import measure
from moetune._kernel.config import DOWN_OFF, Config
from moetune._kernel.setup import DownFile
from moetune._records.options import DEFAULT_TOKENS, Options
from tests.benchmarkers import Simulated, always
from tests.samples import CUTLASS, SHAPE, SLOW


class WithDefault(Simulated):
    def ask(self, method, *args):
        return "cutlass" if method == "flag_of" else dict.fromkeys(self._spec.tokens, 0.5)


def test_a_faster_default_and_a_loss_on_new_routings_are_both_reported():
    def time(config, call):
        is_new = call.spec.seed > 1
        return 100 if config == SLOW else 125 if is_new and 300 < call.tokens < 1000 else 80

    benchmarker = WithDefault(time, backend=CUTLASS, min_block_m=4)
    _, figures = measure(benchmarker, SHAPE, Options(), counts=50)
    assert figures.items() >= {("default", "VLLM_CUTLASS"), ("winner", "the default"), ("gain", 1)}
    assert (figures["tuned_over_untuned"], figures["tuned_over_default"]) == (1.25, 0.5)
    assert (figures["worst"]["speedup"], figures["refinements"]["SmallTiles"]) == (0.8, 1)


def test_a_refinement_is_credited_with_its_gain_over_the_steps_before_it():
    tma, off = (("USE_TMA", True),), Config.from_settings(DOWN_OFF)
    how = {"off": off, "independent": True, "toggles": (tma,)}
    file = DownFile(baseline=always(off), tokens=DEFAULT_TOKENS, **how)

    def time(config, call):
        if config.extra != tma:
            return 100
        return 40 if file.served(config, call.tokens).warps != config.warps else 80

    benchmarker = Simulated(time, engine="sglang", down=file, optional_keys=(tma,))
    _, figures = measure(benchmarker, SHAPE, Options(engine="sglang"), counts=0)
    assert figures["refinements"] == {"OptionalKeys": 1.25, "DownProjection": 2}
