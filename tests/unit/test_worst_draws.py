"""A challenger that is ahead on the draws of a short race, and may be behind on others."""

import random

import pytest

from moetune._kernel.benchmark import DRAWS, FRESH_ROUNDS, Failure, Timing
from moetune._kernel.config import Schedule
from moetune._search.accept.token_range import Claim, settle
from tests.samples import FAST, SLOW


class Bench:
    def __init__(self, speedup):
        """`speedup` takes the token count, the draw and how often that draw has been timed."""
        self.speedup, self.timed = speedup, []

    def run(self, heats):
        return list(map(self.outcome, heats))

    def outcome(self, heat):
        skewed = []
        for draw in heat.draw_by_round:
            skewed.append(self.speedup(heat.tokens, draw, self.timed.count((heat.tokens, draw))))
            self.timed.append((heat.tokens, draw))
        old, uniform = [100] * heat.rounds, [95] * heat.rounds
        new = Failure("hung") if None in skewed else Timing([uniform, [100 / s for s in skewed]])
        return {SLOW: Timing([old, old]), FAST: new}


def served(bench, first=8, last=16):
    wins = settle(bench, Schedule.of([(1, SLOW)]), [Claim(FAST, 8, first, last)])
    return [(win.claim.first, win.claim.last) for win in wins]


def uneven(draw):
    return 1.01 + draw % 3 * 0.02


@pytest.mark.parametrize("bad", [4, FRESH_ROUNDS + 1, DRAWS])
@pytest.mark.parametrize(("tokens", "left"), [(8, []), (12, [(8, 11)])])
def test_one_draw_that_is_slow_again_ends_a_winner(bad, tokens, left):
    bench = Bench(lambda n, draw, _: 0.985 if (n, draw) == (tokens, bad) else uneven(draw))
    assert served(bench) == left


def test_rounds_that_are_slow_only_once_are_the_timers():
    bench = Bench(lambda n, draw, before: 0.9 if draw % 9 == 4 and not before else uneven(draw))
    assert served(bench) == [(8, 16)]


def test_the_timers_slips_do_not_hide_a_slow_draw():
    def speedup(tokens, draw, before):
        return 0.98 if draw == 30 else 0.9 if draw in (20, 40, 50) and not before else uneven(draw)

    assert served(Bench(speedup)) == []


def test_a_gain_that_varies_widely_but_never_turns_is_kept():
    assert served(Bench(lambda n, draw, _: 1.016 if draw % 2 else 1.13)) == [(8, 16)]


@pytest.mark.parametrize(("step", "left"), [(0.005, [(8, 16)]), (0.015, [])])
def test_a_draw_may_come_nearer_to_a_clear_loss_where_draws_lie_close(step, left):
    bench = Bench(lambda n, draw, _: 0.988 if draw == 30 else 0.995 + draw % 3 * step)
    assert served(bench) == left


def test_a_failure_on_a_later_draw_is_a_loss():
    assert served(Bench(lambda n, draw, _: None if draw == 40 else uneven(draw))) == []


def test_a_steady_gain_needs_no_more_draws():
    bench = Bench(lambda n, draw, _: 1.02 + draw % 3 * 0.003)
    assert served(bench) == [(8, 16)]
    assert len(bench.timed) == 9 * FRESH_ROUNDS


@pytest.mark.parametrize(("deviation", "least", "most"), [(0.018, 0, 4), (0.003, 200, 200)])
def test_a_slight_gain_is_kept_only_if_its_draws_lie_close(deviation, least, most):
    """At the wider spread, one draw in twelve is over 2% slower."""

    def kept(seed):
        chance = random.Random(seed)
        draws = [chance.gauss(1.005, deviation) for _ in range(1 + DRAWS)]
        return bool(served(Bench(lambda n, draw, _: draws[draw]), 8, 8))

    assert least <= sum(map(kept, range(200))) <= most
