"""Times CUDA graphs, as a server replays them, so that Python's overhead does not count."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

# About 125 µs. A GPU that catches up with a busy host would count its wait for the graph's launch.
_HEAD_START_CYCLES = 250_000


class Runner(NamedTuple):
    graph: torch.cuda.CUDAGraph
    prepare: Callable[[], object] = lambda: None  # before each replay, and not timed


class Stopwatch:
    def __init__(self) -> None:
        torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured.
        cache_bytes = torch.cuda.get_device_properties(0).L2_cache_size
        self._filler = torch.zeros(cache_bytes // 2, dtype=torch.float32, device="cuda")
        self._pool = torch.cuda.graph_pool_handle()
        # A pool ends with its last graph. Keeping one saves allocating anew for each candidate.
        self._anchor = self.capture(lambda: torch.zeros(1, device="cuda"))

    def capture(self, work: Callable[[], object]) -> torch.cuda.CUDAGraph:
        # Not `torch.cuda.graph`, which collects garbage and empties the allocator every time.
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool=self._pool)
        try:
            work()
        finally:
            graph.capture_end()
        return graph

    def race(self, runners: Sequence[Runner], rounds: int) -> list[list[float]]:
        """Microseconds by runner and round. The order turns each round, to favour none."""
        laps: list[list[tuple[torch.cuda.Event, torch.cuda.Event]]] = [[] for _ in runners]
        order = list(range(len(runners)))
        for _ in range(rounds):
            for index in order:
                start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                runners[index].prepare()
                torch.cuda._sleep(_HEAD_START_CYCLES)
                self._filler.sum()  # Empties L2.
                start.record()
                runners[index].graph.replay()
                end.record()
                laps[index].append((start, end))
            order.reverse()
        torch.cuda.synchronize()
        return [[1000 * start.elapsed_time(end) for start, end in times] for times in laps]
