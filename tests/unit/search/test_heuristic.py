"""Beside a bundled file, the engine's unused heuristic is a candidate."""

from moetune._kernel.config import Config
from moetune._output.text import sections
from tests.benchmarkers import Simulated, always, tune, tune_and_store
from tests.samples import FAST, H100_FILE, IMAGE, SLOW
from tests.world import World

GUESS = Config(16, 64, 64, 3, 4, 3)  # the heuristic's config, which is outside the search's space
HOW = {"tokens": [256], "effort": "quick"}


def kernel(times):
    def time(config, call):
        return {SLOW: 100, **times}.get(config, 200)

    return Simulated(time, baseline_source="bundled file", heuristic=always(GUESS))


def test_where_it_is_the_fastest_it_serves():
    tuned = tune(kernel({GUESS: 80, FAST: 90}), **HOW)
    assert tuned.schedule.steps == ((1, SLOW), (193, GUESS), (385, SLOW))
    assert (tuned.rows[0].before_us, tuned.rows[0].after_us) == (100, 80)


def test_a_search_space_of_ones_own_keeps_it_out():
    tuned = tune(kernel({GUESS: 50, FAST: 90}), search_space={"configs": [FAST.settings()]}, **HOW)
    assert {config for _, config in tuned.schedule.steps} == {SLOW, FAST}


def test_a_stored_win_between_the_tuned_counts_alone_is_told_and_mounted():
    lost = tune_and_store(kernel({}), **HOW)
    won = lost.with_shapes([lost.shapes[0].model_copy(update={"won_between": True})])
    for done, words, mounted in (
        (won, "Between them vLLM's heuristic did", [H100_FILE]),
        (lost, "so the file holds its choices", []),
    ):
        assert words in next(sections(done, done.shapes[0])).lines[0]
        world = World(tuning=HOW, apply={"minGain": "0%"})
        world.end(output=done.model_dump_json())
        assert (world.status.speedup, list(world.served()[IMAGE])) == ("1.00x", mounted)
