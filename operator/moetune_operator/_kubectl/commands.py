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
from moetune._output.html import write_report
from moetune_operator._jobs.observe.run_records import read_records
from moetune_operator._jobs.observe.traffic import data_ranks, traffic_of
from moetune_operator._kube.client import Api, as_user
from moetune_operator._kubectl.models import assessments
from moetune_operator._kubectl.survey import Row, in_cluster, in_manifests
from moetune_operator._resource.job import TuningJob
from moetune_operator._resource.names import DEVICE_LABEL, KIND, Manifest
from moetune_operator._resource.spec import Spec

app = typer.Typer(
    help="Shows the MoE servers in manifests or a cluster, and a job's servers and results.",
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
_ASSESSED = ("layer", "likely_backend", "tunable", "reason")


@app.command()
def survey(
    files: Annotated[
        list[Path] | None,
        typer.Option("--filename", "-f", help="Manifests to read, with no cluster. - is stdin."),
    ] = None,
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", help="Default: all namespaces.")
    ] = None,
    read_models: Annotated[
        bool, typer.Option(help="In a cluster, also read each model's config, for its MoE layer.")
    ] = True,
    as_json: _AsJson = False,
) -> None:
    """List the vLLM and SGLang servers, how each is started, and what there is to tune."""
    columns: tuple[str, ...] = _COLUMNS
    if files:
        paths = (Path("/dev/stdin") if str(path) == "-" else path for path in files)
        try:
            rows = in_manifests(each for path in paths for each in read_yaml_documents(path))
        except RecursionError:
            raise MoetuneError("A manifest is nested too deeply.") from None
    else:
        check_names(namespace)
        with as_user():
            api = Api()
            servers = in_cluster(api, namespace or "")
            found = assessments(api, [pods for _, pods in servers]) if read_models else None
        rows = [row | (vars(found[n]) if found else {}) for n, (row, _) in enumerate(servers)]
        columns += _ASSESSED if read_models else ()
    if as_json:
        print(json.dumps({"servers": rows}, indent=2))
    elif rows:
        _print_table(("name", *columns), [_cells(row, columns) for row in rows])
        for line in dict.fromkeys(f"{r['name']}: {r['advice']}" for r in rows if "advice" in r):
            print(printable(line))
    else:
        print("No server was found.")


@app.command()
def status(
    job: Annotated[str, typer.Argument(help="The name of a MoeTuningJob.")],
    namespace: _Namespace = None,
    as_json: _AsJson = False,
) -> None:
    """Show a job's devices, and the state of each of its servers."""
    with as_user():
        body = _read_job(job, namespace)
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
    servers = [(s.workload, str(s.pods), s.state, s.reason) for s in found.servers or ()]
    print()
    _print_table(("device", "phase", "layer", "step", "over", "needs", "not_applied"), devices)
    print()
    if found.rollout and found.rollout.waiting:
        waiting = [(each.workload, each.reason) for each in found.rollout.waiting]
        _print_table(("not_restarted", "reason"), waiting)
        print()
    if servers:
        _print_table(("workload", "pods", "state", "reason"), servers)
    else:
        print("No pod has the job's label or is selected by it.")


@app.command()
def report(
    job: Annotated[str, typer.Argument(help="The name of a MoeTuningJob.")],
    namespace: _Namespace = None,
    out: Annotated[Path | None, typer.Option(help="The page. Default: JOB.html.")] = None,
) -> None:
    """Write one HTML page with the run of each of a job's devices."""
    with as_user():
        found = TuningJob.of(_read_job(job, namespace))
        config_maps = Api().scan(
            "ConfigMap", found.namespace, f"{OWNER_LABEL}={job},{DEVICE_LABEL}"
        )
        records = read_records(found, filter(found.owns, config_maps))
    by_name = {saved.run.id: saved.run.result for saved in records.runs}
    runs = dict.fromkeys(each.run for each in found.status.devices if each.run in by_name)
    if not runs:
        raise MoetuneError(f"The job {job} has no run yet. {found.status.message or ''}".strip())
    ranks = data_ranks(Spec.model_validate(found.raw_spec), found.status.tuned_for)
    traffic = traffic_of(found.status.traffic, ranks)
    page = out or Path(f"{job}.html")
    write_report([by_name[str(name)].under(traffic) for name in runs], page)
    print(printable(str(page)))


def _read_job(name: str, namespace: str | None) -> Manifest:
    check_names(name, namespace)
    api, namespace = Api(), namespace or kubernetes.current_namespace()
    if (body := api.get(KIND, namespace, name)) is None:
        raise MoetuneError(f"There is no {KIND} {name} in the namespace {namespace}.")
    return body


def _cells(row: Row, columns: Sequence[str]) -> list[str]:
    def cell(field: str) -> str:
        value = row[field]
        if field in row["unknown"] or value is None:
            return "?" if field in (*row["unknown"], "tunable") else "-"
        return ("yes" if value else "no") if isinstance(value, bool) else str(value)

    return ["/".join(filter(None, [row.get("namespace"), row["name"]])), *map(cell, columns)]


def _print_table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    headings = (column.upper().replace("_", "-") for column in columns)
    table = Table(*headings, box=None, pad_edge=False, header_style="")
    for row in rows:
        table.add_row(*map(printable, row))
    # As wide as its cells, like kubectl's own tables.
    Console(markup=False, emoji=False, highlight=False, width=10_000).print(table)
