"""The `moetune` command."""

import json
import logging
import signal
import sys
from dataclasses import asdict
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from moetune import _console, _plan
from moetune._engines.vllm.files import file_name
from moetune._errors import MoetuneError
from moetune._files import prepare_folder
from moetune._version import VERSION

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
_PLAN_KEYS = ("experts", "top_k", "hidden", "intermediate", "gated", "dtype", "block_shape")


class Engine(StrEnum):
    VLLM = "vllm"


_MODEL_HELP = "A hub name, a model's folder or a config.json."
Tp = Annotated[int, typer.Option(help="The server's tensor-parallel size.")]
Dp = Annotated[int, typer.Option(help="The server's data-parallel size.")]
Ep = Annotated[bool, typer.Option("--ep", help="The server uses expert parallelism.")]
Revision = Annotated[str | None, typer.Option(help="A hub model's branch, tag or commit.")]
EngineOption = Annotated[Engine, typer.Option(case_sensitive=False, help="The serving engine.")]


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
    """Tunes vLLM's fused-MoE Triton kernel."""


@app.command()
def plan(
    model: Annotated[str, typer.Argument(help=_MODEL_HELP)],
    tp: Tp = 1,
    dp: Dp = 1,
    ep: Ep = False,
    revision: Revision = None,
    engine: EngineOption = Engine.VLLM,
    device_name: Annotated[
        str, typer.Option(help="The GPU's name, as nvidia-smi prints it.")
    ] = "<device>",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show each GPU's share of the MoE layer, and its file's name. Needs no GPU."""
    shapes = _plan.plan(model, tp=tp, dp=dp, ep=ep, revision=revision)
    files = [(shape, file_name(shape, device_name.strip())) for shape in shapes]
    if as_json:
        rows = [{key: asdict(s)[key] for key in _PLAN_KEYS} | {"file": f} for s, f in files]
        print(json.dumps({"shapes": rows}, indent=2))
    else:
        _console.print_plan(files)


@app.command()
def tune(
    out: Annotated[Path, typer.Option(help="The folder for the engine's files and result.json.")],
    model: Annotated[str | None, typer.Argument(help=_MODEL_HELP)] = None,
    tp: Tp = 1,
    dp: Dp = 1,
    ep: Ep = False,
    revision: Revision = None,
    engine: EngineOption = Engine.VLLM,
    tokens: Annotated[
        str | None, typer.Option(help="Token counts, such as 1,8,64. Default: 20 from 1 to 16384.")
    ] = None,
    moe_backend: Annotated[str, typer.Option(help="The server's --moe-backend.")] = "auto",
    replay: Annotated[
        Path | None, typer.Option(help="Search a recording's timings, in place of MODEL and a GPU.")
    ] = None,
) -> None:
    """Find the fastest configs on this machine's GPUs, and write the engine's files."""
    if missing := [name for name in ("ray", "numpy") if find_spec(name) is None]:
        raise MoetuneError(f"Tuning needs {missing[0]}: install moetune with the extra 'tuner'.")
    from moetune import _recording, _tune
    from moetune._engines.vllm.workers import WORKERS

    options = _tune.options_of(_parse_tokens(tokens), moe_backend.lower())
    if replay is not None:
        if model is not None or (tp, dp, ep, revision) != (1, 1, False, None):
            raise MoetuneError("--replay takes no model or parallelism: a recording has its shape.")
        tape = _recording.read_recording(replay)
        _recording.refuse_to_replace_measurement(tape, out)
        shapes, workers = [tape.shape], _recording.replay_workers(options, tape)
    elif model is not None:
        shapes, workers = _plan.plan(model, tp=tp, dp=dp, ep=ep, revision=revision), WORKERS
    else:
        raise MoetuneError("Name a model to tune, or a recording with --replay.")
    prepare_folder(out)
    with _console.showing_progress(replay=replay is not None) as listener:
        result = _tune.run(shapes, options, workers, listener)
    result.write(out)
    _console.print_result(result)


@app.command(hidden=True)
def task() -> None:
    """What the operator's Jobs run."""
    from moetune._pod.run import run_task

    run_task()


def _parse_tokens(text: str | None) -> list[int] | None:
    if text is None:
        return None
    words = text.replace(",", " ").split()
    if bad := [word for word in words if not (word.isdecimal() and len(word) < 10)]:
        raise MoetuneError(f"--tokens takes whole numbers such as 1,8,64, not {bad[0][:20]!r}.")
    return [int(word) for word in words]


def main() -> None:
    # Unwind on a kill too, so that Ray and the engine's processes end with us.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # It would log each retry.
    try:
        app(prog_name="moetune")
    except MoetuneError as error:
        print(f"moetune: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
