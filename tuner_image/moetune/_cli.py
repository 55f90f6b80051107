"""The `moetune` command."""

import json
import logging
import os
import signal
import sys
from dataclasses import asdict
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from moetune import _console, _plan, _verify
from moetune._bench import Routing
from moetune._engines.vllm.files import file_name
from moetune._engines.vllm.workers import WORKERS
from moetune._errors import MoetuneError
from moetune._files import prepare_folder, write_text
from moetune._option_files import read_engine_args, read_expert_counts, read_search_space
from moetune._options import MAX_TOKENS, Effort, seconds_of
from moetune._report import render_report
from moetune._result import RESULT_FILE, Result
from moetune._serving import Quantization, ServedDtype
from moetune._store.runs import open_store
from moetune._version import VERSION

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
_PLAN_KEYS = ("experts", "top_k", "hidden", "intermediate", "gated", "dtype", "block_shape")


class Engine(StrEnum):
    VLLM = "vllm"


_MODEL_HELP = "A hub name, a model's folder or a config.json."
Tp = Annotated[int, typer.Option(help="The server's tensor-parallel size.")]
Dp = Annotated[int, typer.Option(help="The server's data-parallel size.")]
Ep = Annotated[bool, typer.Option("--ep", help="The server uses expert parallelism.")]
Redundant = Annotated[int, typer.Option(help="Experts that the server's load balancing adds.")]
DtypeOption = Annotated[
    ServedDtype, typer.Option(case_sensitive=False, help="The server's --dtype.")
]
QuantizationOption = Annotated[
    Quantization, typer.Option(case_sensitive=False, help="Overrides the checkpoint's weight type.")
]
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
    redundant_experts: Redundant = 0,
    revision: Revision = None,
    dtype: DtypeOption = ServedDtype.AUTO,
    quantization: QuantizationOption = Quantization.AUTO,
    engine: EngineOption = Engine.VLLM,
    device_name: Annotated[
        str, typer.Option(help="The GPU's name, as nvidia-smi prints it.")
    ] = "<device>",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show each GPU's share of the MoE layer, and its file's name. Needs no GPU."""
    serving = _serving(tp, dp, ep, redundant_experts, revision, dtype, quantization)
    shapes = _plan.plan(model, **serving)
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
    redundant_experts: Redundant = 0,
    revision: Revision = None,
    dtype: DtypeOption = ServedDtype.AUTO,
    quantization: QuantizationOption = Quantization.AUTO,
    engine: EngineOption = Engine.VLLM,
    tokens: Annotated[
        str | None, typer.Option(help="Token counts, such as 1,8,64. Default: 20 from 1 to 16384.")
    ] = None,
    moe_backend: Annotated[str, typer.Option(help="The server's --moe-backend.")] = "auto",
    effort: Annotated[
        Effort, typer.Option(case_sensitive=False, help="Try 48 configs, 144, or all.")
    ] = Effort.STANDARD,
    search_space: Annotated[
        Path | None, typer.Option(help="JSON or YAML: a list of configs, or values for each key.")
    ] = None,
    expert_counts: Annotated[
        Path | None, typer.Option(help="JSON or YAML: how many tokens each expert got in service.")
    ] = None,
    routing: Annotated[
        Routing, typer.Option(case_sensitive=False, help="One alone may be slower under the other.")
    ] = Routing.BOTH,
    time_limit: Annotated[str | None, typer.Option(help="Such as 90s or 20m.")] = None,
    portable: Annotated[
        bool, typer.Option("--portable", help="Write only keys that older vLLM takes too.")
    ] = False,
    store: Annotated[
        str | None, typer.Option(help="A folder or s3://bucket/prefix, to keep and reuse results.")
    ] = None,
    ray_address: Annotated[
        str | None, typer.Option(help="Use the free GPUs of this Ray cluster.")
    ] = None,
    replay: Annotated[
        Path | None, typer.Option(help="Search a recording's timings, in place of MODEL and a GPU.")
    ] = None,
) -> None:
    """Find the fastest configs on this machine's GPUs, and write the engine's files."""
    if missing := [name for name in ("ray", "numpy") if find_spec(name) is None]:
        raise MoetuneError(f"Tuning needs {missing[0]}: install moetune with the extra 'tuner'.")
    from moetune import _checkpoint, _recording, _tune

    options = _tune.options_of(
        tokens=None if tokens is None else _parse_counts("--tokens", tokens),
        moe_backend=moe_backend.lower(),
        effort=effort,
        search_space=read_search_space(search_space) if search_space else None,
        expert_counts=read_expert_counts(expert_counts) if expert_counts else None,
        routing=routing,
        time_limit=_parse_duration(time_limit),
        portable=portable,
    )
    serving = _serving(tp, dp, ep, redundant_experts, revision, dtype, quantization)
    if replay is not None:
        if model is not None or serving != _plan.plan.__kwdefaults__:
            raise MoetuneError("--replay takes no model or parallelism: a recording has its shape.")
        tape = _recording.read_recording(replay)
        _recording.refuse_to_replace_measurement(tape, out)
        shapes, workers = [tape.shape], _recording.replay_workers(options, tape)
    elif model is not None:
        shapes, workers = _plan.plan(model, **serving), WORKERS
    else:
        raise MoetuneError("Name a model to tune, or a recording with --replay.")
    prepare_folder(out)
    kept, journal = open_store(store) if store else None, _checkpoint.FileJournal(out)
    with _console.showing_progress(replay=replay is not None) as listener:
        means = _tune.Means(workers, listener, kept, journal, ray_address)
        result = _tune.run(shapes, options, means)
    result.write(out)
    journal.remove()
    _console.print_result(result)
    if kept:
        kept.keep(result)  # Last, so that a store that fails costs nothing else.


@app.command()
def report(
    result: Annotated[Path, typer.Argument(help="A result.json, or the folder that holds it.")],
    out: Annotated[
        Path | None, typer.Option(help="The page. Default: report.html beside the result.")
    ] = None,
) -> None:
    """Write one HTML page: time against tokens, before, after and at the hardware's floor."""
    path = result / RESULT_FILE if result.is_dir() else result
    page = out or path.with_name("report.html")
    text = render_report(Result.read(path))
    prepare_folder(page.parent)
    write_text(page, text)
    print(page)


