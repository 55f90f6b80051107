"""Decides which of a job's files a pod gets, and computes its new spec."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import PurePosixPath

from moetune._base.schema import digest
from moetune._formats.engine import Feature
from moetune._formats.engines import ENGINES
from moetune._kernel.candidate import TRITON
from moetune_operator._injection.backend_flag import with_flag
from moetune_operator._injection.layouts import lora_server, mismatch
from moetune_operator._injection.mounts import add_mount, additions, plugin_paths, without_mounts
from moetune_operator._injection.pod_facts import TOO_LARGE, ContainerFacts, PodFacts
from moetune_operator._kube.workloads import Group
from moetune_operator._resource.images import named_digest, same_image
from moetune_operator._resource.names import BACKEND_KEY, FILES_ANNOTATION, Manifest, is_plugin_key
from moetune_operator._resource.status import Mount, MountedFile, Status
from moetune_operator._servers.container import PLUGINS_VARIABLE
from moetune_operator._servers.shell_state import Budget

# The digest of each file's content, by its key in the ConfigMap, and any backend by BACKEND_KEY.
Files = dict[str, str]
_UNREAD = "it would read none of the files."
_AMBIGUOUS = (
    "GPU types that were tuned apart share the name {}. "
    "Give the pod the nodeSelector of one device."
)
_NOT_VERIFIED = "its model, flags or variables are not plainly those that were verified"
_MAX_ANNOTATION = 2**15  # of ours, which users can write too. That is room for 450 files.


@dataclass(frozen=True)
class Choice:
    mounts: dict[int, Mount]  # by the container's index
    warnings: list[str]
    backends: dict[int, str] = field(default_factory=dict)  # likewise

    @property
    def files(self) -> Files:
        backend = next(iter(self.backends.values()), None)
        return files_of(self.mounts.values()) | ({BACKEND_KEY: backend} if backend else {})


@dataclass(frozen=True)
class Injection:
    spec: Manifest
    warnings: list[str]
    files: Files

    def apply_to(self, pod: Manifest) -> None:
        """Write the new spec and the files annotation into a pod or a pod template."""
        pod["spec"] = self.spec
        annotations = annotations_of(pod)
        if self.files:
            ours = {FILES_ANNOTATION: files_annotation(self.files)}
            pod.setdefault("metadata", {})["annotations"] = annotations | ours
        else:
            annotations.pop(FILES_ANNOTATION, None)


def annotations_of(pod: Manifest) -> dict[str, str]:
    return pod.get("metadata", {}).get("annotations") or {}


def files_annotation(files: Files) -> str:
    return ",".join(map("=".join, sorted(files.items())))


def annotated_files(pod: Manifest) -> Files:
    return parse_files(annotations_of(pod).get(FILES_ANNOTATION, ""))


def parse_files(annotation: str) -> Files:
    entries = annotation[:_MAX_ANNOTATION].split(",")
    return {key: value for key, _, value in (each.partition("=") for each in entries[:1024]) if key}


def files_of(mounts: Iterable[Mount]) -> Files:
    return {file.key: file.digest for mount in mounts for file in mount.files}


def mount_for(image: str, status: Status) -> Mount | None:
    named = named_digest(image)  # The runtime ignores the tag beside it.
    for mount in status.mounts:
        is_other = named and mount.digests and named not in mount.digests
        if not is_other and any(same_image(image, each) for each in mount.images):
            return mount
    return None


def inject(
    spec: Manifest, job: str, status: Status | None, annotations: Mapping[str, str] | None = None
) -> Injection:
    """Return the spec with the job's files mounted, and a warning for each container without.

    `status` is None if there is no such job. The function is idempotent. It adds no flag and no
    plugin, since in a pod template those would outlive the image for which they were proven. It
    mounts the job's current files, since no rollout or withdrawal could change immutable ones.
    """
    if status:
        plain = {"backends": None, "plugin": None, "config_map": None}
        mounts = tuple(each.model_copy(update=plain) for each in status.mounts)
        status = status.model_copy(update={"mounts": mounts})
    return inject_first(spec, PodFacts.of(spec, annotations), [(job, status)])


def inject_first(
    spec: Manifest,
    pod: PodFacts,
    jobs: Sequence[tuple[str, Status | None]],
    group: Group | None = None,
) -> Injection:
    """Mount the files of the first job that has any for the pod. Each job is a name and status."""
    choices = ((choose_mounts(pod, job, status, group), status) for job, status in jobs)
    first = next(choices)
    choice, status = first if first[0].files else next((c for c in choices if c[0].files), first)
    # A copied pod, or one whose image a later webhook changed, may have another image's files.
    new = spec if pod.is_too_large else without_mounts(spec)
    for index, backend in choice.backends.items():
        container, server = new["containers"][index], pod.containers[index].server
        new["containers"][index] = with_flag(container, server, backend, Budget()) or container
    for index, mount in choice.mounts.items():
        assert status is not None
        add_mount(new, new["containers"][index], mount, mount.config_map or str(status.config_map))
    # On a second call, what other admission steps have made of our additions must stay.
    is_given = not pod.is_too_large and additions(new) == additions(spec)
    return Injection(spec if is_given else new, choice.warnings, choice.files)


def group_identity(group: Group) -> str:
    """Return a digest for all workers of a workload, whose leaders the webhook does not see."""
    return digest(group.name[:2], length=12)


def choose_mounts(
    pod: PodFacts, job: str, status: Status | None, group: Group | None = None
) -> Choice:
    if status is None:
        return _nothing(f"there is no MoeTuningJob {job} in this namespace.")
    if why := _pod_skip_reason(pod, job, status):
        return _nothing(why)
    if group and not group.is_leader and group_identity(group) in (status.withheld_from or ()):
        return _nothing("its leader runs other layers than were tuned.")
    choice = Choice({}, [])
    for index, container in enumerate(pod.containers):
        if (mount := mount_for(container.image, status)) is None:
            continue
        backend, _ = backend_for(pod, container, mount, group)
        choice.backends.update({index: backend} if backend else {})
        read = files_read(pod, container, mount, backend)
        if backend and not read:
            continue
        files = tuple(file for file in read if pod.lands_on(file.node_selectors))
        withheld = sorted({file.name for file in read} - {file.name for file in files})
        ambiguous = _AMBIGUOUS.format(withheld[0]) if withheld else None
        why = next(_objections(pod, container, mount, status), None)
        if why := why or (None if files else ambiguous or _UNREAD):
            choice.backends.pop(index, None)  # It was proven together with the files.
            choice.warnings.append(f"moetune mounted no tuned configs in {container.name}: {why}")
            continue
        if ambiguous:
            choice.warnings.append(f"moetune left a file out of {container.name}: {ambiguous}")
        choice.mounts[index] = mount.model_copy(update={"files": files})
    if (
        choice.files
        and len(FILES_ANNOTATION + files_annotation(choice.files)) > pod.annotation_room
    ):
        return _nothing("the pod's annotations leave no room for ours within 256 KiB.")
    return choice


def backend_for(
    pod: PodFacts, container: ContainerFacts, mount: Mount, group: Group | None
) -> tuple[str | None, str | None]:
    """Return the backend whose flag a container gets, or else why it gets none of the mount's."""
    if not mount.backends:
        return None, None
    if why := container.why_no_flag:
        return None, why
    if group:  # Its ranks must all have the same backend, and the webhook sees only one pod.
        return None, "its server may span several pods"
    if not (proven := [each for each in mount.backends if container.set_up in each.servers]):
        return None, _NOT_VERIFIED
    if any(each.needs_plugin for each in proven) and why_no_plugin(pod, container, mount):
        return None, "that was proven only with the plugin, which it does not get"
    for each in proven:
        if pod.lands_on(each.node_selectors) or pod.placement.identity in each.placements:
            return each.name, None
    return None, "it can land on a GPU type where that backend is not proven to be faster"


