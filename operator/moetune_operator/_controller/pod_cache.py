"""Keeps a digest of each labelled pod, so that only a relevant change causes a reconcile."""

from moetune._base.schema import digest
from moetune_operator._jobs.serving_pods import ServingPod
from moetune_operator._resource.names import JOB_LABEL, Key, Manifest


class PodCache:
    def __init__(self) -> None:
        self._digests: dict[Key, dict[str, str]] = {}  # by job, and then by the pod's UID
        self._resource_version = "0"  # of the last event

    def add(self, pod: Manifest) -> None:
        """Note that a pod exists, before its first event has been handled."""
        self._digests.setdefault(_job_of(pod), {}).setdefault(pod["metadata"]["uid"], "")

    def update(self, pod: Manifest, event_type: str | None) -> set[Key]:
        """Take in a watch event, and return the jobs that it affects."""
        job, uid = _job_of(pod), pod["metadata"]["uid"]
        self._resource_version = pod["metadata"]["resourceVersion"]
        pods, current = self._digests.setdefault(job, {}), digest(ServingPod.of(pod))
        if pods.get(uid) == current and event_type not in (None, "DELETED"):
            return set()
        pods[uid] = current
        # The pod's label may have named another job before.
        others = [key for key, each in self._digests.items() if key != job and uid in each]
        for key in [*others, job] if event_type == "DELETED" else others:
            del self._digests[key][uid]
            if not self._digests[key]:
                del self._digests[key]
        return {job, *others}

    def resource_version(self, job: Key) -> str:
        """Return the version at which to list a job's pods, or "" if it has none."""
        return self._resource_version if job in self._digests else ""


def _job_of(pod: Manifest) -> Key:
    return pod["metadata"]["namespace"], pod["metadata"]["labels"][JOB_LABEL]
