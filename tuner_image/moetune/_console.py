"""What a person sees: progress while the tuner runs, and tables when it is done."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import box, progress
from rich.console import Console
from rich.table import Table

from moetune._bench import Routing
from moetune._config import Config
from moetune._progress import Listener, Progress
from moetune._result import Result, Row, ShapeResult, backend_warning, mean_speedup
from moetune._shape import Shape
from moetune._verify import Comparison, Latency

REPLAY_NOTICE = "REPLAY: these timings come from a recording. No GPU was used."
COLUMNS = ("tokens", "before (us)", "after (us)", "speed-up", "config")


def _console(*, stderr: bool = False) -> Console:
    """Prints names as they are: `[128,128]` is no markup, and a path is not to be broken."""
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = 200  # A log has no edge to cut a table at.
    return console


@contextmanager
def showing_progress(*, replay: bool) -> Iterator[Listener]:
    """A bar on a terminal, and plain lines anywhere else."""
    console = _console(stderr=True)
    mark = "replay: " if replay else ""
    if not console.is_interactive:
        started = time.monotonic()
        yield lambda step: console.print(
            f"{time.monotonic() - started:5.0f}s {step.percent:3d}% {mark}{step.text}"
        )
        return
    columns = (
        progress.SpinnerColumn(),
        progress.BarColumn(bar_width=16),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}", markup=False),
    )
    with progress.Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task("", total=100)

        def update(step: Progress) -> None:
            bar.update(task, completed=step.percent, description=mark + step.text)

        yield update


def print_plan(shapes: Sequence[tuple[Shape, str]]) -> None:
    console = _console()
    for shape, file in shapes:
        console.print(str(shape), style="bold")
        console.print(f"  {file}")


def print_result(result: Result) -> None:
    console = _console()
    if result.replay:
        console.print(REPLAY_NOTICE, style="bold yellow")
    console.print(headline(result))
    for part in result.shapes:
        console.print(f"\n{part.shape}", style="bold")
        console.print(*part.tables, sep="\n")
        for text, warning in notes(part):
            console.print(f"Warning: {text}" if warning else text, style="yellow" * warning)
        console.print(summary(part))
        console.print(_table(COLUMNS, map(cells, part.rows)))


def print_verification(comparisons: Sequence[Comparison]) -> None:
    def times(side: Latency) -> str:
        return f"{side.median_ms:.3f} ({side.quartiles_ms[0]:.2f}-{side.quartiles_ms[1]:.2f})"

    def row(c: Comparison) -> tuple[str, ...]:
        step = f"{c.phase} {c.size}, {c.clock}"
        return step, times(c.without), times(c.tuned), f"{c.speedup:.3f}x", c.verdict

    console = _console()
    console.print("vLLM loaded the files. Milliseconds for one step: median (quartiles).")
    console.print("Wall is the whole step, and GPU the model's pass in it.")
    console.print(_table(("step", "without", "with", "speed-up", "verdict"), map(row, comparisons)))


def headline(result: Result) -> str:
    env, routing = result.environment, result.options.routing
    alone = "" if routing is Routing.BOTH else f", judged under {routing} routing alone"
    return (
        f"{env.device_name}, vLLM {env.engine_version}, Triton {env.triton_version}, "
        f"torch {env.torch_version}: {result.configs_tried} configs in {result.seconds:.0f} s"
        f"{alone}"
    )


def notes(part: ShapeResult) -> Iterator[tuple[str, bool]]:
    """Each with whether it is a warning."""
    if warning := backend_warning(part.backend):
        yield warning, True
    elif part.backend:
        yield f"vLLM's MoE backend is {part.backend.name}, which reads this file.", False
    yield from ((warning, True) for warning in part.warnings)
    if part.reused:
        yield "Taken from the store, where an earlier run had left it.", False
    for reason, count in part.dropped.items():
        yield f"Dropped {count} of {part.configs_tried} configs: {reason}.", False


def summary(part: ShapeResult) -> str:
    if not part.won:
        return f"Nothing repeatably beat vLLM's {part.baseline}, so the file holds its choices."
    return (
        f"Speed-up of the MoE layer over vLLM's {part.baseline}: {mean_speedup(part.rows):.3f}x "
        f"on geometric mean, {max(row.speedup for row in part.rows):.3f}x at best."
    )


def cells(row: Row) -> tuple[str, ...]:
    down = Config.from_settings(row.down) if row.down else None
    winner = Config.from_settings(row.after).with_down(down)
    config = str(winner) if row.won else "vLLM's choice"
    times = f"{row.before_us:.1f}", f"{row.after_us:.1f}"
    return str(row.tokens), *times, f"{row.speedup:.3f}x", config


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for heading in columns:
        table.add_column(
            heading, justify="left" if heading == columns[-1] else "right", no_wrap=True
        )
    for row in rows:
        table.add_row(*row)
    return table
