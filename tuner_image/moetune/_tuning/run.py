"""Runs a whole tuning: it reuses what is known, and starts the workers for the rest."""

import os
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property, partial
from typing import Any

from moetune._base.errors import MoetuneError
from moetune._base.progress import Listener, Progress
from moetune._base.schema import explained
from moetune._base.version import VERSION
from moetune._formats.engines import ENGINES, describe
from moetune._kernel.protocol import Workers
from moetune._kernel.setup import Environment
from moetune._kernel.shape import Shape
from moetune._records.options import Options
from moetune._records.result import Result
from moetune._records.server import ServerWork
from moetune._records.shape_result import ShapeResult
from moetune._runner.ray_benchmarker import open_benchmarker, probe
from moetune._runner.workers import WORKERS
from moetune._store.runs import Store, open_store
from moetune._tuning.ask_engine import Answer, Question
from moetune._tuning.checkpoint import Checkpoint, CheckpointStore
from moetune._tuning.hooks import SearchHooks
from moetune._tuning.prove import prove
from moetune._tuning.shape import fingerprint, tune_shape
from moetune._tuning.tables import as_asked, is_whole, with_tables

_TRITON_SHARE = 0.6  # of a shape's time, if the plugin's kernels are searched after it


@dataclass(frozen=True)
class RunContext:
    """What a tuning runs on and reports to. None of it changes the result."""

    workers: Workers | None = None  # in place of the engine's own
    listener: Listener = lambda progress: None
    store: Store | None = None
    checkpoint_store: CheckpointStore | None = None
    ray_address: str | None = None
    earlier: Sequence[Result] = ()  # are reused like those of the store

    def workers_for(self, options: Options) -> Workers:
        return self.workers or WORKERS[options.engine]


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
    decode_kernel: bool = False,
    kernels: bool = True,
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
        decode_kernel=decode_kernel,
        kernels=kernels,
    )
    context = RunContext(store=None if store is None else open_store(os.fspath(store)))
    result = run(shapes, options, context)
    if context.store:
        try:
            context.store.keep(result)
        except MoetuneError as error:
            warnings.warn(f"The result was not stored: {error}", RuntimeWarning, stacklevel=2)
    return result


def lora_of(counts: Iterable[int] | None, ranks: Iterable[int] | None) -> dict[str, Any] | None:
    """Return the LoRA options. If only one list is given, the other is vLLM's default."""
    if counts is None and ranks is None:
        return None
    return {
        "max_loras": (1,) if counts is None else tuple(counts),
        "ranks": (16,) if ranks is None else tuple(ranks),
    }


def options_of(**choices: Any) -> Options:
    with explained("Bad option"):
        return Options.model_validate(choices)


def run(
    shapes: Sequence[Shape], options: Options, context: RunContext, server: ServerWork | None = None
) -> Result:
    """Tune the shapes. With a `server`, they only stand in if its engine cannot be asked."""
    if not (shapes or server):
        raise MoetuneError("There is no shape to tune.")
    options.check(shapes)
    started = time.monotonic()
    if server is None:
        result = _Run(lambda: Answer(shapes), options, context).result()
    else:
        asker = context.workers_for(options).asker
        with closing(Question(ENGINES[options.engine], server, asker)) as question:
            ask = partial(question.answer, shapes)
            result = _Run(ask, options, context, server.token_limit).result()
    if not options.verify:
        return result
    result = prove(result, server, context.workers_for(options), context.listener)
    return result.model_copy(update={"seconds": round(time.monotonic() - started, 1)})


def compare(tuned: Result, context: RunContext) -> Result:
    """Time the other backends beside an earlier tuning, and return it with that comparison."""
    options = tuned.options.model_copy(update={"compare_backends": True})
    shapes = [part.shape for part in tuned.shapes]
    options.check(shapes)
    if tuned.replay:
        raise MoetuneError("The result is a replay, which cannot stand in for a tuning here.")
    context.listener(Progress(percent=0, text="starting Ray and the engine"))
    with open_benchmarker(context.workers_for(options), context.ray_address) as benchmarker:
        if benchmarker.environment != tuned.environment:
            raise MoetuneError(
                f"The result is of {describe(tuned.environment)}, but here is another GPU or "
                f"build: {describe(benchmarker.environment)}. Tune again here."
            )
        parts = []
        for index, part in enumerate(tuned.shapes):
            hooks = SearchHooks(partial(_report, context.listener, shapes, index))
            uncompared = part.model_copy(update={"standings": None})
            parts.append(with_tables(benchmarker, uncompared, options, hooks))
    return tuned.model_copy(update={"options": options}).with_shapes(parts)


def _report(
    listener: Listener, shapes: Sequence[Shape], index: int, fraction: float, text: str
) -> None:
    percent = int(100 * (index + fraction) / len(shapes))
    listener(Progress(percent=percent, text=f"{shapes[index]}: {text}"))


