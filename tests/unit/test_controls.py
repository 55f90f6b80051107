"""Effort, the search space, the time limit and the checkpoint, on a recording."""

import json
import random
from dataclasses import replace

import pytest

from benchmarks.search_quality import TapeBench, losses
from moetune import MoetuneError
from moetune._cli.option_files import read_expert_counts, read_search_space
from moetune._kernel.benchmark import Timing
from moetune._kernel.config import Config
from moetune._records.options import Options, SearchSpace
from moetune._tuning.checkpoint import Checkpoint, FileJournal
from moetune._tuning.replay import read_recording
from moetune._tuning.shape import Watch, tune_shape
from tests.samples import FAST, H100_RECORDING

TAPE = read_recording(H100_RECORDING)
BEST = Config(128, 256, 64, 16, 8, 4)  # at 4,096 tokens
NO_TMA = (("USE_TMA", False),)


class Bench(TapeBench):
    def __init__(self, **setup):
        super().__init__(TAPE)
        self.setup, self.heats = setup, []

    def load(self, load):
        return replace(super().load(load), **self.setup)

    def run(self, heats):
        self.heats += heats
        return super().run(heats)


def tune(bench=None, watch=None, **options):
    return tune_shape(bench or Bench(), TAPE.shape, Options(**options), watch or Watch())


def test_effort_sets_how_much_is_tried():
    assert tune(effort="quick").configs_tried <= 48
    every = tune(effort="exhaustive")
    assert every.configs_tried > 1000
    assert max(losses(TAPE, every)) < 1.01  # A smaller gain is not taken.


def test_only_the_users_configs_can_win():
    result = tune(search_space=SearchSpace(configs=[BEST.settings()]))
    assert result.configs_tried == len(set(TAPE.defaults.values())) + 1
    assert {Config.from_settings(row.after) for row in result.rows if row.won} == {BEST}


def test_values_narrow_one_key_and_leave_the_others():
    bench = Bench()
    tune(bench, search_space=SearchSpace(values={"BLOCK_SIZE_N": [256]}))
    rivals = bench.asked - set(TAPE.defaults.values())
    assert {config.block_n for config in rivals} == {256}
    assert len({config.block_m for config in rivals}) > 2


@pytest.mark.parametrize(
    "text",
    [
        json.dumps([FAST.settings()], indent="\t"),
        "\ufeff" + json.dumps({"configs": [FAST.settings()]}),
        "Configs:\r\n- " + "\r\n  ".join(f"{k.lower()}: {v}" for k, v in FAST.settings().items()),
    ],
    ids=["json", "bom", "yaml"],
)
def test_forms_of_a_list(tmp_path, text):
    (tmp_path / "space").write_text(text)
    assert read_search_space(tmp_path / "space").configs == (FAST.settings(),)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps([FAST.settings(), {"BLOCK_SIZE_M": 16}]), r"configs\[1\] has no BLOCK_SIZE_N"),
        (json.dumps([FAST.settings() | {"num_warps": 3}]), r"configs\[0\].num_warps is 3.*power"),
        ("BLOCK_SIZE_M: [16, 48]", r"values.BLOCK_SIZE_M\[1\] is 48, which is no power of two"),
        ("BLOCK_SIZE_M: [4, 2]", r"values.BLOCK_SIZE_M\[1\] is 2, and must be from 4 to 512"),
        ("BLOCK_SIZE_N: [8]", r"values.BLOCK_SIZE_N\[0\] is 8, and must be from 16 to 512"),
        ("BLOCK_SIZE_M: [16, x]", r"values.BLOCK_SIZE_M\[1\]"),
        ("values: {num_warps: []}", "values.num_warps is an empty list"),
        ("BLOCK_M: [16]", "BLOCK_M.* is no key"),
        ("[]", "configs is empty"),
        ("", "neither a list"),
        ("a: [1\nb: 2", "neither JSON nor YAML.*line 2"),
    ],
)
def test_a_bad_search_space_is_named_with_its_index(tmp_path, text, message):
    (tmp_path / "space").write_text(text)
    with pytest.raises(MoetuneError, match=message):
        read_search_space(tmp_path / "space")


def test_expert_counts_must_fit_the_model(tmp_path):
    (tmp_path / "counts").write_text("[90, 4, 31]")
    with pytest.raises(MoetuneError, match="3 expert counts, but the model has 128"):
        Options(expert_counts=read_expert_counts(tmp_path / "counts")).check([TAPE.shape])


def test_a_time_limit_ends_with_what_is_verified_so_far():
    bench = Bench()
    result = tune(bench, Watch(deadline=0))
    assert result.configs_tried < 20
    assert "time limit" in result.warnings[0]
    raced = {heat.tokens for heat in bench.heats if heat.fresh}
    assert raced >= {row.tokens for row in result.rows if row.won} != set()


def test_a_killed_search_resumes_and_times_nothing_twice(tmp_path):
    journal, first, second = FileJournal(tmp_path), Bench(), Bench()

    def save_then_die(findings):
        journal.write(Checkpoint().searching("key", findings).model_dump_json())
        if len(findings.tried) > 50:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tune(first, Watch(save=save_then_die))
    saved = Checkpoint.read(journal)
    result = tune(second, Watch(resume=lambda tokens: saved.findings("key", tokens)))
    assert not set(first.heats) & set(second.heats)
    assert result.configs_tried <= 144
    assert max(losses(TAPE, result)) <= 1.05
    assert not saved.findings("another fingerprint", (8,)).tried
    journal.write("damaged")
    assert Checkpoint.read(journal) == Checkpoint()


def test_a_token_count_at_the_floor_is_searched_no_further():
    floors = {n: TAPE.rows[config][n] for n, config in TAPE.defaults.items()}
    result = tune(Bench(floors=floors))
    assert result.configs_tried < 20
    assert [row.floor_us for row in result.rows] == list(floors.values())


class FasterWithoutTma(Bench):
    def run(self, heats):
        def timing(config, heat):
            us = TAPE.rows[config._replace(extra=())][heat.tokens] * (0.9 if config.extra else 1)
            return Timing(((us,) * heat.rounds,))

        return [{config: timing(config, heat) for config in heat.configs} for heat in heats]


@pytest.mark.parametrize("portable", [False, True])
def test_a_key_of_newer_engines_is_tried_unless_the_file_must_be_portable(portable):
    space = SearchSpace(configs=[BEST.settings()])
    result = tune(FasterWithoutTma(optional_keys=(NO_TMA,)), search_space=space, portable=portable)
    assert ('"USE_TMA":false' in result.model_dump_json()) != portable


def test_a_shared_or_noisy_gpu_is_said():
    class Noisy(Bench):
        draw = random.Random(0)

        def run(self, heats):
            def shaken(timing):
                laps = [us * self.draw.uniform(1, 1.3) for us in timing.rounds]
                return Timing((tuple(laps),))

            return [
                {c: shaken(t) if isinstance(t, Timing) else t for c, t in outcome.items()}
                for outcome in super().run(heats)
            ]

    assert tune(effort="quick").warnings == ()
    shared, noisy = tune(Noisy(shared_with="9 GiB were in use"), effort="quick").warnings
    assert "shared: 9 GiB" in shared
    assert "too noisy" in noisy
