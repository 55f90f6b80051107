"""The benchmark of the seven servers must be able to report a loss."""

from benchmarks.servers import measure
from moetune._kernel.candidate import OnBackend
from moetune._records.options import Options
from tests.benchmarkers import Simulated
from tests.samples import CUTLASS, SHAPE, SLOW


def test_a_faster_default_and_a_loss_on_new_routings_are_both_reported():
    def time(config, call):
        if not isinstance(config, OnBackend):
            return 100 if config == SLOW else 80
        is_new = call.spec.seed > 1 and call.tokens == 3
        return (50 if is_new else 20) if config.kernel else 40

    benchmarker = Simulated(time, backend=CUTLASS, takes_small_tiles=True)
    _, figures = measure(benchmarker, SHAPE, Options(), 50, ["deep_gemm"])
    gains = [figures[key] for key in ("default", "tuned_over_untuned", "files", "decode_kernel")]
    assert gains == ["VLLM_CUTLASS", 1.25, 1, round(2 ** (5 / 11), 3)]
    assert figures["plugin"] == 2
    assert [figures["by_tokens"][name][8] for name in ("triton", "deep_gemm")] == [0.5, 1]
    assert figures["worst"] == {"files": (1, 1), "plugin": (3, 0.8), "decode_kernel": (3, 0.8)}
    assert (len(figures["by_tokens"]["plugin"]) >= 50, figures["refinements"]["SmallTiles"]) == (
        True,
        1,
    )


def test_a_refinement_is_credited_with_its_gain_over_the_steps_before_it():
    def time(config, call):
        return (80 if config.block_m == 4 else 100) / (2 if config.extra else 1)

    benchmarker = Simulated(time, takes_small_tiles=True, optional_keys=(("USE_TMA", True),))
    _, figures = measure(benchmarker, SHAPE, Options(kernels=False), counts=0)
    # Small tiles are tried at 3 of the 11 token counts, and 8 rows gain nothing here.
    assert figures["refinements"] == {"SmallTiles": round(1.25 ** (3 / 11), 3), "OptionalKeys": 2}
