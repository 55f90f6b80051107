"""Tells which of a job's labelled pods lack its files, and builds the patch that restarts them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from moetune._base.schema import digest
from moetune_operator._injection.inject import (
    Files,
    annotated_files,
    annotations_of,
    choose_mounts,
    files_annotation,
    files_of,
    inject,
    mount_for,
)
from moetune_operator._injection.pod_facts import PodFacts
from moetune_operator._kube.workloads import Workload, owner_of, templates
from moetune_operator._resource.images import digest_of, same_image
from moetune_operator._resource.names import (
    FILES_ANNOTATION,
    JOB_LABEL,
    RESTART_ANNOTATION,
    Manifest,
)
from moetune_operator._resource.status import Mount, Status

_WATCHED_DIGESTS = 64  # Only the digests of the newest pods count.


@dataclass(frozen=True)
class ServingPod:
    facts: PodFacts
    files: Files
    node: str
    created: str
    workload: Workload | None
    digests: Mapping[str, str]  # by image

    @classmethod
    def of(cls, pod: Manifest) -> "ServingPod | None":
        """Read a pod. Return None if it has no node yet, has ended or is being deleted."""
        metadata, spec, status = pod["metadata"], pod["spec"], pod.get("status", {})
        is_over = "deletionTimestamp" in metadata or status.get("phase") in ("Succeeded", "Failed")
        if is_over or not spec.get("nodeName"):
            return None
        facts = PodFacts.of(spec, annotations_of(pod))
        running = {each["name"]: digest_of(each) for each in status.get("containerStatuses", ())}
        return cls(
            facts,
            annotated_files(pod),
            spec["nodeName"],
            metadata["creationTimestamp"],
            owner_of(pod),
            {c.image: found for c in facts.containers if (found := running.get(c.name))},
        )

    def runs(self, image: str) -> bool:
        return any(same_image(image, each.image) for each in self.facts.containers)

    def mounts(self, status: Status) -> list[Mount]:
        """Return the mounts for its containers' images."""
        return [mount for c in self.facts.containers if (mount := mount_for(c.image, status))]

    def lacks_files(self, status: Status, gpus: tuple[str, ...]) -> bool:
        """Return whether the pod runs without the current files, for whatever reason.

        `gpus` are the key prefixes of the files that count on its node.
        """
        mounts = self.mounts(status)
        return not (mounts and gpus) or _files_for(gpus, self.files) != _files_for(
            gpus, files_of(mounts)
        )

    def would_change(self, job: str, status: Status, gpus: tuple[str, ...]) -> bool:
        """Return whether the pod lacks files, and a new pod in its place would get other ones."""
        if not self.lacks_files(status, gpus):
            return False
        return _files_for(gpus, self.files) != _files_for(
            gpus, choose_mounts(self.facts, job, status).files
        )


def running_digests(serving_pods: Iterable[ServingPod], image: str, since: str) -> list[str]:
    """Return the digests that pods created after `since` run under an image's tag, oldest first."""
    seen = sorted(
        (pod.created, found)
        for pod in serving_pods
        for name, found in pod.digests.items()
        if pod.created > since and same_image(name, image)
    )
    return list(dict.fromkeys(found for _, found in reversed(seen)))[:_WATCHED_DIGESTS][::-1]


def restart_patch(
    workload: Manifest, job: str, status: Status, stale: Sequence[ServingPod]
) -> Manifest | None:
    """Return the patch that restarts a workload for the current files.

    Return None if it has been restarted for them already, or is replacing the stale pods anyway.
    """
    patch: Manifest = {}
    for path, template in templates(workload).items():
        metadata = template.get("metadata", {})
        annotations = metadata.get("annotations") or {}
        images = [container.get("image", "") for container in template["spec"]["containers"]]
        files = inject(template["spec"], job, status, annotations).files
        change = {RESTART_ANNOTATION: digest(files, length=12)}
        if (
            metadata.get("labels", {}).get(JOB_LABEL) != job
            or annotations.get(RESTART_ANNOTATION) == change[RESTART_ANNOTATION]
            or not any(all(map(pod.runs, images)) for pod in stale)
        ):
            continue
        if annotated := annotated_files(
            template
        ):  # It was patched by hand, and mounts only these keys.
            change[FILES_ANNOTATION] = files_annotation(
                {k: files.get(k, old) for k, old in annotated.items()}
            )
        node = patch
        for key in path:
            node = node.setdefault(key, {})
        node["metadata"] = {"annotations": change}
    return patch or None


def _files_for(gpus: tuple[str, ...], files: Files) -> Files:
    return {key: value for key, value in files.items() if key.startswith(gpus)}
