"""The Prometheus metrics. docs/tasks/monitoring.md lists them."""

from collections import Counter as Tally
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from prometheus_client import Counter, Histogram
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from moetune_operator._resource.names import Key, Manifest
from moetune_operator._resource.policy import PolicyStatus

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


@dataclass(frozen=True)
class StatusSummary:
    """The part of a job's status that the controller keeps in memory."""

    ready: bool = False
    reason: str = "New"
    speedups: tuple[tuple[str, float], ...] = ()
    stale_pods: int = 0
    conditions: tuple[tuple[str, str, str], ...] = ()  # each with its status and reason
    gains: tuple[tuple[str, str, float], ...] = ()  # each with its device and its scope
    states: tuple[tuple[str, int], ...] = ()  # each with its pods
    restarting: tuple[str, ...] = ()
    waiting: int = 0
    message: str = "Its job is starting."
    gain: str | None = None
    needs: str | None = None

    @property
    def is_stalled(self) -> bool:
        return any(each[:2] == ("Stalled", "True") for each in self.conditions)

    @classmethod
    def of(cls, job: Manifest) -> "StatusSummary":
        status = job.get("status") or {}
        ready = next((c for c in status.get("conditions", ()) if c["type"] == "Ready"), None)
        if ready is None or ready["observedGeneration"] != job["metadata"]["generation"]:
            return cls()
        measured = [d for d in status.get("devices", ()) if "speedup" in d and not d.get("replay")]
        gains = [(d["name"], d.get("gain", {})) for d in measured]
        states, rollout = Tally[str](), status.get("rollout", {})
        for server in status.get("servers", ()):
            states[server["state"]] += server["pods"]
        return cls(
            ready["status"] == "True",
            ready["reason"],
            tuple((device["name"], device["speedup"]["mean"]) for device in measured),
            status.get("pods", {}).get("withoutCurrentFiles", 0),
            tuple((c["type"], c["status"], c["reason"]) for c in status["conditions"]),
            tuple(
                (device, scope, float(gain[scope].removesuffix("x")))
                for device, gain in gains
                for scope in ("layer", "step")
                if scope in gain
            ),
            tuple(states.items()),
            tuple(each["workload"] for each in rollout.get("restarting", ())),
            len(rollout.get("waiting", ())),
            ready["message"],
            status.get("gain"),
            status.get("needs"),
        )


def _by_job(summaries: Mapping[Key, StatusSummary]) -> list[GaugeMetricFamily]:
    def gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
        # Not "job" and "namespace", which Prometheus sets for the target.
        return GaugeMetricFamily(name, meaning, labels=["job_namespace", "job_name", *labels])

    speedup = gauge("moetune_speedup", "Of tuned over untuned Triton.", "device")
    gain = gauge("moetune_gain", "Over the server as it is.", "device", "scope")
    stale = gauge("moetune_stale_pods", "Pods without the current files.")
    pods = gauge("moetune_server_pods", "Pods by their server's state.", "state")
    condition = gauge("moetune_job_condition", "1 for each condition.", "type", "status", "reason")
    for key, summary in summaries.items():
        stale.add_metric(key, summary.stale_pods)
        for family, samples in (
            (speedup, summary.speedups),
            (gain, summary.gains),
            (pods, summary.states),
        ):
            for *labels, value in samples:
                family.add_metric([*key, *map(str, labels)], float(value))
        for each in summary.conditions:
            condition.add_metric([*key, *each], 1)
    return [speedup, gain, stale, pods, condition]


class Gauges(Collector):
    def __init__(
        self,
        jobs: Mapping[Key, StatusSummary],
        policies: Callable[[], Mapping[str, PolicyStatus]],
        load: Callable[[], tuple[int, int]],
        cap: int,
    ) -> None:
        self._jobs, self._policies, self._load, self._cap = jobs, policies, load, cap

    def collect(self) -> Iterator[GaugeMetricFamily]:
        summaries, gauge = dict(self._jobs), GaugeMetricFamily
        jobs = gauge("moetune_jobs", "MoeTuningJobs.", labels=["ready", "reason"])
        for labels, count in Tally((str(g.ready), g.reason) for g in summaries.values()).items():
            jobs.add_metric(labels, count)
        yield jobs
        yield from _by_job(summaries)
        servers = gauge("moetune_policy_servers", "Distinct servers.", labels=["policy", "tunable"])
        for name, status in dict(self._policies()).items():
            servers.add_metric([name, "true"], status.tunable)
            servers.add_metric([name, "false"], status.found - status.tunable)
        yield servers
        restarting = sum(len(each.restarting) for each in summaries.values())
        yield gauge(
            "moetune_workloads_restarting", "Workloads that are being restarted.", restarting
        )
        held = sum(each.waiting for each in summaries.values())
        yield gauge("moetune_workloads_waiting", "Workloads whose restart has not begun.", held)
        taken, waiting = self._load()
        yield gauge("moetune_gpus_taken", "GPUs that tuning has asked for.", taken)
        yield gauge("moetune_gpus_cap", "GPUs that tuning may take.", self._cap)
        yield gauge("moetune_runs_waiting", "Runs in the queue.", waiting)
