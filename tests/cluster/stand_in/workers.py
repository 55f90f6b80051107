"""A vLLM whose default, CUTLASS, loses to tuned Triton, and that to the plugin up to 16 tokens."""

from dataclasses import replace

from moetune._kernel.benchmark import Timing
from moetune._kernel.candidate import OnBackend
from moetune._kernel.config import ConfigByTokens
from moetune._kernel.setup import KernelInfo
from tests import faulty_engine, whole_engine
from tests.samples import CUTLASS, SLOW, environment, prepared


class Timer(faulty_engine.DefaultTimer):
    def environment(self):
        return replace(environment(), engine_version="0.36.0")

    def load(self, spec):
        self.tokens, baseline = spec.tokens, ConfigByTokens.of([(1, SLOW)])
        return KernelInfo(baseline=baseline, baseline_source="heuristic", backend=CUTLASS)

    def run(self, request):
        def time(config):
            if isinstance(config, OnBackend):
                return 40 if config.kernel and request.tokens <= 16 else 100
            return 100 if config == SLOW else 80

        return {c: Timing(((time(c),) * request.repetitions,) * 2) for c in request.configs}

    def other_backends(self):
        return ["cutlass"]

    def prepare(self, backend):
        return prepared(backend)


BY_FACTORY = {
    "start_timer": Timer,
    "start_asker": whole_engine.Asker,
    "start_server": whole_engine.Server,
    "TritonCompiler": faulty_engine.Compiler,
}
