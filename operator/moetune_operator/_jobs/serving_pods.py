"""The labelled pods of a job: which of them lack its files, and what to restart for that."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from moetune._base.schema import digest
from moetune_operator._injection.inject import (
    Files,
    files_of,
    inject,
    mount_for,
    note_of,
    noted_files,
)
from moetune_operator._kube.workloads import Workload, owner_of, templates
from moetune_operator._resource.images import digest_of, same_image
from moetune_operator._resource.names import (
    FILES_ANNOTATION,
    JOB_LABEL,
    RESTART_ANNOTATION,
    Manifest,
)
from moetune_operator._resource.status import Status

_READ = ("name", "image", "command", "args", "env", "envFrom", "volumeMounts")


@dataclass(frozen=True)
class Server:
    spec: Manifest  # as much of it as the webhook reads
    files: Files
    node: str
    created: str
    workload: Workload | None
    digests: Mapping[str, str]  # by image

    @classmethod
    def of(cls, pod: Manifest) -> "Server | None":
        """None unless it is on a node, and is neither over nor leaving."""
        metadata, spec, status = pod["metadata"], pod["spec"], pod.get("status", {})
        is_over = "deletionTimestamp" in metadata or status.get("phase") in ("Succeeded", "Failed")
        if is_over or not spec.get("nodeName"):
            return None
        containers = [{k: each[k] for k in _READ if k in each} for each in spec["containers"]]
        running = {each["name"]: digest_of(each) for each in status.get("containerStatuses", ())}
        return cls(
            {"containers": containers}
            | {k: spec[k] for k in ("volumes", "nodeSelector") if k in spec},
            noted_files(pod),
            spec["nodeName"],
            metadata["creationTimestamp"],
            owner_of(pod),
            {c["image"]: found for c in containers if (found := running.get(c["name"]))},
        )

    def runs(self, image: str) -> bool:
        return any(same_image(image, each["image"]) for each in self.spec["containers"])

    def lacks_files(self, status: Status, gpus: tuple[str, ...]) -> bool:
        """For whatever cause. `gpus` are the prefixes of the keys that count on its node."""
        mounts = [mount for c in self.spec["containers"] if (mount := mount_for(c, status))]
        return not (mounts and gpus) or _for(gpus, self.files) != _for(gpus, files_of(mounts))

    def would_change(self, job: str, status: Status, gpus: tuple[str, ...]) -> bool:
        """Whether a new pod in its place would get other files, and this one needs them."""
        if not self.lacks_files(status, gpus):
            return False
        return _for(gpus, self.files) != _for(gpus, inject(self.spec, job, status).files)


def moved_to(servers: Iterable[Server], image: str, since: str, known: Sequence[str]) -> str | None:
    """A digest that pods made after `since` show the image's tag to have moved to."""
    seen = sorted(
        (server.created, found)
        for server in servers
        for name, found in server.digests.items()
        if server.created > since and found not in known and same_image(name, image)
    )
    return seen[-1][1] if seen else None


def restart_patch(
    workload: Manifest, job: str, status: Status, stale: Sequence[Server]
) -> Manifest | None:
    """None if it has been restarted for these files, or is replacing those pods anyway."""
    patch: Manifest = {}
    for path, template in templates(workload).items():
        metadata = template.get("metadata", {})
        annotations = metadata.get("annotations") or {}
        images = [container.get("image", "") for container in template["spec"]["containers"]]
        files = inject(template["spec"], job, status).files
        change = {RESTART_ANNOTATION: digest(files, length=12)}
        if (
            metadata.get("labels", {}).get(JOB_LABEL) != job
            or annotations.get(RESTART_ANNOTATION) == change[RESTART_ANNOTATION]
            or not any(all(map(server.runs, images)) for server in stale)
        ):
            continue
        if noted := noted_files(template):  # It was patched by hand, and mounts only these keys.
            change[FILES_ANNOTATION] = note_of({k: files.get(k, old) for k, old in noted.items()})
        node = patch
        for key in path:
            node = node.setdefault(key, {})
        node["metadata"] = {"annotations": change}
    return patch or None


def _for(gpus: tuple[str, ...], files: Files) -> Files:
    return {key: value for key, value in files.items() if key.startswith(gpus)}
