"""Times other kernels of vLLM in turns with ours, on the shape that is loaded."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from statistics import mean, median

import torch
from vllm.platforms import current_platform

from moetune._base.errors import MoetuneError, summary
from moetune._kernel.config import Schedule
from moetune._kernel.setup import Load
from moetune._worker.gpu.benchmark import wrong_output
from moetune._worker.gpu.graph_timer import Runner
from moetune._worker.gpu.reference import Reference
from moetune._worker.gpu.timer import Gpu
from moetune._worker.gpu.workload import Workload, sample_all
from moetune._worker.vllm.backends.layer import Rival
from moetune._worker.vllm.backends.permute import Permuters
from moetune._worker.vllm.experts import VllmExperts
from moetune._worker.vllm.lookup import as_if_in_file


class Contest:
    def __init__(self, gpu: Gpu, load: Load, workload: Workload, experts: VllmExperts) -> None:
        self._gpu, self._load, self._workload, self._experts = gpu, load, workload, experts

    def duel(self, name: str, tuned: Schedule, rounds: int) -> dict[int, float]:
        """By token count, how many times as long as tuned Triton that backend takes."""
        with _refusing():
            rival = Rival(self._load, name, current_platform.fp8_dtype(), self._gpu.device)
            reference = Reference(rival.shape, rival.up, rival.down, self._workload.uneven)
            # The largest first, so that no buffer grows once a graph points into it.
            rival.warm_up(reference.batch.head(max(self._load.tokens)))
            return {n: self._ratio(rival, reference, tuned, n, rounds) for n in self._load.tokens}

    def permutes(self, rounds: int) -> dict[int, dict[str, float]]:
        with _refusing():
            return {count: self._permutes(count, rounds) for count in self._load.tokens}

    def _ratio(
        self, rival: Rival, reference: Reference, tuned: Schedule, tokens: int, rounds: int
    ) -> float:
        config = tuned.at(tokens)
        batches = sample_all(self._workload.routings, tokens)
        self._experts.poison(tokens)
        with as_if_in_file(config):  # Some backends hand small batches to Triton.
            error = reference.error(rival.prepared(reference.batch.head(tokens))())
            if failure := wrong_output(reference, error, tokens):
                raise MoetuneError(failure.reason)
            ours = [partial(self._experts, config, batch) for batch in batches]
            ours[0]()  # Compiling cannot be captured.
            laps = self._race([*ours, *map(rival.prepared, batches)], rounds)
        sides = laps[: len(batches)], laps[len(batches) :]
        triton, other = ([mean(each) for each in zip(*side, strict=True)] for side in sides)
        return float(median(theirs / us for us, theirs in zip(triton, other, strict=True)))

    def _permutes(self, tokens: int, rounds: int) -> dict[str, float]:
        laps: dict[str, list[float]] = {}
        for batches in self._workload.routings:
            kernels = Permuters(
                self._load.shape, batches[0].head(tokens), current_platform.fp8_dtype()
            )
            calls = {
                f"{name}_{step}": call
                for name, pair in (("triton", kernels.triton()), ("cuda", kernels.cuda()))
                for step, call in pair._asdict().items()
            }
            for name, times in zip(calls, self._race(list(calls.values()), rounds), strict=True):
                laps.setdefault(name, []).append(median(times))
        return {name: round(mean(times), 2) for name, times in laps.items()}

    def _race(self, calls: Sequence[Callable[[], object]], rounds: int) -> list[list[float]]:
        """Without the first round, which only warms up."""
        watch = self._gpu.stopwatch
        return [laps[1:] for laps in watch.race([Runner(watch.capture(c)) for c in calls], rounds)]


@contextmanager
def _refusing() -> Iterator[None]:
    """A backend that is missing or broken is an answer, for as long as the GPU still works."""
    reason = None
    try:
        yield
    except Exception as error:
        reason = str(error) if isinstance(error, MoetuneError) else summary(error)
    torch.cuda.synchronize()
    gc.collect()
    torch.cuda.empty_cache()
    if reason is not None:
        raise MoetuneError(reason)
