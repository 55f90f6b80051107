"""What a person sees: progress while the tuner runs, and tables when it is done."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rich import box, progress
from rich.console import Console
from rich.table import Table

from moetune._config import Config
from moetune._progress import Listener, Progress
from moetune._result import Result, ShapeResult, backend_warning, mean_speedup
from moetune._shape import Shape

REPLAY_NOTICE = "REPLAY: these timings come from a recording. No GPU was used."


def _console(*, stderr: bool = False) -> Console:
    """Prints names as they are: `[128,128]` is no markup, and a path is not to be broken."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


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
    console, env = _console(), result.environment
    if result.replay:
        console.print(REPLAY_NOTICE, style="bold yellow")
    console.print(
        f"{env.device_name}, vLLM {env.engine_version}, Triton {env.triton_version}, "
        f"torch {env.torch_version}: {result.configs_tried} configs in {result.seconds:.0f} s"
    )
    for part in result.shapes:
        console.print(f"\n{part.shape}", style="bold")
        console.print(part.file)
        if warning := backend_warning(part.backend):
            console.print(f"Warning: {warning}", style="bold yellow")
        elif part.backend:
            console.print(f"vLLM's MoE backend is {part.backend.name}, which reads this file.")
        for reason, count in part.dropped.items():
            console.print(f"Dropped {count} of {part.configs_tried} configs: {reason}.")
        console.print(_summary(part))
        console.print(_table(part))


def _summary(part: ShapeResult) -> str:
    if not part.won:
        return f"Nothing repeatably beat vLLM's {part.baseline}, so the file holds its choices."
    return (
        f"Speed-up of the MoE layer over vLLM's {part.baseline}: {mean_speedup(part.rows):.3f}x "
        f"on geometric mean, {max(row.speedup for row in part.rows):.3f}x at best."
    )


def _table(part: ShapeResult) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for heading in ("tokens", "before (us)", "after (us)", "speed-up"):
        table.add_column(heading, justify="right")
    table.add_column("config")
    for row in part.rows:
        table.add_row(
            str(row.tokens),
            f"{row.before_us:.1f}",
            f"{row.after_us:.1f}",
            f"{row.speedup:.3f}x",
            str(Config.from_settings(row.after)) if row.won else "vLLM's choice",
        )
    return table
