"""Exports each serving pod's set-up, so that the engine's own metrics can be compared by it."""

from collections.abc import Callable, Iterable, Iterator, Mapping

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from moetune_operator._jobs.observe.serving_pods import ServingPod
from moetune_operator._kube.nodes import Node
from moetune_operator._resource.names import Key

# Not "namespace" and "pod", which Prometheus sets for the target.
_LABELS = ("pod_namespace", "pod_name", "workload", "gpu", "setup")


class PodSetups(Collector):
    def __init__(
        self,
        pods: Callable[[], Iterable[tuple[str, ServingPod]]],
        nodes: Mapping[str, Node],
        by_job: Mapping[Key, Mapping[str, str]],
    ) -> None:
        """`pods` come with their namespaces. `by_job` has the set-ups' names by pod."""
        self._pods, self._nodes, self._by_job = pods, nodes, by_job

    def collect(self) -> Iterator[GaugeMetricFamily]:
        jobs = dict(self._by_job).items()
        names = {(job[0], pod): setup for job, own in jobs for pod, setup in own.items()}
        gauge = GaugeMetricFamily("moetune_pod_setup", "1 for each serving pod.", labels=_LABELS)
        for namespace, pod in self._pods():
            if pod.node and (pod.facts.serving.server.args or pod.files):
                node = self._nodes.get(pod.node)
                gpu = node.gpu_type[1] if node and node.gpu_type else ""
                setup = names.get((namespace, pod.name), "unknown") if pod.files else "stock"
                gauge.add_metric([namespace, pod.name, pod.owner, gpu, setup], 1)
        yield gauge