def why_no_plugin(pod: PodFacts, container: ContainerFacts, mount: Mount) -> str | None:
    if (plugin := mount.plugin) is None:
        return "it is not proven"
    if container.set_up not in plugin.servers or container.server.has_lora:
        return _NOT_VERIFIED
    if PLUGINS_VARIABLE in container.server.blocking:
        return f"its {PLUGINS_VARIABLE} does not name moetune"
    if plugin.pull_secrets and not set(plugin.pull_secrets) & set(pod.pull_secrets):
        return f"it lacks the pull secret {plugin.pull_secrets[0]}, for the plugin's image"
    if container.mount_paths is None:
        return "it has too many mounts"
    # Its vLLM is then not the image's, and a mount inside a read-only one would fail.
    for ours, theirs in product(plugin_paths(plugin), map(PurePosixPath, container.mount_paths)):
        if ours.is_relative_to(theirs) or theirs.is_relative_to(ours.parent):
            return f"it has a mount of its own at {theirs}"
    return None


def files_read(
    pod: PodFacts, container: ContainerFacts, mount: Mount, added: str | None
) -> list[MountedFile]:
    """Return the files that a container may read, with the backend that it has or is given."""
    args, has_plugin = container.server.args, why_no_plugin(pod, container, mount) is None
    backend, tables = added or (args and args.moe_backend), []
    if has_plugin and added in (None, TRITON):  # Each table is for one of the two.
        tables = [
            f for f in mount.files if is_plugin_key(f.key) and bool(f.needs_triton) == bool(added)
        ]
    files = [file for file in mount.files if not is_plugin_key(file.key)]
    if backend not in (None, TRITON) and not container.server.has_lora:
        files = [file for file in files if backend == "auto" and not file.needs_triton]
    return files + tables


