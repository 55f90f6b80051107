"""Puts the commands together, and turns errors into exit codes."""

import logging
import os
import signal
import sys
from typing import Annotated, NoReturn

import typer

from moetune._base.errors import errors_as_messages
from moetune._base.version import VERSION
from moetune._cli import plan, results, tuning

_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP)

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Its tables cut option names short in 80 columns.
)
app.command()(plan.plan)
app.command()(tuning.tune)
app.command()(tuning.compare)
app.command()(results.report)
app.command()(results.verify)
app.command()(results.export)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(VERSION)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Tunes the fused-MoE Triton kernels of vLLM and SGLang."""


@app.command(hidden=True)
def task() -> None:
    """Run the task that the operator gave this pod."""
    from moetune._cli.task import run_task

    run_task()


def main() -> None:
    for number in _ENDING_SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN:  # as it is under nohup
            signal.signal(number, _exit_on_signal)
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # It would log each retry.
    # numpy would spin a thread on each of the node's CPUs, which the compilers need.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    with errors_as_messages("moetune"):
        app(prog_name="moetune")


def _exit_on_signal(number: int, frame: object) -> NoReturn:
    """Unwind the stack, so that Ray and the engine's processes end with us."""
    for each in _ENDING_SIGNALS:
        signal.signal(each, signal.SIG_IGN)  # A second one would interrupt that clean-up.
    sys.exit(128 + number)
