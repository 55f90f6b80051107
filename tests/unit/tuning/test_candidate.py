"""An existing config file, as a candidate to beat."""

import json

import pytest

from benchmarks.search_quality import ReplayBenchmarker
from moetune import MoetuneError
from moetune._cli.option_files import read_candidate
from moetune._output.text import sections
from moetune._records.options import Options
from moetune._records.search_space import SearchSpace
from moetune._tuning.hooks import SearchHooks
from moetune._tuning.replay import read_recording
from moetune._tuning.shape import tune_shape
from tests.samples import FAST, H100_RECORDING, result, work_of
from tests.world import World

RECORDING = read_recording(H100_RECORDING)
RANKING = sorted(
    (c for c, us in RECORDING.rows.items() if isinstance(us, dict)),
    key=lambda c: RECORDING.rows[c][4096],
)
BEST, WORST = RANKING[0], RANKING[-1]


def tuned(candidate, space):
    options = Options(
        tokens=[4096],
        search_space=SearchSpace(configs=[space.settings()]),
        candidate={2048: candidate.settings() | {"USE_TMA": False}, 1: WORST.settings()},
    )
    part = tune_shape(ReplayBenchmarker(RECORDING), RECORDING.shape, options, SearchHooks())
    return part.rows[0], next(sections(result(options=options), part)).lines[-1]


def test_a_better_candidate_wins_though_it_is_outside_the_space():
    row, line = tuned(BEST, WORST)
    assert (row.after, row.candidate_us) == (BEST.settings(), row.after_us)
    assert line.startswith("Over the candidate: 1.000x")


def test_a_worse_one_is_beaten_and_its_time_is_told():
    row, _ = tuned(WORST, BEST)
    assert row.after == BEST.settings()
    assert row.candidate_us == pytest.approx(RECORDING.rows[WORST][4096], abs=0.01)


def test_one_that_cannot_run_is_said_to():
    row, line = tuned(BEST._replace(stages=9), BEST)
    assert (row.candidate_us, line) == (None, "None of the candidate's configs could be run here.")


def test_a_file_of_any_tuner_reads(tmp_path):
    entry = {key.lower(): value for key, value in FAST.settings().items() if key[0] == "B"}
    content = {"Triton_Version": "3.4", "8": entry | {"SPLIT_K": 1, "waves_per_eu": 2}}
    path = tmp_path / "theirs.json"
    path.write_text(json.dumps(content, indent=2), encoding="utf-8-sig", newline="\r\n")
    assert read_candidate(path) == {8: FAST.settings() | {"waves_per_eu": 2}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([], "does not map token counts"),
        ({"triton_version": "3"}, "from 1 to 256 configs"),
        ({"0": FAST.settings()}, "'0' is no token count"),
        ({"8": {"BLOCK_SIZE_M": 16}}, "at 8 tokens, BLOCK_SIZE_N is missing"),
        ({"8": FAST.settings() | {"num_warps": "4"}}, "num_warps is no whole number"),
        ({"8": FAST.settings() | {"BLOCK_SIZE_K": 48}}, "no power of two"),
    ],
)
def test_a_bad_one_is_refused_by_the_command_and_in_a_job(tmp_path, content, message):
    (tmp_path / "c.json").write_text(json.dumps(content))
    with pytest.raises(MoetuneError, match=message):
        read_candidate(tmp_path / "c.json")
    world = World(tuning={"candidate": json.dumps(content)})
    assert (world.condition("Ready")[1], message in world.status.message) == ("InvalidSpec", True)


def test_a_job_hands_it_to_its_pods():
    world = World(tuning={"candidate": json.dumps({"8": FAST.settings()})})
    assert work_of({"spec": world.pod}).options.candidate == {8: FAST.settings()}
    world.succeed()
    assert world.condition("Ready") == ("True", "Tuned")
