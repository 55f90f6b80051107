"""Keeps the few facts that a reconcile needs of each labelled pod."""

from collections.abc import Iterable

from moetune_operator._jobs.serving_pods import ServingPod
from moetune_operator._resource.names import JOB_LABEL, Key, Manifest


class PodCache:
    def __init__(self) -> None:
        self._by_job: dict[Key, dict[str, ServingPod]] = {}  # and then by the pod's name
        self._job_of: dict[Key, Key] = {}
        self.resource_version = "0"  # of the last event

    def of_job(self, job: Key) -> dict[str, ServingPod]:
        return dict(self._by_job.get(job, {}))

    def update(self, body: Manifest, *, deleted: bool = False) -> set[Key]:
        """Take in a pod's new state, and return the jobs for which something has changed."""
        metadata = body["metadata"]
        namespace, name = metadata["namespace"], metadata["name"]
        job = namespace, metadata.get("labels", {}).get(JOB_LABEL, "")
        self.resource_version = metadata["resourceVersion"]
        pod = None if deleted else ServingPod.of(body)
        if pod and pod == self._by_job.get(job, {}).get(name):
            return set()
        before = self._job_of.get((namespace, name))  # Its label may have named another job.
        if before:
            self.remove(before, [name])
        if pod:
            self._by_job.setdefault(job, {})[name] = pod
            self._job_of[namespace, name] = job
        return set(filter(None, [before, job if pod else None]))

    def remove(self, job: Key, names: Iterable[str]) -> None:
        pods = self._by_job.get(job, {})
        for name in pods.keys() & set(names):
            del pods[name], self._job_of[job[0], name]
        if not pods:
            self._by_job.pop(job, None)
