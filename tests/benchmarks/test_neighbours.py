"""A hill climb that finds nothing would flatter our search."""

from statistics import geometric_mean

import pytest

from benchmarks.neighbours import STEPS, climb
from benchmarks.search_quality import ReplayBenchmarker
from hack.paths import RECORDINGS
from moetune._kernel.benchmark import Failure
from moetune._kernel.config import Config
from moetune._kernel.parameters import KEYS
from moetune._kernel.setup import BenchmarkSpec
from moetune._search.refine.neighbours import neighbours
from moetune._tuning.replay import read_recording

AXES = dict(zip(KEYS, ((16, 32), (32, 64, 128), (64, 128), (1,), (4, 8), (3, 4)), strict=True))


def test_a_neighbour_is_one_step_away_on_an_axis_or_a_pair():
    extra = (("SPLIT_K", 1),)
    found = list(neighbours(Config(16, 64, 128, 1, 4, 3, extra), AXES, STEPS))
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
    recording = read_recording(path)
    winners = climb(
        ReplayBenchmarker(recording), BenchmarkSpec(recording.shape, tuple(recording.defaults))
    )
    rows = [row for row in recording.rows.values() if not isinstance(row, Failure)]
    losses = [recording.rows[c][n] / min(row[n] for row in rows) for n, c in winners.items()]
    assert geometric_mean(losses) <= 1.015
