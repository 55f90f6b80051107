"""Computes the gauges from what the controller has in memory, whenever Prometheus asks."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from moetune_operator._jobs.observe.serving_pods import ServingPod
from moetune_operator._kube.nodes import Node
from moetune_operator._resource.names import Key
from moetune_operator._resource.policy import PolicyStatus
from moetune_operator._runtime.metrics import Sample, StatusSummary

# Not "job", "namespace" and "pod", which Prometheus sets for the target.
_JOB, _POD = ("job_namespace", "job_name"), ("pod_namespace", "pod_name")
_GAUGES = {  # each with its meaning and its labels
    "jobs": ("MoeTuningJobs.", "ready", "reason"),
    "speedup": ("Of tuned over untuned Triton.", *_JOB, "device"),
    "gain": ("Over the server as it is.", *_JOB, "device", "scope"),
    "stale_pods": ("Pods without the current files.", *_JOB),
    "server_pods": ("Pods by their server's state.", *_JOB, "state"),
    "job_condition": ("1 for each condition.", *_JOB, "type", "status", "reason"),
    "policy_servers": ("Distinct servers.", "policy", "tunable"),
    "pod_setup": ("1 for each serving pod.", *_POD, "workload", "gpu", "setup"),
    "workloads_restarting": ("Workloads that are being restarted.",),
    "workloads_waiting": ("Workloads whose restart has not begun.",),
    "gpus_taken": ("GPUs that tuning has asked for.",),
    "gpus_cap": ("GPUs that tuning may take.",),
    "runs_waiting": ("Runs in the queue.",),
}


class Gauges(Collector):
    """Adds up the samples that have the same name and labels."""

    def __init__(self, samples: Callable[[], Iterable[Sample]]) -> None:
        self._samples = samples

    def collect(self) -> Iterator[GaugeMetricFamily]:
        sums = {name: defaultdict[tuple[str, ...], float](float) for name in _GAUGES}
        for name, values, value in self._samples():
            sums[name][values] += value
        for name, (meaning, *labels) in _GAUGES.items():
            family = GaugeMetricFamily(f"moetune_{name}", meaning, labels=labels)
            for values, value in (sums[name] or ({} if labels else {(): 0.0})).items():
                family.add_metric(values, value)
            yield family


def of_resources(
    jobs: Iterable[StatusSummary], policies: Mapping[str, PolicyStatus]
) -> Iterator[Sample]:
    for job in jobs:
        yield "jobs", (str(job.ready), job.reason), 1
        yield from job.samples
    for name, status in policies.items():
        yield "policy_servers", (name, "true"), status.tunable
        yield "policy_servers", (name, "false"), status.found - status.tunable


def of_pods(
    pods: Iterable[tuple[str, ServingPod]],
    nodes: Mapping[str, Node],
    setups: Mapping[Key, Mapping[str, str]],
) -> Iterator[Sample]:
    """`pods` come with their namespaces. `setups` has the set-ups' names by job and pod."""
    names = {(job[0], pod): setup for job, own in setups.items() for pod, setup in own.items()}
    for namespace, pod in pods:
        if pod.node and (pod.facts.serving.server.args or pod.files):
            node = nodes.get(pod.node)
            gpu = node.gpu_type[1] if node and node.gpu_type else ""
            setup = names.get((namespace, pod.name), "unknown") if pod.files else "stock"
            yield "pod_setup", (namespace, pod.name, pod.owner, gpu, setup), 1
