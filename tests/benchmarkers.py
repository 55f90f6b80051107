"""The two stand-ins for a GPU: one computes its timings, and one looks them up in a recording."""

from dataclasses import replace
from math import log2
from typing import NamedTuple

from benchmarks.search_quality import ReplayBenchmarker
from moetune import Result
from moetune._kernel.benchmark import Benchmarker, Failure, Timing
from moetune._kernel.config import ConfigByTokens
from moetune._kernel.setup import BenchmarkSpec, KernelInfo
from moetune._records.options import Options
from moetune._tuning.hooks import SearchHooks
from moetune._tuning.shape import tune_shape
from tests.samples import SHAPE, SLOW, environment, prepared, result


class Call(NamedTuple):
    """The circumstances of one simulated call of the kernel."""

    tokens: int
    skewed: bool
    held_out: bool
    repetition: int
    sample: int
    spec: BenchmarkSpec | None


class Simulated(Benchmarker):
    """`time(config, call)` gives the microseconds of a call, or None if it crashes.

    The keywords are fields of `KernelInfo`. Each may be a function of the spec that is loaded.
    """

    def __init__(self, time, *, engine="vllm", **kernel_info):
        self.environment, self._time, self._spec = environment(engine=engine), time, None
        self._kernel_info = {"baseline": always(SLOW), "baseline_source": "heuristic"} | kernel_info
        self.requests = []

    def load(self, spec):
        self._spec = spec
        return KernelInfo(
            **{k: v(spec) if callable(v) else v for k, v in self._kernel_info.items()}
        )

    def run(self, requests):
        self.requests += requests
        return [{c: self._timing(c, request) for c in request.configs} for request in requests]

    def ask(self, method, *args):
        return {"flag_of": "cutlass", "other_backends": ["cutlass"], "permutes": {}}[method]

    def prepare(self, backend):
        return prepared(backend)

    def release(self, backend):
        pass

    @property
    def trials(self):
        """Every config that was timed, with its token count."""
        return {(config, request.tokens) for request in self.requests for config in request.configs}

    def _timing(self, config, request):
        times = [
            [
                self._time(
                    config, Call(request.tokens, skewed, bool(request.held_out), *each, self._spec)
                )
                for each in enumerate(request.samples)
            ]
            for skewed in (False, True)
        ]
        return Failure("crashed") if None in times[0] + times[1] else Timing(times)


class Replayed(ReplayBenchmarker):
    """Replays a recording. The keywords replace fields of its `KernelInfo`."""

    def __init__(self, recording, **kernel_info):
        super().__init__(recording)
        self._kernel_info, self.requests = kernel_info, []

    def load(self, spec):
        return replace(super().load(spec), **self._kernel_info)

    def run(self, requests):
        self.requests += requests
        return super().run(requests)


always = ConfigByTokens.always


def distance(config, goal):
    """Return how many doublings the six keys of two configs are apart."""
    return sum(abs(log2(a / b)) for a, b in zip(config[:6], goal[:6], strict=True))


def tune(benchmarker, shape=SHAPE, hooks=None, **options):
    return tune_shape(benchmarker, shape, Options(**options), hooks or SearchHooks())


def tune_and_store(benchmarker, shape=SHAPE, hooks=None, **options):
    """Return the whole result of tuning a shape, as it would be read back from its file."""
    shapes = (tune(benchmarker, shape, hooks, **options),)
    whole = result(options=Options(**options)).with_shapes(shapes)
    return Result.model_validate_json(whole.model_dump_json())
