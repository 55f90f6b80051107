"""Tells which of a job's pods lack its files, and builds the patch that restarts them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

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
from moetune_operator._injection.pod_facts import ContainerFacts, PodFacts
from moetune_operator._kube.workloads import Group, Workload, group_of, has_gpu, owner_of, templates
from moetune_operator._resource.images import digest_of, same_image
from moetune_operator._resource.names import (
    FILES_ANNOTATION,
    JOB_LABEL,
    RESTART_ANNOTATION,
    Manifest,
)
from moetune_operator._resource.selector import Selector
from moetune_operator._resource.status import Mount, Status
from moetune_operator._servers.log_facts import LogFacts

_MAX_LABELS, _MAX_OWNER = 64, 320
_WATCHED_DIGESTS = 64  # Only the digests of the newest pods count.


@dataclass(frozen=True)
class ServingPod:
    facts: PodFacts
    files: Files
    node: str
    created: str
    workload: Workload | None
    digests: Mapping[str, str]  # by image
    name: str
    uid: str
    owner: str  # as Kind/name, of any kind
    labels: Mapping[str, str]
    ready: Mapping[str, int]  # for each container that is ready, how often it has restarted
    log: LogFacts | None = None
    is_log_pending: bool = False
    leader: ContainerFacts | None = None

    @staticmethod
    def may_serve(pod: Manifest) -> bool:
        labels = pod["metadata"].get("labels", {})
        is_leader = (group := group_of(labels)) is not None and group.is_leader
        return JOB_LABEL in labels or is_leader or any(map(has_gpu, pod["spec"]["containers"]))

    @classmethod
    def of(cls, pod: Manifest) -> "ServingPod | None":
        """Read a pod. Return None if it has ended or is being deleted."""
        metadata, spec, status = pod["metadata"], pod["spec"], pod.get("status", {})
        if "deletionTimestamp" in metadata or status.get("phase") in ("Succeeded", "Failed"):
            return None
        facts = PodFacts.of(spec, annotations_of(pod))
        states = {each["name"]: each for each in status.get("containerStatuses", ())}
        own = [(each, states.get(each.name, {})) for each in facts.containers]
        labels, workload = metadata.get("labels", {}), owner_of(pod)
        owners = ((each["kind"], each["name"]) for each in metadata.get("ownerReferences", ()))
        kept = sorted(labels, key=lambda key: key != JOB_LABEL)[:_MAX_LABELS]
        return cls(
            facts,
            annotated_files(pod),
            spec.get("nodeName", ""),
            metadata["creationTimestamp"],
            workload,
            {each.image: found for each, state in own if (found := digest_of(state))},
            name := metadata.get("name", ""),
            metadata.get("uid", ""),
            "/".join(workload or next(owners, ("Pod", name)))[:_MAX_OWNER],
            {key: labels[key] for key in kept},
            {each.name: state["restartCount"] for each, state in own if state.get("ready")},
        )

    @property
    def job(self) -> str | None:
        return self.labels.get(JOB_LABEL)

    @property
    def group(self) -> Group | None:
        return group_of(self.labels)

    @cached_property
    def serving(self) -> ContainerFacts:
        """The container that serves, with what its log and its leader add to its own spec."""
        own = self.facts.serving
        server = own.server.filled_from(self.log.args if self.log else None)
        if self.leader is None or (server.args and server.args.model):
            return replace(own, server=server)
        server = server.filled_from(self.leader.server.args)
        return replace(self.leader, name=own.name, image=own.image, server=server)

    def led_by(self, leader: "ServingPod") -> "ServingPod":
        is_pending = self.is_log_pending or leader.is_log_pending
        return replace(self, leader=leader.serving, is_log_pending=is_pending)

    def belongs_to(self, job: str, selector: Selector | None) -> bool:
        """Return whether its label names the job, or it has no label and the job selects it."""
        if self.job is not None or selector is None:
            return self.job == job
        has_gpu = any(each.has_gpu for each in self.facts.containers)
        return has_gpu and selector.matches(self.labels, self.workload)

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
            gpus, choose_mounts(self.facts, job, status, self.group).files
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
            metadata.get("labels", {}).get(JOB_LABEL) not in {pod.job for pod in stale}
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
