"""A timer that looks its timings up in a recording. Imports only the standard library."""

from collections.abc import Mapping
from dataclasses import dataclass

from moetune._kernel.benchmark import Failure, Heat, Outcome, Timing
from moetune._kernel.config import Config, Schedule
from moetune._kernel.protocol import Kernel
from moetune._kernel.setup import Environment, Grid, Load, Setup
from moetune._kernel.shape import Shape


@dataclass(frozen=True)
class Tape:
    environment: Environment
    shape: Shape
    defaults: Mapping[int, Config]
    rows: Mapping[Config, Mapping[int, float] | Failure]


class ReplayTimer:
    def __init__(self, *tapes: Tape) -> None:
        self._tapes = {tape.shape: tape for tape in tapes}
        self._tape = tapes[0]

    def environment(self) -> Environment:
        return self._tape.environment

    def load(self, load: Load) -> Setup:
        self._tape = self._tapes[load.shape]
        return Setup(
            baseline=Schedule.nearest(self._tape.defaults),
            baseline_source="heuristic",
            grid=Grid(tuple(sorted(self._tape.defaults)), tuple(self._tape.rows)),
        )

    def kernels(self, heat: Heat) -> dict[Config, list[Kernel]]:
        return {}

    def run(self, heat: Heat) -> Outcome:
        rows = {config: self._tape.rows[config] for config in heat.configs}
        return {
            config: row
            if isinstance(row, Failure)
            else Timing(((row[heat.tokens],) * heat.rounds,))
            for config, row in rows.items()
        }
