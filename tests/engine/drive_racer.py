"""Notes the routings that a heat's rounds would be timed on."""

import json

import interpreted
import torch

from moetune._kernel.benchmark import DRAWS, Heat
from moetune._kernel.setup import Load
from moetune._kernel.shape import Shape
from moetune._worker.gpu.benchmark import Racer
from moetune._worker.gpu.workload import Traffic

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


def laps(tokens, rounds, **how):
    """By routing and then config, by round, the batches of one replay."""
    spy = Spy()
    Racer(traffic.routings, spy, spy, spy).run(Heat(("old", "new"), tokens, rounds, **how))
    return spy.laps


def heats(tokens):
    named = laps(tokens, 3, fresh=True, draws=(DRAWS, 2, 2))
    return laps(tokens, 10), laps(tokens, DRAWS, fresh=True), named


print(json.dumps([heats(tokens) for tokens in (256, 2048, 2049)]))
