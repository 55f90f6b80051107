"""Notes the routings that a benchmark's repetitions would be timed on."""

import json

import interpreted
import torch

from moetune._kernel.benchmark import ROUTING_SAMPLES, BenchmarkRequest
from moetune._kernel.setup import BenchmarkSpec
from moetune._kernel.shape import Shape
from moetune._worker.gpu.benchmark import KernelBenchmark
from moetune._worker.gpu.workload import Traffic

interpreted.gpu()
traffic = Traffic(
    BenchmarkSpec(Shape(experts=8, top_k=2, hidden=16, intermediate=16), (4096,)), "cpu"
)


class Spy:
    """Stands in for the kernel, its reference and the graph timer."""

    batch, tolerance = traffic.uneven, 0

    def __init__(self):
        self.calls, self.replays = [], []

    def __call__(self, config, batch, copy=0):
        self.calls.append(hash(tuple(torch.flatten(batch.expert_ids).tolist())))

    def poison(self, tokens):
        pass

    def error(self, output):
        return 0

    def capture(self, work):
        return work

    def time_interleaved(self, graphs, repetitions):
        self.replays = [[] for _ in graphs]
        for _ in range(repetitions):
            for graph, replays in zip(graphs, self.replays, strict=True):
                self.calls = []
                graph.prepare()
                graph.graph()
                replays.append(self.calls)
        return [[100.0] * repetitions for _ in graphs]


def replays(tokens, repetitions, **how):
    """Return the batches of each replay: by routing and config, and then by repetition."""
    spy = Spy()
    KernelBenchmark(traffic.routings, spy, spy, spy).run(
        BenchmarkRequest(("old", "new"), tokens, repetitions, **how)
    )
    return spy.replays


def requests(tokens):
    named = replays(tokens, 3, held_out=(ROUTING_SAMPLES, 2, 2))
    every = tuple(range(1, ROUTING_SAMPLES + 1))
    return replays(tokens, 10), replays(tokens, ROUTING_SAMPLES, held_out=every), named


print(json.dumps([requests(tokens) for tokens in (256, 2048, 2049)]))
