"""The commands of `kubectl moetune`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from moetune._base import kubernetes
from moetune._base.cluster_names import OWNER_LABEL, check_names
from moetune._base.errors import MoetuneError, printable
from moetune._base.files import read_yaml_documents
from moetune_operator._jobs.serving_pods import ServingPod
from moetune_operator._kube.client import Api, as_user
from moetune_operator._kubectl.survey import Row, in_manifests, in_pods
from moetune_operator._resource.job import TuningJob
from moetune_operator._resource.names import KIND

app = typer.Typer(
    help="Shows the MoE servers in manifests or a cluster, and the state of a job's servers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_Namespace = Annotated[
    str | None, typer.Option("--namespace", "-n", help="Default: the current context's.")
]
_AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
_COLUMNS = ("engine", "model", "tp", "dp", "ep", "quantization", "moe_backend", "lora")


@app.command()
def survey(
    files: Annotated[
        list[Path] | None,
        typer.Option("--filename", "-f", help="Manifests to read, with no cluster. - is stdin."),
    ] = None,
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", help="Default: all namespaces.")
    ] = None,
    as_json: _AsJson = False,
) -> None:
    """List the vLLM and SGLang servers, and how each is started."""
    if files:
        paths = (Path("/dev/stdin") if str(path) == "-" else path for path in files)
        try:
            rows = in_manifests(each for path in paths for each in read_yaml_documents(path))
        except RecursionError:
            raise MoetuneError("A manifest is nested too deeply.") from None
    else:
        check_names(namespace)
        with as_user():
            pods = Api().scan("Pod", namespace or "", f"!{OWNER_LABEL}")
            rows = in_pods(filter(ServingPod.may_serve, pods))
    if as_json:
        print(json.dumps({"servers": rows}, indent=2))
    elif rows:
        _print_table(("name", *_COLUMNS), [_cells(row) for row in rows])
    else:
        print("No server was found.")


@app.command()
def status(
    job: Annotated[str, typer.Argument(help="The name of a MoeTuningJob.")],
    namespace: _Namespace = None,
    as_json: _AsJson = False,
) -> None:
    """Show a job's devices, and the state of each of its servers."""
    check_names(job, namespace)
    with as_user():
        api, namespace = Api(), namespace or kubernetes.current_namespace()
        if (body := api.get(KIND, namespace, job)) is None:
            raise MoetuneError(f"There is no {KIND} {job} in the namespace {namespace}.")
    found = TuningJob.of(body).status
    if as_json:
        print(json.dumps({"servers": []} | found.manifest(), indent=2))
        return
    if found.observed_generation != body["metadata"]["generation"]:
        print("The controller has not yet seen the job as it is now.")
    for condition in filter(None, map(found.condition, ("Ready", "Effective"))):
        print(printable(f"{condition.type}: {condition.status}. {condition.message}"))
    devices = [
        (d.name, d.phase, f"{d.speedup.mean:.2f}x" if d.speedup else "-", d.backend or "-")
        for d in found.devices
    ]
    servers = [(s.workload, str(s.pods), s.state, s.reason) for s in found.servers or ()]
    print()
    _print_table(("device", "phase", "speedup", "backend"), devices)
    print()
    if servers:
        _print_table(("workload", "pods", "state", "reason"), servers)
    else:
        print("No pod has the job's label or is selected by it.")


def _cells(row: Row) -> list[str]:
    def cell(field: str) -> str:
        value = row[field]
        if field in row["unknown"] or value is None:
            return "?" if field in row["unknown"] else "-"
        return ("yes" if value else "no") if isinstance(value, bool) else str(value)

    return ["/".join(filter(None, [row.get("namespace"), row["name"]])), *map(cell, _COLUMNS)]


def _print_table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    headings = (column.upper().replace("_", "-") for column in columns)
    table = Table(*headings, box=None, pad_edge=False, header_style="")
    for row in rows:
        table.add_row(*map(printable, row))
    # As wide as its cells, like kubectl's own tables.
    Console(markup=False, emoji=False, highlight=False, width=10_000).print(table)
