"""The counters for Prometheus, and what the gauges keep of each job. The manual lists them."""

from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client import Counter, Histogram

from moetune_operator._resource.names import Key, Manifest

RECONCILES = Histogram(
    "moetune_reconcile_seconds",
    "Time of a reconcile.",
    ["kind"],
    buckets=(0.01, 0.05, 0.25, 1, 5, 30),
)
ERRORS = Counter("moetune_reconcile_faults", "Reconciles that must be tried again.", ["kind"])
JOBS_STARTED = Counter("moetune_pod_jobs_started", "Jobs made to plan or tune.")
RUNS = Counter("moetune_runs", "Runs that jobs accepted.", ["origin"])
RESTARTS = Counter("moetune_restarts", "Workloads restarted by the OnChange policy.")
FAILED_RESTARTS = Counter("moetune_failed_restarts", "Workloads that did not come back in time.")
ADMISSIONS = Counter("moetune_admissions", "Pods of a job that the webhook saw.", ["outcome"])


Sample = tuple[str, tuple[str, ...], float]  # a gauge's name, the values of its labels, and its own


@dataclass(frozen=True)
class StatusSummary:
    """The part of a job's status that the controller keeps in memory."""

    ready: bool = False
    reason: str = "New"
    message: str = "Its job is starting."
    is_stalled: bool = False
    gain: str | None = None
    needs: str | None = None
    samples: tuple[Sample, ...] = ()

    @classmethod
    def of(cls, job: Manifest) -> "StatusSummary":
        status, metadata = job.get("status") or {}, job["metadata"]
        key = metadata["namespace"], metadata["name"]
        conditions = {each["type"]: each for each in status.get("conditions", ())}
        ready = conditions.get("Ready")
        if ready is None or ready["observedGeneration"] != metadata["generation"]:
            return cls(samples=(("stale_pods", key, 0),))
        return cls(
            ready["status"] == "True",
            ready["reason"],
            ready["message"],
            conditions.get("Stalled", {}).get("status") == "True",
            status.get("gain"),
            status.get("needs"),
            tuple(_samples(key, status)),
        )


def _samples(job: Key, status: Manifest) -> Iterator[Sample]:
    yield "stale_pods", job, status.get("pods", {}).get("withoutCurrentFiles", 0)
    for each in status["conditions"]:
        yield "job_condition", (*job, each["type"], each["status"], each["reason"]), 1
    for server in status.get("servers", ()):
        yield "server_pods", (*job, server["state"]), server["pods"]
    for stage in ("restarting", "waiting"):
        yield f"workloads_{stage}", (), len(status.get("rollout", {}).get(stage, ()))
    for device in status.get("devices", ()):
        if "speedup" in device and not device.get("replay"):
            yield "speedup", (*job, device["name"]), device["speedup"]["mean"]
            for scope in sorted(device.get("gain", {}).keys() & {"layer", "step"}):
                gain = float(device["gain"][scope].removesuffix("x"))
                yield "gain", (*job, device["name"], scope), gain
