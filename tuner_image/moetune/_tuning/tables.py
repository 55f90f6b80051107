"""Finds a tuned shape's tables: with each backend's flag, and with the plugin on a backend.

Every table is timed directly beside the server as it is, and gains at a token count only if it
passes the acceptance test there. A step that an earlier run or a checkpoint has done is skipped.
"""

from collections.abc import Callable, Mapping
from functools import cached_property
from statistics import median
from typing import Any

from moetune._base.errors import EngineError
from moetune._formats.engine import Feature
from moetune._formats.engines import ENGINES
from moetune._kernel.benchmark import BackendBenchmarker, Failure
from moetune._kernel.candidate import TRITON, Candidate, OnBackend, Prepared
from moetune._kernel.config import ByTokens
from moetune._plugin import source_digest
from moetune._records.backend_comparison import (
    MAX_REASON,
    BackendComparison,
    DefaultBackend,
    Permutes,
)
from moetune._records.options import Options
from moetune._records.shape_result import ShapeResult
from moetune._records.table import Table
from moetune._search.accept.paired import PairedTest, beside
from moetune._tuning.hooks import CUT_SHORT, SearchHooks
from moetune._tuning.plugin_tables import PluginSearch

_Schedule = ByTokens[Candidate]
_Tests = Mapping[int, PairedTest]
_PERMUTE_PASSES = 3  # One stall can spoil a whole pass.


def as_asked(part: ShapeResult, options: Options) -> ShapeResult:
    """Drop the tables of other kernels than the options name, and those of another plugin."""
    wanted = options.kernel_names, source_digest()
    kept = (t for t in part.tables if not t.plugin or (t.plugin.tried, t.plugin.source) == wanted)
    return part.model_copy(update={"tables": tuple(kept)})


def is_whole(part: ShapeResult, options: Options) -> bool:
    return not any(_due(part, options).values())


def with_tables(
    benchmarker: BackendBenchmarker, part: ShapeResult, options: Options, hooks: SearchHooks
) -> ShapeResult:
    if is_whole(part := as_asked(part, options), options):
        return part
    timer = _TableTimer(benchmarker, part, options, hooks)
    for step in _due(part, options):
        if _due(timer.part, options)[step]:  # One step can undo a later one.
            step(timer)
            hooks.finish(timer.part)
    return timer.part


