"""Times CUDA graphs, as a server replays them, so that Python's overhead does not count."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

# About 125 µs. A GPU that catches up with a busy host would count its wait for the graph's launch.
_DELAY_CYCLES = 250_000


class TimedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    prepare: Callable[[], object] = lambda: None  # before each replay, and not timed


class GraphTimer:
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

    def time_interleaved(self, graphs: Sequence[TimedGraph], repetitions: int) -> list[list[float]]:
        """Return microseconds by graph and repetition. The order alternates, to favour no graph."""
        events: list[list[tuple[torch.cuda.Event, torch.cuda.Event]]] = [[] for _ in graphs]
        order = list(range(len(graphs)))
        for _ in range(repetitions):
            for index in order:
                start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                graphs[index].prepare()
                torch.cuda._sleep(_DELAY_CYCLES)
                self._filler.sum()  # Empties L2.
                start.record()
                graphs[index].graph.replay()
                end.record()
                events[index].append((start, end))
            order.reverse()
        torch.cuda.synchronize()
        return [[1000 * start.elapsed_time(end) for start, end in each] for each in events]
