"""Sums up all servers: what each gains, whether its pods run that, and what it still needs."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from kubernetes.dynamic.exceptions import ForbiddenError, NotFoundError

from moetune._base.cluster_names import OWNER_LABEL
from moetune._output.html import Run
from moetune._output.text import Section
from moetune_operator._jobs.observe.run_records import read_records
from moetune_operator._jobs.observe.traffic import data_ranks, traffic_of
from moetune_operator._kube.client import Api
from moetune_operator._resource.job import TuningJob
from moetune_operator._resource.names import DEVICE_LABEL, KIND, POLICY_KIND
from moetune_operator._resource.policy import PolicyStatus, SurveyedServer
from moetune_operator._resource.spec import Spec
from moetune_operator._resource.status import ServerStatus

_ESTIMATE = (
    "The saving is an estimate. It counts only confirmed pods whose set-up was verified on the "
    "whole engine, as if they were always busy: their GPUs times the share of a step that is saved."
)


@dataclass(frozen=True)
class Server:
    namespace: str
    workloads: Sequence[str]
    pods: int
    gpus: int
    needs: str | None
    job: str | None = None
    gain: str | None = None  # of the MoE layer
    step_gain: str | None = None
    confirmed_pods: int = 0
    gpus_saved: float | None = None  # None if no confirmed pod has a verified set-up

    @property
    def name(self) -> str:
        first, *more = self.workloads or [self.job or ""]
        return f"{self.namespace}/{first}" + f" and {len(more)} more" * bool(more)


Fleet = list[tuple[Server, TuningJob | None]]


def read_fleet(api: Api, namespace: str) -> Fleet:
    """Return each server with its job, the most GPUs first. Those that policies skip have none."""
    jobs = map(TuningJob.of, api.scan(KIND, namespace))
    fleet: Fleet = [(of_job(job), job) for job in jobs]
    with suppress(ForbiddenError, NotFoundError):  # Only admins may read policies.
        statuses = (PolicyStatus.model_validate(p.get("status", {})) for p in api.scan(POLICY_KIND))
        rows = (row for each in statuses for row in each.servers if not (row.job or row.policy))
        fleet += [(_skipped(row), None) for row in rows if namespace in ("", row.namespace)]
    return sorted(fleet, key=lambda each: (-each[0].gpus, each[0].name))


def of_job(job: TuningJob) -> Server:
    status, groups = job.status, job.status.servers or ()
    confirmed = [each for each in groups if each.state == "Confirmed"]
    is_replay = any(device.replay for device in status.devices)
    saved = [(g.gpus or 0) * (1 - 1 / g.step) for g in confirmed if g.step and not is_replay]
    steps = {d.gain.step for d in status.devices if d.gain and d.gain.step and d.setup}
    return Server(
        job.namespace,
        sorted({each.workload for each in groups}),
        sum(each.pods for each in groups),
        sum(each.gpus or 0 for each in groups),
        next(_needs(job, groups), None),
        job.name,
        status.gain,
        ", ".join(sorted(steps)) or None,
        sum(each.pods for each in confirmed),
        round(sum(saved), 2) if saved else None,
    )


def runs_of(api: Api, server: Server, job: TuningJob) -> Iterator[Run]:
    """Yield the run of each of a job's devices, with the job's own verdict on it."""
    selector = f"{OWNER_LABEL}={job.name},{DEVICE_LABEL}"
    records = read_records(job, filter(job.owns, api.scan("ConfigMap", job.namespace, selector)))
    results = {run.id: run.result for run in records.runs}
    for device in (each for each in job.status.devices if each.run in results):
        ranks = data_ranks(Spec.model_validate(job.raw_spec), job.status.tuned_for)
        result = results[str(device.run)].under(traffic_of(job.status.traffic, ranks))
        setup = next((each for each in result.setups if each.name == device.setup), None)
        title = f"{server.name}: {job.status.model} on {device.device_name}"
        yield Run(title, result, [device.message], setup)


def _skipped(row: SurveyedServer) -> Server:
    needs = row.reason or "A policy in Tune or Serve mode."
    return Server(row.namespace, row.workloads, row.pods, row.gpus or 0, needs)


def _needs(job: TuningJob, groups: Sequence[ServerStatus]) -> Iterator[str]:
    """Yield what stands between a server and its best set-up, in the order to deal with it."""
    status, ready = job.status, job.status.condition("Ready")
    if ready is None or ready.observed_generation != job.generation:
        yield "The controller has not yet seen its job as it is now."
    elif ready.status != "True":
        yield ready.message
    yield from (each.reason for each in groups if each.state == "Differs")
    gains = [(device, device.gain) for device in status.devices if device.gain]
    if job.mode == "Tune" and any(gain.not_applied or gain.with_plugin for _, gain in gains):
        yield f"The mode Serve in the policy {job.policy}."
    if rollout := status.rollout:
        yield from (f"The end of the restart of {each.workload}." for each in rollout.restarting)
        yield from (f"A restart: {each.reason}" for each in rollout.waiting)
    yield from (each.reason for each in groups if each.state == "Stale")
    for device, gain in gains:
        if gain.with_plugin and float(gain.with_plugin[:-1]) > float(gain.layer[:-1]):
            yield f"The plugin, for {gain.with_plugin}. {device.kernels}"
        if gain.not_applied:
            yield f"It would gain {gain.layer}, but {gain.not_applied}."
    has_setup = any(device.setup for device in status.devices)
    unwell = ("Unknown", "Ignored") if has_setup else ("Unknown",)
    yield from (each.reason for each in groups if each.state in unwell)
    if any(each.state == "Confirmed" and not each.step for each in groups):
        yield "tuning.verify, to estimate its saving."


def figures(servers: Sequence[Server]) -> list[tuple[str, str]]:
    """Return the fleet's totals, each with what it counts."""
    confirmed, pods = sum(s.confirmed_pods for s in servers), sum(s.pods for s in servers)
    return [
        (str(len(servers)), f"servers, on {sum(each.gpus for each in servers)} GPUs"),
        (f"{confirmed} of {pods}", "pods are confirmed to run a set-up"),
        (f"{gpus_saved(servers):.1f}", "GPUs' worth saved, as an estimate"),
    ]


def gpus_saved(servers: Sequence[Server]) -> float:
    return round(sum(each.gpus_saved or 0 for each in servers), 2)


def table(servers: Sequence[Server]) -> Section:
    rows = [
        (
            *(each.name, str(each.gpus), each.gain or "-", each.step_gain or "-"),
            f"{each.confirmed_pods}/{each.pods}",
            "-" if each.gpus_saved is None else f"{each.gpus_saved:.1f}",
            each.needs or "-",
        )
        for each in servers
    ]
    columns = ("Server", "GPUs", "MoE gain", "Step gain", "Confirmed", "GPUs saved", "Needs")
    return Section([_ESTIMATE], columns, rows)
