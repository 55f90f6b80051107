"""A whole tuning: reuse what is known, and start the workers for the rest."""

import os
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any

from pydantic import ValidationError

from moetune._base.errors import MoetuneError
from moetune._base.progress import Listener, Progress
from moetune._base.schema import explain
from moetune._base.version import VERSION
from moetune._formats.engines import describe
from moetune._kernel.benchmark import AskingBench
from moetune._kernel.protocol import Workers
from moetune._kernel.setup import Environment
from moetune._kernel.shape import Shape
from moetune._records.options import Options
from moetune._records.result import Result, ShapeResult
from moetune._runner.ray_benchmarker import open_bench, probe
from moetune._runner.workers import WORKERS
from moetune._search.timings import Findings
from moetune._store.runs import Store, open_store
from moetune._tuning.checkpoint import Checkpoint, Journal
from moetune._tuning.compare_backends import compare_shape
from moetune._tuning.shape import Watch, fingerprint, tune_shape


@dataclass(frozen=True)
class Means:
    """What a tuning runs on and reports to. None of it changes the result."""

    workers: Workers | None = None  # in place of the engine's own
    listener: Listener = lambda progress: None
    store: Store | None = None
    journal: Journal | None = None
    ray_address: str | None = None
    earlier: Sequence[Result] = ()  # are reused like those of the store


def tune(
    shapes: Sequence[Shape],
    *,
    tokens: Iterable[int] | None = None,
    moe_backend: str = "auto",
    effort: str = "standard",
    time_limit: float | None = None,
    store: str | os.PathLike[str] | None = None,
    engine: str = "vllm",
    max_loras: Iterable[int] | None = None,
    lora_ranks: Iterable[int] | None = None,
    compare_backends: bool = False,
) -> Result:
    """Tune the shapes from `plan` on this machine's GPUs, with the installed engine."""
    counts = None if tokens is None else tuple(tokens)
    options = options_of(
        tokens=counts,
        moe_backend=moe_backend,
        effort=effort,
        time_limit=time_limit,
        engine=engine,
        lora=lora_of(max_loras, lora_ranks),
        compare_backends=compare_backends,
    )
    means = Means(store=None if store is None else open_store(os.fspath(store)))
    result = run(shapes, options, means)
    if means.store:
        means.store.keep(result)
    return result


def lora_of(counts: Iterable[int] | None, ranks: Iterable[int] | None) -> dict[str, Any] | None:
    """Where only one is given, the other is as vLLM has it by default."""
    if counts is None and ranks is None:
        return None
    return {
        "max_loras": (1,) if counts is None else tuple(counts),
        "ranks": (16,) if ranks is None else tuple(ranks),
    }


def options_of(**choices: Any) -> Options:
    try:
        return Options.model_validate(choices)
    except ValidationError as error:
        raise MoetuneError(f"Bad option {explain(error)}.") from None


def run(shapes: Sequence[Shape], options: Options, means: Means) -> Result:
    if not shapes:
        raise MoetuneError("There is no shape to tune.")
    options.check(shapes)
    return _Run(shapes, options, means).result()


def compare(tuned: Result, means: Means) -> Result:
    """An earlier tuning, with the other backends timed beside it."""
    options = tuned.options.model_copy(update={"compare_backends": True})
    options.check([part.shape for part in tuned.shapes])
    if tuned.replay:
        raise MoetuneError("The result is a replay, which cannot stand in for a tuning here.")
    means.listener(Progress(percent=0, text="starting Ray and the engine"))
    with open_bench(means.workers or WORKERS[options.engine], means.ray_address) as bench:
        if bench.environment != tuned.environment:
            raise MoetuneError(
                f"The result is of {describe(tuned.environment)}, but here is another GPU or "
                f"build: {describe(bench.environment)}. Tune again here."
            )
        parts = []
        for index, part in enumerate(tuned.shapes):
            report = partial(_report, means.listener, part.shape, index / len(tuned.shapes))
            standings = compare_shape(bench, part, options, report)
            parts.append(part.model_copy(update={"standings": standings}))
    return tuned.model_copy(update={"options": options, "shapes": tuple(parts)})


def _report(listener: Listener, shape: Shape, share: float, text: str) -> None:
    listener(Progress(percent=int(100 * share), text=f"{shape}: {text}"))


class _Run:
    def __init__(self, shapes: Sequence[Shape], options: Options, means: Means) -> None:
        self._shapes, self._options, self._means = shapes, options, means
        self._workers = means.workers or WORKERS[options.engine]
        self._started = time.monotonic()
        self._checkpoint = Checkpoint.read(means.journal)

    def result(self) -> Result:
        # Starting Ray and the engine takes far longer than asking the store.
        means = self._means
        needs_bench = means.ray_address or self._options.compare_backends
        ask_first = (means.store or means.earlier) and not needs_bench
        environment = probe(self._workers) if ask_first else None
        known = self._known(environment) if environment else []
        parts = list(filter(None, known))
        if environment is None or len(parts) < len(self._shapes):
            environment, parts = self._measure()
        return Result(
            tuner_version=VERSION,
            replay=environment.recording is not None,
            created=datetime.now(UTC),
            seconds=round(time.monotonic() - self._started, 1),
            environment=environment,
            options=self._options,
            configs_tried=sum(part.configs_tried for part in parts if not part.reused),
            shapes=tuple(parts),
        )

    def _known(self, environment: Environment) -> list[ShapeResult | None]:
        finished = {
            part.fingerprint: part.as_reused()
            for result in self._means.earlier
            for part in result.shapes
            if not part.warnings and result.environment == environment
        }
        finished |= {part.fingerprint: part for part in self._checkpoint.finished}
        store, replay = self._means.store, environment.recording is not None
        keys = [fingerprint(environment, shape, self._options) for shape in self._shapes]
        return [finished.get(k) or (store.find(k, replay=replay) if store else None) for k in keys]

    def _measure(self) -> tuple[Environment, list[ShapeResult]]:
        self._means.listener(Progress(percent=0, text="starting Ray and the engine"))
        with open_bench(self._workers, self._means.ray_address) as bench:
            parts, known = [], self._known(bench.environment)
            for index, (shape, part) in enumerate(zip(self._shapes, known, strict=True)):
                if part is None:
                    key = fingerprint(bench.environment, shape, self._options)
                    watch = Watch(
                        report=partial(self._report, index),
                        resume=partial(self._checkpoint.findings, key),
                        save=partial(self._save_search, key),
                        deadline=self._deadline(known[index:].count(None)),
                    )
                    part = tune_shape(bench, shape, self._options, watch)
                    self._save(Checkpoint(finished=(*self._checkpoint.finished, part)))
                parts.append(self._compared(bench, index, part))
            return bench.environment, parts

    def _compared(self, bench: AskingBench, index: int, part: ShapeResult) -> ShapeResult:
        if not self._options.compare_backends:
            return part
        report = partial(self._report, index, 0.95)
        standings = compare_shape(bench, part, self._options, report)
        return part.model_copy(update={"standings": standings})

    def _deadline(self, shapes_left: int) -> float | None:
        """Each shape gets an equal share of the time that is left."""
        if self._options.time_limit is None:
            return None
        now = time.monotonic()
        return now + (self._started + self._options.time_limit - now) / shapes_left

    def _report(self, index: int, share: float, text: str) -> None:
        done = (index + share) / len(self._shapes)
        _report(self._means.listener, self._shapes[index], done, text)

    def _save_search(self, key: str, findings: Findings) -> None:
        self._save(self._checkpoint.searching(key, findings))

    def _save(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        if self._means.journal:
            self._means.journal.write(checkpoint.model_dump_json())
