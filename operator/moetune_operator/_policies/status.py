"""Builds a policy's status from its servers and their jobs."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import accumulate
from typing import Any

from moetune_operator._jobs.report.effective import Finding
from moetune_operator._jobs.report.status import conditions_of
from moetune_operator._policies.assessment import Assessment
from moetune_operator._policies.discovery import Found, Policy
from moetune_operator._policies.survey import PLANNING
from moetune_operator._resource.policy import PolicyStatus, SurveyedServer
from moetune_operator._runtime.actions import one_line
from moetune_operator._runtime.metrics import StatusSummary

_MAX_SERVERS, _MAX_BYTES, _MAX_WORKLOADS, _MAX_TEXT = 1000, 900_000, 8, 240


@dataclass(frozen=True)
class Row:
    server: SurveyedServer
    job: StatusSummary | None = None  # if the policy keeps one for it
    is_stalled: bool = False


def row_of(
    found: Found, assessment: Assessment, job: str | None, summary: StatusSummary | None, error: str
) -> Row:
    """`error` says why its job could not be written."""
    main = found.pods[0].serving
    args = main.server.args
    reason = f"The job {found.users_job} has it." if found.users_job else assessment.reason
    reason = error or (summary.message if summary and not summary.ready else reason)
    texts = {
        "model": str(main.model or (args and args.model) or ""),
        "layer": assessment.layer,
        "likely_backend": assessment.likely_backend,
        "reason": reason,
    }
    server = SurveyedServer(
        namespace=found.namespace,
        **_workloads(found.workloads),
        pods=len(found.pods),
        gpus=sum(pod.facts.serving.gpus for pod in found.pods) or None,
        helps=assessment.helps or None,
        engine=args.engine if args else None,
        tunable=assessment.tunable,
        job=job,
        gain=summary and summary.gain,
        needs=summary and summary.needs,
        **{key: one_line(text or "")[:_MAX_TEXT] or None for key, text in texts.items()},
    )
    own = None if found.users_job else summary
    return Row(server, own, bool(error or (own and own.is_stalled)))


def held_row(found: Found) -> Row:
    """Return the row for a policy that selects these pods, but comes after their own."""
    name, priority = found.policy.name, found.policy.priority
    reason = f"The policy {name} holds it. To take it, set a priority above {priority}."
    server = row_of(found, Assessment(reason=reason), None, None, "").server
    return Row(server.model_copy(update={"policy": name}))


def _workloads(names: Sequence[str]) -> dict[str, Any]:
    return {
        "workloads": tuple(names[:_MAX_WORKLOADS]),
        "more_workloads": len(names[_MAX_WORKLOADS:]) or None,
    }


def absent_row(namespace: str, job: str, workloads: Sequence[str], summary: StatusSummary) -> Row:
    return Row(
        SurveyedServer(
            namespace=namespace,
            **_workloads(workloads),
            pods=0,
            reason="It has no pods now. Its job is kept while they may come back.",
            job=job,
            gain=summary.gain,
            needs=summary.needs,
        )
    )


def policy_status(
    policy: Policy, rows: Sequence[Row], before: PolicyStatus, now: datetime
) -> PolicyStatus:
    jobs = [row.job for row in rows if row.job]
    ready, stalled = sum(job.ready for job in jobs), sum(row.is_stalled for row in rows)
    tuning = sum(not (job.ready or job.is_stalled) for job in jobs)
    reading = sum(row.server.reason == PLANNING and not row.job for row in rows)
    tunable = sum(bool(row.server.tunable) for row in rows)
    held = sum(bool(row.server.policy) for row in rows)
    unknown = sum(row.server.tunable is None and not row.server.job for row in rows)
    reason = "Surveying" if reading else "Tuning" if tuning else "JobsStalled" if stalled else ""
    counts = {
        "being read": reading,
        "held by another policy": held,
        "cannot be told": unknown - reading - held,
        "being tuned": tuning,
        "stalled": stalled,
    }
    message = f"Servers: {len(rows)} found, {tunable} tunable"
    message += "".join(f", {count} {what}" for what, count in counts.items() if count) + "."
    states = {"Ready": not reason, "Reconciling": bool(reading or tuning), "Stalled": bool(stalled)}
    reason = reason or ("Surveyed" if policy.mode == "Survey" else "Tuned")
    findings: dict[str, Finding] = {
        kind: ("True" if is_true else "False", reason, message) for kind, is_true in states.items()
    }
    return PolicyStatus(
        observed_generation=policy.generation,
        conditions=conditions_of(before.conditions, findings, policy.generation, now),
        found=len(rows),
        tunable=tunable,
        jobs_ready=None if policy.mode == "Survey" else f"{ready}/{len(jobs)}",
        message=message,
        servers=_listed(rows),
    )


def _listed(rows: Sequence[Row]) -> tuple[SurveyedServer, ...]:
    def order(row: Row) -> tuple[object, ...]:
        own = row.server
        return not row.is_stalled, -(own.gpus or 0), own.namespace, own.workloads, own.job or ""

    servers = [row.server for row in sorted(rows, key=order)[:_MAX_SERVERS]]
    sizes = accumulate(len(each.model_dump_json(exclude_none=True).encode()) for each in servers)
    return tuple(each for each, size in zip(servers, sizes, strict=True) if size < _MAX_BYTES)
