"""The real reconcilers and the webhook's decision, without their watches and threads."""

from datetime import datetime
from unittest.mock import Mock, patch

from moetune_operator._injection.inject import annotations_of, inject_first
from moetune_operator._injection.pod_facts import PodFacts, is_ignored
from moetune_operator._jobs import reconcile as jobs
from moetune_operator._jobs.client import demand_of
from moetune_operator._jobs.observe.serving_pods import ServingPod
from moetune_operator._kube.workloads import owner_of, spec_of
from moetune_operator._resource.job import TuningJob
from moetune_operator._resource.names import KIND
from moetune_operator._resource.selector import Selector
from moetune_operator._runtime import restart_slots
from moetune_operator._servers.gpu_room import GpuRequest
from moetune_operator._tasks.reconcile import TaskReconciler
from moetune_operator._tasks.services import Services


class Killed(BaseException):
    pass


def admit(api, pod):
    labels, workload = pod["metadata"]["labels"], owner_of(pod)
    selecting = [
        (job["metadata"]["name"], TuningJob.of(job).status)
        for job in api.all(KIND)
        if Selector.of(job["spec"]).matches(labels, workload)
    ]
    if selecting and not is_ignored(annotations_of(pod)):
        facts = PodFacts.of(spec_of(pod), annotations_of(pod))
        inject_first(pod["spec"], facts, sorted(selecting)).apply_to(pod)


class Client:
    """Tells the cluster what the operator does to servers, and may end it after any write."""

    def __init__(self, cluster):
        self._cluster, self._api = cluster, cluster.api

    def __getattr__(self, method):
        def call(*args, **options):
            cluster, writes = self._cluster, self._api.writes
            if method == "patch" and "template" in args[3].get("spec", ()):
                cluster.rolled_by_moetune.add(args[2])
            if method == "evict" and not options["dry_run"]:
                cluster.note_removal(self._api.objects["Pod", args[1]])
            if method == "delete" and args[0] == "Pod":
                cluster.note_removal(self._api.objects["Pod", args[2]])
            answer = getattr(self._api, method)(*args, **options)
            if self._api.writes > writes and cluster.writes_to_live:
                cluster.writes_to_live -= 1
                if not cluster.writes_to_live:
                    raise Killed
            return answer

        return call


class Operator:
    """One life of the controller."""

    def __init__(self, cluster):
        self._cluster, self._api, client = cluster, cluster.api, Client(cluster)
        self._tasks, self._jobs, self._read = set(), set(), {}
        services = Services(client, cluster.settings, lambda key: None, self._tasks.add)
        services.name_index.fill([""])
        self._requests = services.requests
        for job in map(TuningJob.of, self._api.all(KIND)):
            self._requests.mark_unsynced(job.key)
            services.slots.set(job.key, demand_of(job))
        self._job, self._task = jobs.JobReconciler(services, self._gpus), TaskReconciler(services)

    def run(self):
        """Return whether its next pass would have more to do."""
        clock = Mock(now=lambda zone: self._cluster.now, fromisoformat=datetime.fromisoformat)
        states = [self._requests.states(key) for key in sorted(self._jobs)]
        self._jobs |= {("ml", job["metadata"]["name"]) for job in self._api.all(KIND)}
        with patch.object(jobs, "datetime", clock), patch.object(restart_slots, "datetime", clock):
            for key in sorted(self._jobs):
                job = self._api.objects.get((KIND, key[1]))
                selector = job and Selector.of(job["spec"])
                pods = [pod for pod in self._pods() if pod.belongs_to(key[1], selector)]
                self._job.reconcile(key, self._cluster.nodes, pods, None)
        for task in sorted({*self._tasks, *self._requests.tasks()}):
            self._task.reconcile(task)
        self._tasks.clear()
        return states != [self._requests.states(key) for key in sorted(self._jobs)]

    def _pods(self):
        for pod in filter(ServingPod.may_serve, self._api.all("Pod")):
            if (version := pod["metadata"]["resourceVersion"]) not in self._read:
                self._read[version] = ServingPod.of(pod)
            yield from filter(None, [self._read[version]])

    def _gpus(self):
        pods = self._api.all("Pod")
        return {pod["metadata"]["uid"]: own for pod in pods if (own := GpuRequest.of(pod))}
