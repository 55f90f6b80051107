"""A challenger that looked 20% faster in the search, on benches where the truth differs."""

import random
from itertools import pairwise

import pytest

from moetune._kernel import benchmark as _bench
from moetune._kernel.benchmark import Failure, Timing
from moetune._kernel.config import Config, Schedule
from moetune._kernel.setup import Setup
from moetune._records.options import DEFAULT_TOKENS, Options, SearchSpace
from moetune._search.accept.finalists import Judge
from moetune._search.timings import Findings
from moetune._tuning.shape import Watch, tune_shape
from tests.samples import FAST, SHAPE, SLOW, environment

OTHER = Config(64, 64, 64, 1, 4, 3)


class Bench(_bench.Bench):
    environment = environment()

    def __init__(self, time):
        self.time = time

    def load(self, load):
        return Setup(baseline=Schedule.of([(1, SLOW)]), baseline_source="heuristic")

    def run(self, heats):
        return [{config: self.timing(config, heat) for config in heat.configs} for heat in heats]

    def timing(self, config, heat):
        laps = [[self.time(config, heat, way, n) for n in range(heat.rounds)] for way in (0, 1)]
        return Failure("crashed") if None in laps[0] else Timing(laps)


def judge(time, steps=((1, SLOW),)):
    judge = Judge(Schedule.of(steps), [32, 64, 128], probe_edges=True)
    (verdict,) = judge.decide(Bench(time), Findings({64: {SLOW: 100, FAST: 80}}, {}))
    return verdict, judge.schedule([verdict])


def only_challenger(time):
    return lambda config, *rest: time(*rest) if config == FAST else 100


def test_a_real_win_serves_its_cell_and_no_more():
    verdict, schedule = judge(only_challenger(lambda *_: 80))
    assert (verdict.before_us, verdict.after_us) == (100, 80)
    assert schedule.steps == ((1, SLOW), (49, FAST), (97, SLOW))


@pytest.mark.parametrize(
    "time",
    [
        lambda heat, routing, lap: 100,
        lambda heat, routing, lap: 99.3,
        lambda heat, routing, lap: 103 if heat.fresh else 80,
        lambda heat, routing, lap: 102 if lap % 3 == 2 else 90,
        lambda heat, routing, lap: 103 if routing else 70,
        lambda heat, routing, lap: 70 if routing else 103 if heat.fresh and lap > 7 else 95,
        lambda heat, routing, lap: None,
        lambda heat, routing, lap: None if heat.fresh else 80,
    ],
    ids=[
        *("luck", "slight", "not-again", "unsteady", "slow-under-skew", "slow-on-some-draws"),
        *("fails", "fails-later"),
    ],
)
def test_the_engines_choice_stays(time):
    verdict, schedule = judge(only_challenger(time))
    assert (verdict.winner, verdict.before_us, verdict.after_us) == (None, 100, 100)
    assert schedule.steps == ((1, SLOW),)


def test_behind_leaders_that_lose_under_one_routing_a_steady_gain_is_found():
    lopsided = {FAST._replace(stages=n): (105, 60) for n in range(5, 10)}
    times = {SLOW: (100, 100), OTHER: (95, 95), **lopsided}
    findings = Findings({64: {config: sum(us) / 2 for config, us in times.items()}}, {})
    bench = Bench(lambda config, heat, routing, lap: times[config][routing])
    (verdict,) = Judge(Schedule.of([(1, SLOW)]), [64], probe_edges=True).decide(bench, findings)
    assert (verdict.winner, verdict.after_us) == (OTHER, 95)


@pytest.mark.parametrize(("losers", "winner"), [(1, OTHER), (3, OTHER), (4, None)])
def test_if_a_leader_loses_on_fresh_draws_the_next_has_a_turn_up_to_the_fourth(losers, winner):
    lucky = {FAST._replace(stages=5 + n): 80 + n for n in range(losers)}
    times = {SLOW: 100, OTHER: 95, **lucky}
    bench = Bench(lambda config, heat, *_: 103 if heat.fresh and config in lucky else times[config])
    judge = Judge(Schedule.of([(1, SLOW)]), [64], probe_edges=True)
    (verdict,) = judge.decide(bench, Findings({64: times}, {}))
    assert (verdict.winner, verdict.after_us) == (winner, 95 if winner else 100)


