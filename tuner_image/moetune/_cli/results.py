"""The commands that start from a tuning's result."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer

from moetune._base.errors import EngineError, MoetuneError, printable
from moetune._cli import flags
from moetune._cli.option_files import read_engine_args, read_traffic
from moetune._cli.server import ServerOptions, files_of_draft, with_server_options
from moetune._export import run
from moetune._export.sources import find_results
from moetune._export.targets import Target
from moetune._formats.arguments import Role
from moetune._formats.engines import EngineName
from moetune._kernel.candidate import TRITON
from moetune._output import console
from moetune._output.html import render_report, write_report
from moetune._planning.plan import Choices
from moetune._planning.source import describe
from moetune._records.result import RESULT_FILE, Result, result_path
from moetune._records.verdict import choose
from moetune._records.verification import CONTEXT, MAX_OUTPUT_ERROR
from moetune._tuning import verify_server
from moetune._tuning.engine_plan import Server, Sizes
from moetune._tuning.verify_server import Change

_MAX_REPORTED = 16
_ONLY_BY_SERVER_ARGS = {*Choices._fields, "engine"} - {"tp", "dp", "ep"}


def report(
    result: Annotated[
        str, typer.Argument(help="A result.json, the folder that holds it, or an s3:// address.")
    ],
    out: Annotated[
        Path | None, typer.Option(help="The page. Default: report.html, beside a local result.")
    ] = None,
) -> None:
    """Write one HTML page: the gain at each token count, and what serves it."""
    if "://" in result:
        results, page = find_results(result.removesuffix(RESULT_FILE)), out or Path("report.html")
        if len(results) > _MAX_REPORTED:
            raise MoetuneError(
                f"{result} holds {len(results)} runs, and a page takes {_MAX_REPORTED}. "
                "Give the address of one, as a job's status has it."
            )
    else:
        path = result_path(Path(result))
        results, page = [Result.read(path)], out or path.parent / "report.html"
        if page.exists() and page.samefile(path):
            raise MoetuneError(f"The page would replace {page}. Give --out another name.")
    write_report(render_report(*results), page)
    print(printable(str(page)))


@with_server_options(without=_ONLY_BY_SERVER_ARGS)
def verify(
    options: ServerOptions,
    configs: Annotated[Path, typer.Option(help="The folder that `tune` wrote.")],
    decode: Annotated[str, typer.Option(help="Batch sizes to decode at.")] = "1,16,128",
    prefill: Annotated[str, typer.Option(help="Prompt lengths to prefill.")] = "512,4096",
    context: Annotated[
        int, typer.Option(min=1, max=2**24, help="The tokens that each decoding sequence has.")
    ] = CONTEXT,
    traffic: flags.TrafficOption = None,
    kernels: Annotated[bool, typer.Option(help="Whether the set-up may have the plugin.")] = True,
    layers: Annotated[
        int | None, typer.Option(min=1, help="How many layers to run. Default: all that fit.")
    ] = None,
    runs: Annotated[int, typer.Option(min=1, help="Engine starts for each side.")] = 2,
    engine_args: Annotated[
        Path | None, typer.Option(help="JSON or YAML: more arguments for vLLM's LLM class.")
    ] = None,
    as_json: flags.AsJson = False,
) -> None:
    """Time the whole engine on random weights: as it is, and with the fastest set-up."""
    args, model = options.args, options.name
    if args.engine != EngineName.VLLM:
        raise MoetuneError("moetune verify is for vLLM.")
    os.environ.update(args.known_variables)  # The engine's processes inherit them.
    more = read_engine_args(engine_args) if engine_args else {}
    batches = flags.parse_counts("--decode", decode) or ()
    sizes = Sizes(batches, flags.parse_counts("--prefill", prefill) or (), context)
    is_pinned = more.get("moe_backend", args.moe_backend) != "auto"
    setup = _change(configs, traffic, is_pinned=is_pinned, plugin=kernels)
    description = describe(model, args.get(Role.REVISION) or None)
    # A model that needs its own code, as --engine-args may allow, is only whole under its name.
    name = model if more.get("trust_remote_code") and not Path(model).is_file() else None
    server = Server(description.files | files_of_draft(args), args, more, name, layers)
    with console.showing_progress(replay=False) as listener:
        (outcome,) = verify_server.verify(server, [setup], sizes, (runs, runs), listener)
    if isinstance(outcome, MoetuneError):
        raise outcome
    if as_json:
        used = {"backend": setup.backend, "plugin": setup.plugin, "decode_kernel": setup.plugin}
        print(json.dumps(used | outcome.model_dump(exclude={"site_packages"}), indent=2))
    else:
        console.print_verification(outcome, args.words(with_step=True), str(setup))
    if (outcome.output_error or 0) > MAX_OUTPUT_ERROR:
        raise EngineError(f"The engine gives other outputs with {setup}. Do not use that.")


def _change(configs: Path, traffic: str | None, *, is_pinned: bool, plugin: bool) -> Change:
    """Return the fastest set-up of a tuning. If that is the server as it is, return the files."""
    if not (configs / RESULT_FILE).is_file():
        return Change(configs)
    result = Result.read(configs / RESULT_FILE)
    verdict = choose(result, read_traffic(traffic, result.traffic.ranks) if traffic else None)
    best = verdict.best(flag=not is_pinned, plugin=plugin)
    if best and best.layer > 1:
        setup = best.setup
        folder, reads = configs if setup.has_files else None, result.is_read_with(setup)
        return Change(folder, setup.backend, bool(setup.kernels), reads)
    needs_flag = not is_pinned and any(part.backend and part.backend.flag for part in result.shapes)
    return Change(configs, TRITON if needs_flag else None)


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
