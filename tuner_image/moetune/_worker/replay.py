"""A timer that looks its timings up in a recording. Imports only the standard library."""

from collections.abc import Mapping
from dataclasses import dataclass

from moetune._kernel.benchmark import BenchmarkRequest, Failure, Outcome, Timing
from moetune._kernel.candidate import Candidate
from moetune._kernel.config import Config, ConfigByTokens
from moetune._kernel.protocol import Kernel
from moetune._kernel.setup import BenchmarkSpec, Environment, Grid, KernelInfo
from moetune._kernel.shape import Shape


@dataclass(frozen=True)
class Recording:
    environment: Environment
    shape: Shape
    defaults: Mapping[int, Config]
    rows: Mapping[Config, Mapping[int, float] | Failure]


class ReplayTimer:
    def __init__(self, *recordings: Recording) -> None:
        self._recordings = {recording.shape: recording for recording in recordings}
        self._recording = recordings[0]

    def environment(self) -> Environment:
        return self._recording.environment

    def load(self, spec: BenchmarkSpec) -> KernelInfo:
        self._recording = self._recordings[spec.shape]
        return KernelInfo(
            baseline=ConfigByTokens.nearest(self._recording.defaults),
            baseline_source="heuristic",
            grid=Grid(tuple(sorted(self._recording.defaults)), dict.fromkeys(self._recording.rows)),
        )

    def kernels(self, request: BenchmarkRequest) -> dict[Candidate, list[Kernel]]:
        return {}

    def run(self, request: BenchmarkRequest) -> Outcome:
        return {config: self._timing(config, request) for config in request.configs}

    def _timing(self, config: Candidate, request: BenchmarkRequest) -> Timing | Failure:
        assert isinstance(config, Config)
        if isinstance(row := self._recording.rows[config], Failure):
            return row
        return Timing(((row[request.tokens],) * request.repetitions,))
