"""The commands of `kubectl moetune`."""

import json
import sys
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from rich.console import Console
from rich.table import Column, Table

from moetune._base import kubernetes
from moetune._base.cluster_names import check_names
from moetune._base.errors import MoetuneError, printable
from moetune._base.files import read_yaml_documents
from moetune._output.html import render_servers, write_report
from moetune._planning.likely_backend import GPUS, gpu_label, gpu_model
from moetune_operator._kube.client import Api, as_user
from moetune_operator._kubectl import fleet
from moetune_operator._kubectl.models import add_verdicts
from moetune_operator._kubectl.survey import Row, in_cluster, in_manifests
from moetune_operator._resource.job import TuningJob
from moetune_operator._resource.names import KIND, Manifest

app = typer.Typer(
    help="Shows where moetune can pay, in manifests or a cluster, and what it has gained.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_Job = Annotated[str | None, typer.Argument(help="A MoeTuningJob. Default: all servers.")]
_Namespace = Annotated[
    str | None, typer.Option("--namespace", "-n", help="Default: the current context's.")
]
_Everywhere = Annotated[bool, typer.Option("--all-namespaces", "-A", help="In all namespaces.")]
_AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
_WIDTH = 120
_STARTED = ("engine", "tp", "dp", "ep", "quantization", "moe_backend", "lora")


@app.command()
def survey(
    files: Annotated[
        list[Path] | None,
        typer.Option("--filename", "-f", help="Manifests or their folder. - is stdin."),
    ] = None,
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", help="Default: all namespaces.")
    ] = None,
    device_name: Annotated[
        str | None, typer.Option(help="The GPU of servers whose type cannot be told.")
    ] = None,
    read_models: Annotated[
        bool, typer.Option(help="Read each model's config, which the verdict needs.")
    ] = True,
    output: Annotated[
        Literal["wide"] | None, typer.Option("--output", "-o", help="Show how each is started.")
    ] = None,
    as_json: _AsJson = False,
) -> None:
    """List the vLLM and SGLang servers, with their GPUs and what could make each faster."""
    if device_name and not gpu_label(device_name):
        raise MoetuneError(f"--device-name must name one of these GPUs: {', '.join(GPUS)}.")
    check_names(namespace)
    with nullcontext() if files else as_user():
        try:
            rows = in_manifests(_documents(files)) if files else in_cluster(Api(), namespace or "")
        except RecursionError:
            raise MoetuneError("A manifest is nested too deeply.") from None
        for row in rows:
            if device_name and not any(map(gpu_label, row["gpu_types"])):
                row["gpu_types"] = [device_name]
        if read_models:
            add_verdicts(rows)
    if as_json:
        print(json.dumps({"servers": rows}, indent=2))
    elif rows:
        _print_survey(rows, wide=bool(output))
    else:
        print("No server was found.")


def _documents(paths: Sequence[Path]) -> Iterator[Any]:
    for path in paths:
        if not path.is_dir():
            yield from read_yaml_documents(Path("/dev/stdin") if str(path) == "-" else path)
            continue
        for file in sorted(path.rglob("*")):
            is_hidden = any(part.startswith(".") for part in file.relative_to(path).parts)
            if file.suffix.lower() in (".yaml", ".yml", ".json") and not is_hidden:
                try:
                    yield from read_yaml_documents(file)
                except MoetuneError as error:  # A repository also has templates and other files.
                    print(printable(f"Skipped: {error}"), file=sys.stderr)


def _print_survey(rows: Sequence[Row], *, wide: bool) -> None:
    """Print the most GPUs first. Without verdicts, show how each server is started."""
    last = ["verdict"] if "verdict" in rows[0] else ["advice"] * any("advice" in r for r in rows)
    more = [*_STARTED] if wide or last != ["verdict"] else []
    more += ["layer", "likely_backend"] if wide and last == ["verdict"] else []
    columns = ["name", "gpus", "model", *more, *last]
    ordered = sorted(rows, key=lambda row: -row["gpus"])
    cells = [[_cell(row, column) for column in columns] for row in ordered]
    _print_table(columns, cells, 10_000 if wide else _WIDTH)


def _cell(row: Row, field: str) -> str:
    if field == "name":
        return "/".join(filter(None, [row.get("namespace"), row["name"]]))
    if field == "gpus":
        names = dict.fromkeys(gpu_model(each) or each for each in row["gpu_types"])
        return f"{row['gpus'] or '?'} x {'/'.join(names) or '?'}"
    if field in row["unknown"] or (value := row.get(field)) is None:
        return "?" if field in row["unknown"] else "-"
    return ("yes" if value else "no") if isinstance(value, bool) else str(value)