class _Run:
    def __init__(
        self,
        ask: Callable[[], Answer],
        options: Options,
        context: RunContext,
        token_limit: int | None = None,
    ) -> None:
        self._token_limit = token_limit
        self._ask, self._options, self._context = ask, options, context
        self._workers = context.workers_for(options)
        self._started = time.monotonic()
        self._checkpoint = Checkpoint.read(context.checkpoint_store)

    @cached_property
    def _answer(self) -> Answer:
        answer = self._ask()
        self._options.check(answer.shapes)
        return answer

    def result(self) -> Result:
        environment, parts = self._reuse() or self._measure()
        return Result(
            tuner_version=VERSION,
            replay=environment.recording is not None,
            created=datetime.now(UTC),
            seconds=round(time.monotonic() - self._started, 1),
            environment=environment,
            options=self._options,
            configs_tried=sum(part.configs_tried for part in parts if not part.reused),
            shapes=tuple(parts),
            planning=self._answer.planning,
        )

    def _reuse(self) -> tuple[Environment, list[ShapeResult]] | None:
        """Return what is known if that is everything, which spares the slow start of the timers."""
        context = self._context
        needs_timers = context.ray_address or self._options.compare_backends
        may_be_known = (context.store or context.earlier) and not needs_timers
        if not (may_be_known and (environment := probe(self._workers))):
            return None
        options = self._limited(environment)
        known = self._known(environment, options)
        whole = [part for part in known if part and is_whole(part, options)]
        return (environment, whole) if len(whole) == len(known) else None

    def _measure(self) -> tuple[Environment, list[ShapeResult]]:
        self._context.listener(Progress(percent=0, text="starting Ray and the engine"))
        with open_benchmarker(self._workers, self._context.ray_address) as benchmarker:
            shapes = self._answer.shapes  # The engine answers this while the timers are starting.
            options = self._limited(benchmarker.environment)
            parts, known = [], self._known(benchmarker.environment, options)
            for index, (shape, part) in enumerate(zip(shapes, known, strict=True)):
                key = fingerprint(benchmarker.environment, shape, options)
                left = sum(not (each and is_whole(each, options)) for each in known[index:])
                hooks = self._hooks(index, key, max(left, 1))
                if part is None:
                    share = _TRITON_SHARE if options.kernel_names else 1
                    own = replace(hooks, deadline=self._deadline(left / share))
                    part = self._with_backend(tune_shape(benchmarker, shape, options, own))
                    hooks.finish(part)
                parts.append(with_tables(benchmarker, part, options, hooks))
            return benchmarker.environment, parts

    def _with_backend(self, part: ShapeResult) -> ShapeResult:
        """Name the backend that the engine chose for the server's own layer, if it was asked."""
        backend = self._answer.backends.get(part.shape, part.backend)
        if backend == part.backend:
            return part
        is_timed = backend and part.default and part.default.backend == backend.name
        timings = {} if is_timed else {"default": None, "standings": None, "tables": ()}
        return part.model_copy(update={"backend": backend} | timings)

    def _limited(self, environment: Environment) -> Options:
        """Return the options to search with. A recording has token counts and no other kernels."""
        if environment.recording:
            return self._options.model_copy(update={"kernels": False})
        return self._options.up_to(self._token_limit)

    def _known(self, environment: Environment, options: Options) -> list[ShapeResult | None]:
        finished = {
            part.fingerprint: part.as_reused()
            for result in self._context.earlier
            for part in result.shapes
            if result.is_reusable and result.environment == environment and not part.warnings
        }
        finished |= {part.fingerprint: part for part in self._checkpoint.finished}
        store, replay = self._context.store, environment.recording is not None
        keys = [fingerprint(environment, shape, options) for shape in self._answer.shapes]
        found = (finished.get(k) or (store.find(k, replay=replay) if store else None) for k in keys)
        return [part and as_asked(self._with_backend(part), options) for part in found]

    def _hooks(self, index: int, key: str, shapes_left: int) -> SearchHooks:
        return SearchHooks(
            report=partial(_report, self._context.listener, self._answer.shapes, index),
            resume=lambda search, tokens: self._checkpoint.timings(key + search, tokens),
            save=lambda search, timings: self._save(
                self._checkpoint.searching(key + search, timings)
            ),
            finish=lambda part: self._save(self._checkpoint.with_finished(part)),
            deadline=self._deadline(shapes_left),
        )

    def _deadline(self, shapes_left: float) -> float | None:
        """Return the next shape's deadline. Each gets an equal part of the time that is left."""
        if self._options.time_limit is None:
            return None
        now = time.monotonic()
        return now + (self._started + self._options.time_limit - now) / shapes_left

    def _save(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        if self._context.checkpoint_store:
            self._context.checkpoint_store.write(checkpoint.model_dump_json())