@app.command()
def verify(
    model: Annotated[str, typer.Argument(help=_MODEL_HELP)],
    configs: Annotated[Path, typer.Option(help="The folder that `tune` wrote.")],
    tp: Tp = 1,
    moe_backend: Annotated[str, typer.Option(help="The server's --moe-backend.")] = "auto",
    decode: Annotated[str, typer.Option(help="Batch sizes to decode at.")] = "1,16,128",
    prefill: Annotated[str, typer.Option(help="Prompt lengths.")] = "512,4096",
    runs: Annotated[int, typer.Option(min=1, help="Engine starts for each side.")] = 2,
    engine_args: Annotated[
        Path | None, typer.Option(help="JSON or YAML: more arguments for vLLM's LLM class.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Time the whole engine on random weights, with and without the files."""
    arguments = {"tensor_parallel_size": tp, "moe_backend": moe_backend.lower()}
    arguments |= read_engine_args(engine_args) if engine_args else {}
    batches, prompts = _parse_counts("--decode", decode), _parse_counts("--prefill", prefill)
    with _console.showing_progress(replay=False) as listener:
        comparisons = _verify.verify(model, configs, arguments, batches, prompts, runs, listener)
    if as_json:
        print(json.dumps({"comparisons": [each.model_dump() for each in comparisons]}, indent=2))
    else:
        _console.print_verification(comparisons)


@app.command(hidden=True)
def task() -> None:
    """What the operator's Jobs run."""
    from moetune._pod.run import run_task

    run_task()


def _serving(*values: object) -> dict[str, Any]:
    names = ("tp", "dp", "ep", "redundant_experts", "revision", "dtype", "quantization")
    return dict(zip(names, values, strict=True))


def _parse_duration(text: str | None) -> int | None:
    try:
        return None if text is None else seconds_of(text)
    except ValueError as error:
        raise MoetuneError(f"{error}.") from None


def _parse_counts(option: str, text: str) -> tuple[int, ...]:
    words = text.replace(",", " ").split()
    for word in words:
        if not (word.isdecimal() and len(word) < 10 and 1 <= int(word) <= MAX_TOKENS):
            raise MoetuneError(
                f"{option} takes numbers from 1 to {MAX_TOKENS}, such as 1,8,64, not {word[:20]!r}."
            )
    return tuple(map(int, words))


def main() -> None:
    # Unwind on a kill too, so that Ray and the engine's processes end with us.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # It would log each retry.
    # numpy would spin a thread on each of the node's CPUs, which the compilers need.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        app(prog_name="moetune")
    except MoetuneError as error:
        print(f"moetune: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
