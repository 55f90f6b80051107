"""The commands that start from a tuning's result."""

import json
from pathlib import Path
from typing import Annotated

import typer

from moetune._base.errors import MoetuneError, printable
from moetune._base.files import prepare_folder, write_text
from moetune._cli import flags
from moetune._cli.option_files import read_engine_args
from moetune._cli.server import read_server_args
from moetune._export import run
from moetune._export.sources import find_results
from moetune._export.targets import Target
from moetune._formats.engines import EngineName
from moetune._output import console
from moetune._output.html import render_report
from moetune._records.result import Result, result_path
from moetune._tuning import verify_server


def report(
    result: Annotated[Path, typer.Argument(help="A result.json, or the folder that holds it.")],
    out: Annotated[
        Path | None, typer.Option(help="The page. Default: report.html beside the result.")
    ] = None,
) -> None:
    """Write one HTML page: time against tokens, before, after and at the roofline."""
    path = result_path(result)
    page = out or path.parent / "report.html"
    text = render_report(Result.read(path))
    if page.is_dir():
        raise MoetuneError(f"--out names the page, but {page} is a folder.")
    if page.exists() and (page.samefile(path) or page.suffix.lower() == ".json"):
        raise MoetuneError(f"The page would replace {page}. Give --out another name.")
    prepare_folder(page.parent)
    write_text(page, text)
    print(printable(str(page)))


def verify(
    configs: Annotated[Path, typer.Option(help="The folder that `tune` wrote.")],
    model: flags.Model = None,
    tp: flags.Tp = 1,
    moe_backend: Annotated[str, typer.Option(help="The server's --moe-backend.")] = "auto",
    server_args: flags.ServerArgsOption = None,
    decode: Annotated[str, typer.Option(help="Batch sizes to decode at.")] = "1,16,128",
    prefill: Annotated[str, typer.Option(help="Prompt lengths to prefill.")] = "512,4096",
    runs: Annotated[int, typer.Option(min=1, help="Engine starts for each side.")] = 2,
    engine_args: Annotated[
        Path | None, typer.Option(help="JSON or YAML: more arguments for vLLM's LLM class.")
    ] = None,
    as_json: flags.AsJson = False,
) -> None:
    """Time the whole engine on random weights, with and without the files."""
    arguments = {"tensor_parallel_size": tp, "moe_backend": moe_backend.lower()}
    if server_args is not None:
        replaced = {"tp": tp != 1, "moe_backend": moe_backend != "auto"}
        args = read_server_args(server_args, model, EngineName.VLLM, replaced)
        if args.engine != EngineName.VLLM:
            raise MoetuneError("moetune verify is for vLLM.")
        model, arguments = args.model, args.keywords()
    if model is None:
        raise MoetuneError("Name the model to verify.")
    arguments |= read_engine_args(engine_args) if engine_args else {}
    batches, prompts = (
        flags.parse_counts("--decode", decode),
        flags.parse_counts("--prefill", prefill),
    )
    with console.showing_progress(replay=False) as listener:
        comparisons = verify_server.verify(
            model, configs, arguments, batches, prompts, runs, listener
        )
    if as_json:
        print(json.dumps({"comparisons": [each.model_dump() for each in comparisons]}, indent=2))
    else:
        console.print_verification(comparisons)


def export(
    source: Annotated[
        str,
        typer.Argument(help="A result's folder or file, a store, or configmap/<job>-moetune."),
    ],
    to: Annotated[Target, typer.Option(case_sensitive=False, help="Whose folder to write to.")],
    folder: Annotated[
        Path | None,
        typer.Option("--dir", help="The model's folder; or another hub cache or engine's folder."),
    ] = None,
    run_name: Annotated[
        str | None, typer.Option("--run", help="Only the run whose name starts so.")
    ] = None,
    device_name: Annotated[str | None, typer.Option(help="Only the runs of this GPU.")] = None,
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", help="The ConfigMap's namespace.")
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Replace other files, and keep a copy of each.")
    ] = False,
) -> None:
    """Write a result's files to an engine's own folder, the `kernels` cache or a model."""
    results = find_results(source, namespace)
    lines = run.export(results, to, folder, run=run_name, device_name=device_name, force=force)
    print(printable("\n".join(lines)))
