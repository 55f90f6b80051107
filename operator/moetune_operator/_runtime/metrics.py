"""The Prometheus metrics. docs/operations.md lists them."""

from collections import Counter as Tally
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from prometheus_client import Counter, Histogram
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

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
ADMISSIONS = Counter("moetune_admissions", "Labelled pods that the webhook saw.", ["outcome"])


@dataclass(frozen=True)
class StatusSummary:
    """The part of a job's status that the controller keeps in memory."""

    ready: bool = False
    reason: str = "New"
    speedups: tuple[tuple[str, float], ...] = ()
    stale_pods: int = 0

    @classmethod
    def of(cls, job: Manifest) -> "StatusSummary":
        status = job.get("status") or {}
        ready = next((c for c in status.get("conditions", ()) if c["type"] == "Ready"), None)
        if ready is None or ready["observedGeneration"] != job["metadata"]["generation"]:
            return cls()
        measured = (d for d in status.get("devices", ()) if "speedup" in d and not d.get("replay"))
        return cls(
            ready["status"] == "True",
            ready["reason"],
            tuple((device["name"], device["speedup"]["mean"]) for device in measured),
            status.get("pods", {}).get("withoutCurrentFiles", 0),
        )


class Gauges(Collector):
    def __init__(
        self, jobs: Mapping[Key, StatusSummary], load: Callable[[], tuple[int, int]], cap: int
    ) -> None:
        self._jobs, self._load, self._cap = jobs, load, cap

    def collect(self) -> Iterator[GaugeMetricFamily]:
        summaries, gauge = dict(self._jobs), GaugeMetricFamily
        jobs = gauge("moetune_jobs", "MoeTuningJobs.", labels=["ready", "reason"])
        for labels, count in Tally((str(g.ready), g.reason) for g in summaries.values()).items():
            jobs.add_metric(labels, count)
        # Not "job" and "namespace", which Prometheus sets for the target.
        which = ["job_namespace", "job_name"]
        speedup = gauge("moetune_speedup", "Of the MoE layer.", labels=[*which, "device"])
        stale = gauge("moetune_stale_pods", "Pods without the current files.", labels=which)
        for key, summary in summaries.items():
            stale.add_metric(key, summary.stale_pods)
            for device, mean in summary.speedups:
                speedup.add_metric([*key, device], mean)
        taken, waiting = self._load()
        yield from (jobs, speedup, stale)
        yield gauge("moetune_gpus_taken", "GPUs that tuning has asked for.", taken)
        yield gauge("moetune_gpus_cap", "GPUs that tuning may take.", self._cap)
        yield gauge("moetune_runs_waiting", "Runs in the queue.", waiting)
