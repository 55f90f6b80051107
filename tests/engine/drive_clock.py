"""Runs the GPU's clock on a simulated stream, which starts work only once it is queued."""

import json
from types import SimpleNamespace

import torch

from moetune._worker.vllm.server import gpu_clock

now = SimpleNamespace(host=0.0, gpu=0.0)  # milliseconds


def launch(ms):
    now.gpu = max(now.gpu, now.host) + ms


def synchronize(*args):
    now.host = max(now.host, now.gpu)


class Event:
    synchronize = synchronize

    def __init__(self, enable_timing):
        pass

    def record(self):
        launch(0)
        self.at = now.gpu

    def elapsed_time(self, later):
        return later.at - self.at


def timed(layers, host_ms, gpu_ms, *, through):
    """Return the clock's time for two steps, which end with 1 ms of sampling."""

    def execute_model():
        now.host += 3
        for _ in range(layers):
            getattr(*through)(None)

    def layer(self):
        now.host += host_ms
        launch(gpu_ms)

    setattr(*through, layer)
    runner = SimpleNamespace(execute_model=execute_model, sample_tokens=lambda: launch(1))
    clock = gpu_clock.GpuClock()
    with clock.running(runner):
        for _ in range(2):
            runner.execute_model()
            runner.sample_tokens()
            synchronize()
    assert (getattr(*through), runner.execute_model) == (layer, execute_model)
    return [round(ms, 6) for ms in clock.read()]


torch.cuda.Event, torch.cuda.synchronize = Event, synchronize
torch.cuda._sleep = lambda cycles: launch(cycles / 2e6)
gpu_clock.time = SimpleNamespace(perf_counter=lambda: now.host / 1000)
GRAPH, LAYER = (torch.cuda.CUDAGraph, "replay"), (gpu_clock.MoERunner, "_forward_impl")
answers = {
    "one graph": timed(1, 0.1, 5, through=GRAPH),
    "a graph for each layer, on a slow host": timed(48, 2, 0.25, through=GRAPH),
    "eager, on a slow host": timed(48, 4, 0.25, through=LAYER),
    "eager, on a fast host": timed(48, 0.1, 2, through=LAYER),
}
print(json.dumps(answers))
