"""Notes the routings that a heat's rounds would be timed on."""

import json

import interpreted
import torch

from moetune._bench import FRESH_ROUNDS, Heat, Load
from moetune._gpu.racer import Racer
from moetune._gpu.workload import Traffic
from moetune._shape import Shape

interpreted.gpu()
traffic = Traffic(Load(Shape(experts=8, top_k=2, hidden=16, intermediate=16), (4096,)), "cpu")


class Spy:
    """The kernel, its reference and the stopwatch."""

    batch, tolerance = traffic.uneven, 0

    def __init__(self):
        self.calls, self.laps = [], []

    def __call__(self, config, batch, copy=0):
        self.calls.append(hash(tuple(torch.flatten(batch.expert_ids).tolist())))

    def poison(self, tokens):
        pass

    def error(self, output):
        return 0

    def capture(self, work):
        return work

    def race(self, runners, rounds):
        self.laps = [[] for _ in runners]
        for _ in range(rounds):
            for runner, laps in zip(runners, self.laps, strict=True):
                self.calls = []
                runner.prepare()
                runner.graph()
                laps.append(self.calls)
        return [[100.0] * rounds for _ in runners]


def laps(tokens, fresh):
    """By routing and then config, by round, the batches of one replay."""
    spy = Spy()
    Racer(traffic.routings, spy, spy, spy).run(Heat(("old", "new"), tokens, FRESH_ROUNDS, fresh))
    return spy.laps


print(json.dumps([[laps(tokens, False), laps(tokens, True)] for tokens in (36, 1024, 4096)]))