@pytest.mark.parametrize(
    ("recorded", "uniform_us", "winner"), [(False, 98, FAST), (True, 98, OTHER), (True, 102, FAST)]
)
def test_a_users_counts_choose_among_those_that_lose_nowhere(recorded, uniform_us, winner):
    times = {SLOW: (100, 100), FAST: (90, 92), OTHER: (uniform_us, 88)}
    bench = Bench(lambda config, heat, routing, lap: times[config][routing])
    space = SearchSpace(configs=[FAST.settings(), OTHER.settings()])
    counts = list(range(SHAPE.routed_experts)) if recorded else None
    options = Options(tokens=[64], search_space=space, expert_counts=counts)
    assert tune_shape(bench, SHAPE, options, Watch()).schedule.at(64) == winner


def test_a_winner_ends_where_it_loses():
    _, schedule = judge(only_challenger(lambda heat, *_: 80 if heat.tokens <= 64 else 110))
    assert schedule.steps == ((1, SLOW), (49, FAST), (65, SLOW))


@pytest.mark.parametrize(
    ("behind", "first", "last"),
    [(range(552, 640), 385, 544), (range(440, 470), 489, 768), (range(700, 800), 385, 692)],
)
def test_a_winner_stops_short_of_a_dip_within_its_cell(behind, first, last):
    bench = Bench(only_challenger(lambda heat, *_: 102 if heat.tokens in behind else 96))
    judge = Judge(Schedule.of([(1, SLOW)]), [256, 512, 1024], probe_edges=True)
    (verdict,) = judge.decide(bench, Findings({512: {SLOW: 100, FAST: 96}}, {}))
    assert (verdict.first, verdict.last) == (first, last)


def test_served_counts_are_raced_a_sixteenth_apart_and_a_losers_cell_not_at_all():
    raced = set()

    def time(heat, routing, lap):
        raced.add(heat.tokens)
        return 103 if heat.fresh and heat.tokens == 16384 else 80

    judge = Judge(Schedule.of([(1, SLOW)]), DEFAULT_TOKENS, probe_edges=True)
    findings = Findings({count: {SLOW: 100, FAST: 80} for count in DEFAULT_TOKENS}, {})
    schedule = judge.schedule(judge.decide(Bench(only_challenger(time)), findings))
    assert schedule.steps == ((1, FAST), (12289, SLOW))
    *served, loser = sorted(raced)
    assert (served[:32], served[-1], loser) == (list(range(1, 33)), 12288, 16384)
    assert all(high - low <= max(1, low / 16) for low, high in pairwise(served))


def test_a_winner_that_crashes_beside_its_count_does_so_once_on_each_side():
    crashes = set()

    def time(heat, routing, lap):
        return 80 if heat.tokens == 64 else crashes.add(heat.tokens)

    assert judge(only_challenger(time))[1].steps == ((1, SLOW), (64, FAST), (65, SLOW))
    assert crashes == {61, 68}


@pytest.mark.parametrize(("slow_laps", "end"), [({4}, 97), ({4, 8}, 65)])
def test_at_an_edge_one_slow_round_is_forgiven_and_two_are_not(slow_laps, end):
    def time(heat, routing, lap):
        return 103 if heat.tokens > 64 and lap in slow_laps else 80

    assert judge(only_challenger(time))[1].steps == ((1, SLOW), (49, FAST), (end, SLOW))


def test_draws_that_differ_in_their_work_are_neither_noise_nor_gain():
    def time(config, heat, routing, lap):
        return (80 if config == FAST else 100) * (1 + lap / 5 if heat.fresh else 1)

    verdict, _ = judge(time)
    assert (verdict.before_us, verdict.after_us, verdict.noise) == (100, pytest.approx(80), 0)


def test_a_winner_must_also_beat_the_engines_next_choice():
    times = {SLOW: 100, FAST: 80, OTHER: 70}
    _, schedule = judge(lambda config, *_: times[config], steps=((1, SLOW), (81, OTHER)))
    assert schedule.steps == ((1, SLOW), (49, FAST), (81, OTHER))


def test_noise_alone_almost_never_wins():
    draw = random.Random(0)
    verdicts = [judge(lambda *_: draw.gauss(100, 3))[0] for _ in range(500)]
    assert sum(verdict.winner is not None for verdict in verdicts) <= 5
