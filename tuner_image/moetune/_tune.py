"""A whole tuning: start the workers, then search and judge each shape."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from typing import Protocol

from pydantic import ValidationError

from moetune._bench import Bench, Environment, Setup
from moetune._engines.vllm.files import file_name
from moetune._engines.vllm.workers import WORKERS
from moetune._errors import MoetuneError
from moetune._measure.bench import open_bench
from moetune._measure.protocol import Workers
from moetune._options import DEFAULT_TOKENS, Options
from moetune._progress import Listener, Progress
from moetune._result import Result, Row, ShapeResult
from moetune._schema import digest, explain
from moetune._search.guided import BUDGET, Search
from moetune._search.space import candidates
from moetune._search.verdict import Judge
from moetune._shape import Shape
from moetune._version import VERSION


class ShapeBench(Bench, Protocol):
    @property
    def environment(self) -> Environment: ...

    def load(self, shape: Shape, max_tokens: int, moe_backend: str) -> Setup: ...


def tune(
    shapes: Sequence[Shape], *, tokens: Iterable[int] | None = None, moe_backend: str = "auto"
) -> Result:
    """Tune the shapes from `plan` on this machine's GPUs, with the installed vLLM."""
    return run(shapes, options_of(tokens, moe_backend), WORKERS, lambda progress: None)


def options_of(tokens: Iterable[int] | None, moe_backend: str) -> Options:
    try:
        return Options(tokens=None if tokens is None else tuple(tokens), moe_backend=moe_backend)
    except ValidationError as error:
        raise MoetuneError(f"Bad option {explain(error)}.") from None


def run(shapes: Sequence[Shape], options: Options, workers: Workers, listener: Listener) -> Result:
    if not shapes:
        raise MoetuneError("There is no shape to tune.")
    started = time.monotonic()
    listener(Progress(percent=0, text="starting Ray and the engine"))
    parts: list[ShapeResult] = []
    with open_bench(workers) as bench:
        environment = bench.environment

        def report(share: float, text: str) -> None:
            percent = int(100 * (len(parts) + share) / len(shapes))
            listener(Progress(percent=percent, text=f"{shapes[len(parts)]}: {text}"))

        for shape in shapes:
            parts.append(tune_shape(bench, shape, options, report))
    return Result(
        tuner_version=VERSION,
        replay=environment.kernel_digest is None,
        created=datetime.now(UTC),
        seconds=round(time.monotonic() - started, 1),
        environment=environment,
        options=options,
        configs_tried=sum(part.configs_tried for part in parts),
        shapes=tuple(parts),
    )


def tune_shape(
    bench: ShapeBench, shape: Shape, options: Options, report: Callable[[float, str], None]
) -> ShapeResult:
    report(0.05, f"loading on {bench.environment.device_name}")
    # Half as much again, since a winner is also raced beyond its own token count.
    setup = bench.load(shape, max(options.tokens or DEFAULT_TOKENS) * 3 // 2, options.moe_backend)
    usual = setup.grid.tokens if setup.grid else DEFAULT_TOKENS
    tokens = options.tokens or usual
    keys = sorted({*usual, *tokens})

    space = setup.grid.configs if setup.grid else candidates(shape, setup.shared_memory)
    findings = Search(shape, tokens, setup.baseline, space).run(
        bench, lambda tried: report(0.1 + 0.7 * min(tried / BUDGET, 1), f"{tried} configs tried")
    )
    report(0.85, "racing the finalists against the engine's choice")
    judge = Judge(setup.baseline, keys, probe_edges=setup.grid is None)
    verdicts = judge.decide(bench, findings)
    schedule = judge.schedule(verdicts)

    return ShapeResult(
        shape=shape,
        file=file_name(shape, bench.environment.device_name),
        fingerprint=digest(bench.environment, shape, tokens, options.moe_backend),
        baseline=setup.baseline_source,
        backend=setup.backend,
        configs_tried=len(findings.tried),
        dropped=Counter(reason.partition(":")[0][:80] for reason in findings.dropped.values()),
        rows=tuple(
            Row(
                tokens=verdict.tokens,
                before_us=round(verdict.before_us, 2),
                after_us=round(verdict.after_us, 2),
                before=setup.baseline.at(verdict.tokens).settings(),
                after=schedule.at(verdict.tokens).settings(),
            )
            for verdict in verdicts
        ),
        configs={count: config.settings() for count, config in schedule.table(keys).items()},
    )