class _TableTimer:
    def __init__(
        self,
        benchmarker: BackendBenchmarker,
        part: ShapeResult,
        options: Options,
        hooks: SearchHooks,
    ) -> None:
        self._benchmarker, self.part, self._options, self._hooks = benchmarker, part, options, hooks
        self._tokens = tuple(row.tokens for row in part.rows)
        # Another seed, since Triton's winners were chosen on the first.
        spec = options.benchmark_spec(part.shape, self._tokens, seed=1)
        self._untuned = _Schedule(benchmarker.load(spec).baseline.steps)
        self._tuned = _Schedule(part.schedule.steps)

    @cached_property
    def _own(self) -> tuple[str | None, Prepared | Failure]:
        """The --moe-backend of the server's own backend, and its layer."""
        name = TRITON
        if self.part.backend and not self.part.is_read:
            self._hooks.report(0.9, f"building the server's own backend, {self.part.backend.name}")
            if isinstance(
                name := self._benchmarker.ask("flag_of", self.part.backend.name), Failure
            ):
                return None, name
        return name, self._benchmarker.prepare(name)

    def _stock(self) -> _Schedule | None:
        if self.part.is_read:
            return self._untuned
        name, layer = self._own
        return _Schedule.always(OnBackend(name)) if name and isinstance(layer, Prepared) else None

    def time_default(self) -> None:
        """Time tuned Triton beside the server's own backend, which is another."""
        assert self.part.backend is not None
        stock, (name, layer) = self._stock(), self._own
        tests = self._beside(stock, self._tuned) if stock else layer
        assert not isinstance(tests, Prepared)
        default = DefaultBackend(backend=self.part.backend.name, name=name)
        if isinstance(tests, Failure):
            found: dict[str, Any] = {"problem": tests.reason[:MAX_REASON]}
            tables: tuple[Table, ...] = ()
        else:
            found = {"time_ratios": _measured(tests)}
            tables = (Table(backend=TRITON, speedups=_accepted(tests)),)
        self._update(default=default.model_copy(update=found), tables=tables, standings=None)

    def add_plugin(self) -> None:
        """Try the plugin on the server's own backend, and on Triton if a flag gives that."""
        part, (name, layer) = self.part, self._own
        bases: dict[str | None, tuple[str, Prepared | Failure, _Schedule]] = {}  # by added flag
        if name and part.stock_us:
            up_to = part.backend.reads_up_to if part.backend else 0
            with_files = self._tuned.replace(up_to + 1, None, OnBackend(name))
            bases[None] = name, layer, self._tuned if part.is_read else with_files
        if not part.is_read and part.backend and part.backend.flag:
            bases[TRITON] = TRITON, self._benchmarker.prepare(TRITON), self._tuned
        search = PluginSearch(self._benchmarker, self._tokens, self._options, self._hooks)
        for flag, (backend, prepared, baseline) in bases.items():
            plugin, schedule = search.on(backend, prepared, baseline)
            stock = self._stock() if plugin.ranges and part.stock_us else None
            tests = self._beside(stock, schedule) if stock else {}
            if isinstance(tests, Failure):
                lost = {"ranges": (), "problem": tests.reason[:MAX_REASON]}
                plugin, tests = plugin.model_copy(update=lost), {}
            self._add(Table(backend=flag, plugin=plugin, speedups=_accepted(tests)))

    def compare(self) -> None:
        """Time every other backend."""
        if isinstance(names := self._benchmarker.ask("other_backends"), Failure):
            raise EngineError(f"The engine cannot list its backends: {names.reason}")
        part, own = self.part, self.part.default
        times = {TRITON: {row.tokens: row.after_us for row in part.rows}}
        not_run: dict[str, str] = {}
        # Without the server's own times, the backends can still be compared with each other.
        stock = self._stock() if part.stock_us else None
        reference = part.stock_us if stock else times[TRITON]
        self._update(tables=tuple(t for t in part.tables if t.backend in (None, TRITON)))
        for name in names:
            if own and name == own.name:
                not_run |= {name: own.problem} if own.problem else {}
                times |= {name: _rounded(part.stock_us)} if part.stock_us else {}
            elif isinstance(tests := self._time_backend(stock or self._tuned, name), Failure):
                not_run[name] = tests.reason[:MAX_REASON]
            else:
                times[name] = _rounded({n: reference[n] / s for n, s in _measured(tests).items()})
                self._add(Table(backend=name, speedups=_accepted(tests) if stock else {}))
        self._update(standings=BackendComparison(times=times, not_run=not_run, **self._permutes()))

    def _permutes(self) -> dict[str, Any]:
        """Time vLLM's kernels that sort tokens by expert. Return the fields that hold them."""
        self._hooks.report(0.97, "timing the permute kernels")
        passes = []
        for _ in range(_PERMUTE_PASSES):
            if isinstance(answer := self._benchmarker.ask("permutes"), Failure):
                return {"permutes": {}, "permutes_not_run": answer.reason[:MAX_REASON]}
            passes.append(answer)
        permutes = {
            n: Permutes(**{name: median(each[n][name] for each in passes) for name in names})
            for n, names in passes[0].items()
        }
        return {"permutes": permutes}

    def _time_backend(self, baseline: _Schedule, name: str) -> _Tests | Failure:
        if not self._hooks.has_time():
            return Failure("the time limit was reached")
        self._hooks.report(0.95, f"timing {name}")
        if isinstance(layer := self._benchmarker.prepare(name), Failure):
            return layer
        tests = self._beside(baseline, _Schedule.always(OnBackend(name)))
        self._benchmarker.release(name)
        return tests

    def _beside(self, baseline: _Schedule, schedule: _Schedule) -> _Tests | Failure:
        """Put the schedule to the acceptance test, at each token count where it differs."""
        tests = beside(self._benchmarker, baseline, schedule, self._tokens)
        return next((test.failure for test in tests.values() if test.failure), tests)

    def _add(self, table: Table) -> None:
        self._update(tables=(*self.part.tables, table))

    def _update(self, **fields: object) -> None:
        if self._hooks.has_run_out and CUT_SHORT not in self.part.warnings:
            fields["warnings"] = (*self.part.warnings, CUT_SHORT)
        self.part = self.part.model_copy(update=fields)


def _measured(tests: _Tests) -> dict[int, float]:
    return {count: round(test.speedup, 4) for count, test in tests.items()}


def _accepted(tests: _Tests) -> dict[int, float]:
    """Return the speed-ups, of which a gain counts only if it has passed the test."""
    return {n: each if tests[n].passed else min(each, 1) for n, each in _measured(tests).items()}


def _rounded(times: Mapping[int, float]) -> dict[int, float]:
    return {count: round(us, 2) for count, us in times.items()}


def _due(part: ShapeResult, options: Options) -> dict[Callable[[_TableTimer], None], bool]:
    """Return the steps in their order, each with whether it is still to be done."""
    can_compare = Feature.COMPARE in ENGINES[options.engine].features
    has_plugin = any(each.plugin for each in part.tables)
    return {
        _TableTimer.time_default: can_compare and not part.stock_us,
        _TableTimer.add_plugin: bool(options.kernel_names) and not has_plugin,
        _TableTimer.compare: options.compare_backends and not part.standings,
    }