def _nothing(why: str) -> Choice:
    return Choice({}, [f"moetune mounted no tuned configs: {why}"])


def _pod_skip_reason(pod: PodFacts, job: str, status: Status) -> str | None:
    if not status.mounts or not status.config_map:
        return f"the MoeTuningJob {job} has no files yet. Restart the pod once it is Ready."
    if pod.is_too_large:
        return TOO_LARGE
    if any(container.server.is_batched for container in pod.containers):
        return "the pod would apply them to vLLM's batched kernel, which was not timed."
    if not any(mount_for(container.image, status) for container in pod.containers):
        images = ", ".join(
            "@".join([mount.images[0].partition("@")[0], *(mount.digests or ())[:1]])
            for mount in status.mounts
        )
        return f"no container has an image that {job} tuned ({images})."
    return None


def _objections(
    pod: PodFacts, container: ContainerFacts, mount: Mount, status: Status
) -> Iterator[str]:
    """Yield each reason why a container must not get a mount's files."""
    engine, server = ENGINES[mount.engine], container.server
    if not mount.files:
        yield f"{mount.why_none or f'nothing beat the choice of {engine.title}'}."
    if conflict := container.conflicts.get(mount.engine):
        yield conflict
    if Feature.LORA in engine.features and server.may_hide_lora and not server.has_lora:
        yield (
            "it takes flags from a file or variable, which may enable LoRA. "
            "If it does not, add --no-enable-lora."
        )
    if with_lora := [each.server for each in pod.containers if each.server.has_lora]:
        # The folder variable changes the LoRA kernels' configs, so only a timed set-up is served.
        if mount.lora is None:
            cure = " Set spec.lora in the job." if Feature.LORA in engine.features else ""
            yield f"the pod enables LoRA, whose kernels the files could slow down.{cure}"
        elif any(lora_server(each.args) not in mount.lora.servers for each in with_lora):
            yield "the pod's LoRA flags or parallelism are not plainly those that the job tuned."
        elif not pod.lands_on(mount.lora.node_selectors):
            yield (
                "the pod enables LoRA, and may land on a GPU type without LoRA files. "
                "Give it the nodeSelector of a tuned device."
            )
    # A server with other layers might read a file that was not timed for it.
    if why := mismatch(server.args, mount.layouts):
        yield f"{why}."
    if status.withheld_from and container.identity in status.withheld_from:
        yield "its model has another MoE layer than was tuned, under the same file's name."
