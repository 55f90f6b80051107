from dataclasses import replace
from math import log2
from statistics import geometric_mean

import pytest

from benchmarks.search_quality import TapeBench, disturbed, losses
from hack.paths import RECORDINGS
from moetune import MoetuneError
from moetune._kernel import benchmark as _bench
from moetune._kernel.benchmark import Failure, Timing
from moetune._kernel.config import Config, Schedule
from moetune._kernel.setup import Setup
from moetune._records.options import Options
from moetune._search.space import candidates
from moetune._tuning.replay import read_recording
from moetune._tuning.shape import Watch, tune_shape
from tests.samples import FAST, H100_RECORDING, SHAPE, environment


def search(tape, **options):
    bench = TapeBench(tape)
    return bench, tune_shape(bench, tape.shape, Options(**options), Watch())


@pytest.mark.parametrize("noise", [0, 0.005])
@pytest.mark.parametrize("path", sorted(RECORDINGS.glob("*.gz")), ids=lambda path: path.name)
def test_150_configs_come_close_to_the_whole_grid(path, noise):
    tape = disturbed(read_recording(path), noise, seed=1)
    bench, result = search(tape)
    assert result.configs_tried == len(bench.asked) <= 150
    assert geometric_mean(losses(tape, result)) <= 1.015
    assert max(losses(tape, result)) <= 1.05


def test_a_config_is_compiled_for_other_token_counts_only_where_that_may_pay():
    tape = read_recording(H100_RECORDING)
    families = {tokens: min(index, 2) for index, tokens in enumerate(sorted(tape.defaults))}
    builds = set()

    class Bench(TapeBench):
        def load(self, load):
            return replace(super().load(load), families=families)

        def run(self, heats):
            builds.update((c, families[heat.tokens]) for heat in heats for c in heat.configs)
            return super().run(heats)

    result = tune_shape(Bench(tape), tape.shape, Options(), Watch())
    assert result.configs_tried <= 144 < len(builds) < 200
    assert geometric_mean(losses(tape, result)) <= 1.015


def test_the_next_batch_is_started_before_the_last_is_awaited():
    tape, under_way, most = read_recording(H100_RECORDING), [], []

    class Bench(TapeBench):
        def start(self, heats):
            under_way.append(heats)
            most.append(len(under_way))
            return lambda: self.run(under_way.pop(0))

    for deadline in (None, 0):
        tune_shape(Bench(tape), tape.shape, Options(), Watch(deadline=deadline))
        assert not under_way
    assert most.count(2) > 10


def test_token_counts_that_were_not_tuned_keep_the_engines_choice():
    tape = read_recording(H100_RECORDING)
    _, result = search(tape, tokens=[4096])
    assert [row.won for row in result.rows] == [True]
    assert {n: c.settings() for n, c in tape.defaults.items() if n != 4096} == {
        n: settings for n, settings in result.configs.items() if n != 4096
    }


def test_when_every_candidate_fails_the_engines_choice_is_written():
    tape = read_recording(H100_RECORDING)
    broken = {c: Failure("crashed: oops") for c in tape.rows if c not in tape.defaults.values()}
    _, result = search(replace(tape, rows=tape.rows | broken))
    assert result.dropped["crashed"] > 0
    assert {tuple(c.values()) for c in result.configs.values()} <= {
        config[:6] for config in tape.defaults.values()
    }


def test_nothing_is_claimed_if_the_engines_own_choice_fails():
    tape = read_recording(H100_RECORDING)
    rows = tape.rows | {tape.defaults[8]: Failure("wrong output")}
    with pytest.raises(MoetuneError, match=r"own config fails at 8 tokens.*wrong output"):
        search(replace(tape, rows=rows))


def test_the_space_holds_every_config_that_ever_led_a_recording():
    for path in RECORDINGS.glob("*.gz"):
        tape = read_recording(path)
        timed = {c: row for c, row in tape.rows.items() if not isinstance(row, Failure)}
        leaders = {min(timed, key=lambda c: timed[c][tokens]) for tokens in tape.defaults}
        assert leaders <= set(candidates(tape.shape, 232_448))


def test_the_space_has_no_tile_deeper_than_the_fp8_block():
    shape = replace(SHAPE, dtype="fp8_w8a8", block_shape=(64, 64))
    assert {config.block_k for config in candidates(shape, 232_448)} == {32, 64}


def test_the_space_has_lower_tiles_only_where_the_engine_uses_them_itself():
    def lowest(*theirs):
        return min(config.block_m for config in candidates(SHAPE, 232_448, theirs=theirs))

    assert (lowest(FAST), lowest(FAST, FAST._replace(block_m=8))) == (16, 8)


def test_a_leader_is_tried_at_the_other_token_counts():
    """At 4 tokens the times slope towards it. At 64 they slope away, and it alone stands out."""
    gem, decoy = Config(16, 32, 32, 1, 2, 5), Config(16, 256, 128, 64, 8, 2)

    def us(config, tokens):
        goal = gem if tokens == 4 else decoy
        steps = sum(abs(log2(a / b)) for a, b in zip(config[:6], goal[:6], strict=True))
        return 90 if config == gem else 100 + 5 * steps

    class Bench(_bench.Bench):
        environment = environment()

        def load(self, load):
            baseline = Schedule.of([(1, FAST)])
            return Setup(baseline=baseline, baseline_source="heuristic", families={4: 0, 64: 1})

        def run(self, heats):
            return [{c: Timing(((us(c, h.tokens),) * h.rounds,)) for c in h.configs} for h in heats]

    result = tune_shape(Bench(), SHAPE, Options(tokens=[4, 64]), Watch())
    assert [row.after for row in result.rows] == [gem.settings()] * 2
    assert result.configs_tried <= 144
