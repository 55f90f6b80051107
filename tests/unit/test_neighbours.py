"""A rival that finds nothing would flatter our search."""

from statistics import geometric_mean

import pytest

from benchmarks.neighbours import MOVES, climb
from benchmarks.search_quality import TapeBench
from hack.paths import RECORDINGS
from moetune._kernel.benchmark import Failure
from moetune._kernel.config import KEYS, Config
from moetune._kernel.setup import Load
from moetune._search.refine.neighbours import neighbours
from moetune._tuning.replay import read_recording

AXES = dict(zip(KEYS, ((16, 32), (32, 64, 128), (64, 128), (1,), (4, 8), (3, 4)), strict=True))


def test_a_neighbour_is_one_step_away_on_an_axis_or_a_pair():
    extra = (("SPLIT_K", 1),)
    found = list(neighbours(Config(16, 64, 128, 1, 4, 3, extra), AXES, MOVES))
    assert {config.extra for config in found} == {extra}
    assert sorted(config[:6] for config in found) == [
        (16, 32, 128, 1, 4, 3),
        (16, 64, 64, 1, 4, 3),
        (16, 64, 64, 1, 4, 4),
        (16, 64, 128, 1, 4, 4),
        (16, 64, 128, 1, 8, 3),
        (16, 128, 64, 1, 4, 3),
        (16, 128, 128, 1, 4, 3),
        (16, 128, 128, 1, 8, 3),
        (32, 32, 128, 1, 4, 3),
        (32, 64, 128, 1, 4, 3),
    ]


@pytest.mark.parametrize("path", sorted(RECORDINGS.glob("*.gz")), ids=lambda path: path.name)
def test_the_climb_comes_close_to_the_whole_grid(path):
    tape = read_recording(path)
    winners = climb(TapeBench(tape), Load(tape.shape, tuple(tape.defaults)))
    rows = [row for row in tape.rows.values() if not isinstance(row, Failure)]
    losses = [tape.rows[c][n] / min(row[n] for row in rows) for n, c in winners.items()]
    assert geometric_mean(losses) <= 1.015