@app.command()
def status(
    job: _Job = None,
    namespace: _Namespace = None,
    everywhere: _Everywhere = False,
    as_json: _AsJson = False,
) -> None:
    """Show what each server gains and still needs, or one job's devices and pods."""
    with as_user():
        if job:
            _print_job(_read_job(job, namespace, everywhere=everywhere), as_json=as_json)
            return
        servers = [each for each, _ in fleet.read_fleet(Api(), _scope(namespace, everywhere))]
    if as_json:
        saved = {"estimated_gpus_saved": fleet.gpus_saved(servers)}
        print(json.dumps({"servers": list(map(vars, servers))} | saved, indent=2))
        return
    if servers:
        _print_table((table := fleet.table(servers)).columns, table.rows, _WIDTH)
        print("", *(f"{value} {what}." for value, what in fleet.figures(servers)), sep="\n")
        print(*textwrap.wrap(" ".join(table.lines), _WIDTH), sep="\n")
    else:
        print("No job or surveyed server was found.")


def _print_job(body: Manifest, *, as_json: bool) -> None:
    found = TuningJob.of(body).status
    if as_json:
        print(json.dumps({"servers": []} | found.manifest(), indent=2))
        return
    if found.observed_generation != body["metadata"]["generation"]:
        print("The controller has not yet seen the job as it is now.")
    for condition in filter(None, map(found.condition, ("Ready", "Effective"))):
        print(printable(f"{condition.type}: {condition.status}. {condition.message}"))
    devices = [
        (
            each.name,
            each.phase,
            *((gain.layer, gain.step or "-") if (gain := each.gain) else ("-", "-")),
            gain.over if gain else each.backend or "-",
            " ".join((gain and gain.needs) or "-"),
            (gain and gain.not_applied) or "-",
        )
        for each in found.devices
    ]
    groups = found.servers or ()
    servers = [(s.workload, str(s.pods), s.state, s.setup or "-", s.reason) for s in groups]
    print()
    _print_table(("device", "phase", "layer", "step", "over", "needs", "not_applied"), devices)
    print()
    if found.rollout and found.rollout.waiting:
        waiting = [(each.workload, each.reason) for each in found.rollout.waiting]
        _print_table(("not_restarted", "reason"), waiting)
        print()
    if servers:
        _print_table(("workload", "pods", "state", "set_up", "reason"), servers)
    else:
        print("No pod has the job's label or is selected by it.")


@app.command()
def report(
    job: _Job = None,
    namespace: _Namespace = None,
    everywhere: _Everywhere = False,
    out: Annotated[
        Path | None, typer.Option(help="The page. Default: JOB.html, or moetune.html.")
    ] = None,
) -> None:
    """Write one HTML page with what each server gains. For one job, it has all timings too."""
    with as_user():
        api = Api()
        if job:
            one = TuningJob.of(_read_job(job, namespace, everywhere=everywhere))
            found: fleet.Fleet = [(fleet.of_job(one), one)]
        else:
            found = fleet.read_fleet(api, _scope(namespace, everywhere))
        runs = [run for server, each in found if each for run in fleet.runs_of(api, server, each)]
    if job and not runs:
        raise MoetuneError(f"The job {job} has no run yet. {one.status.message or ''}".strip())
    servers, page = [each for each, _ in found], out or Path(f"{job or 'moetune'}.html")
    html = render_servers(fleet.figures(servers), fleet.table(servers), runs, details=bool(job))
    write_report(html, page)
    print(printable(str(page)))


def _scope(namespace: str | None, everywhere: bool) -> str:
    check_names(namespace)
    return "" if everywhere else namespace or kubernetes.current_namespace()


def _read_job(name: str, namespace: str | None, *, everywhere: bool) -> Manifest:
    if everywhere:
        raise MoetuneError("A job's name is of one namespace. Leave out either it or -A.")
    check_names(name)
    if (body := Api().get(KIND, namespace := _scope(namespace, False), name)) is None:
        raise MoetuneError(f"There is no {KIND} {name} in the namespace {namespace}.")
    return body


def _print_table(
    columns: Sequence[str], rows: Sequence[Sequence[str]], width: int = 10_000
) -> None:
    """Print a table as wide as its cells, like kubectl's own. At `width`, cells are wrapped."""
    headings = (Column(each.upper().replace("_", "-"), overflow="fold") for each in columns)
    table = Table(*headings, box=None, pad_edge=False, header_style="")
    for row in rows:
        table.add_row(*map(printable, row))
    Console(markup=False, emoji=False, highlight=False, width=width).print(table)
