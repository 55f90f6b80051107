"""Shows progress in a terminal while the tuner runs, and tables when it is done."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from moetune._base.errors import printable
from moetune._base.progress import Listener, Progress
from moetune._output import text
from moetune._records.result import Result
from moetune._records.verification import MAX_OUTPUT_ERROR
from moetune._tuning.verify_server import Outcome


class _Console(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        """Keep control characters out of all that is printed, table cells included."""
        return super().render_str(printable(text), **options)


def _console(*, stderr: bool = False) -> Console:
    """Return a console that prints names as they are, without markup or line breaks."""
    console = _Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = 200  # A log has no edge to cut a table at.
    return console


@contextmanager
def showing_progress(*, replay: bool) -> Iterator[Listener]:
    """Yield a listener that shows a bar on a terminal, and plain lines anywhere else."""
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
            bar.update(task, completed=step.percent, description=printable(mark + step.text))

        yield update


def print_lines(*lines: tuple[str, str]) -> None:
    """Print each text in its style."""
    for line, style in lines:
        _console().print(line, style=style)


def print_result(result: Result) -> None:
    console = _console()
    if result.replay:
        console.print(text.REPLAY_NOTICE, style="bold yellow")
    console.print(*text.opening(result), sep="\n")
    for shape_result in result.shapes:
        console.print(f"\n{shape_result.shape}", style="bold")
        console.print(*map(result.path_of, shape_result.config_files), sep="\n")
        for note, warning in text.notes(result, shape_result):
            console.print(f"Warning: {note}" if warning else note, style="yellow" * warning)
        for index, section in enumerate(text.sections(result, shape_result)):
            _print_section(console, section, gap=bool(index))
    for section in text.setup_sections(result):
        _print_section(console, section)
    console.print("", *text.closing(result), sep="\n", style="bold")


def print_verification(outcome: Outcome, flags: Sequence[str], change: str) -> None:
    console, section = _console(), text.steps_section(flags, change, outcome.scope, outcome.steps)
    _print_section(console, section, gap=False)
    if (error := outcome.output_error) is None:
        console.print("The MoE layers' outputs could not be compared.")
    else:
        limit = f"The limit is {MAX_OUTPUT_ERROR:.0%}."
        console.print(f"The worst expert's outputs differ by {error:.1%}. {limit}")


def _print_section(console: Console, section: text.Section, *, gap: bool = True) -> None:
    console.print("\n" * gap + "\n".join(section.lines))
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for heading in section.columns:
        is_text = section.ends_in_text and heading == section.columns[-1]
        table.add_column(heading, justify="left" if is_text else "right", no_wrap=True)
    for row in section.rows:
        table.add_row(*row)
    if section.rows:
        console.print(table)
