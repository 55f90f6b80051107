"""Keeps what a reconcile needs to know of a pod that may serve."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Self

from moetune._base.cluster_names import OWNER_LABEL
from moetune._formats.arguments import Role
from moetune._planning.server_args import ServerArgs
from moetune_operator._injection.inject import (
    Files,
    annotated_files,
    annotations_of,
    mount_for,
)
from moetune_operator._injection.pod_facts import ContainerFacts, PodFacts, is_ignored
from moetune_operator._kube.workloads import (
    Group,
    Workload,
    group_of,
    has_gpu,
    is_replaced,
    owner_name,
    owner_of,
    spec_of,
)
from moetune_operator._resource.images import digest_of, same_image
from moetune_operator._resource.names import (
    BACKEND_KEY,
    FILES_SUFFIX,
    JOB_LABEL,
    PLUGIN_CONTAINER,
    Manifest,
)
from moetune_operator._resource.selector import Selector
from moetune_operator._resource.status import Mount, Status
from moetune_operator._servers.config_maps import ConfigMaps
from moetune_operator._servers.log_facts import LogFacts

_MAX_LABELS = 64
_WATCHED_DIGESTS = 64  # Only the digests of the newest pods count.
_CANNOT_PULL = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")


@dataclass(frozen=True)
class Health:
    """Whether a pod's server has run, and how that went."""

    since: str | None = None  # when its server started or its readiness changed. None if neither.
    has_crashed: bool = False  # its server, or an init container of ours
    lacks_plugin: bool = False  # whether it is held up since the plugin's image cannot be pulled

    @classmethod
    def of(cls, pod: Manifest, container: str) -> Self:
        status = pod.get("status", {})
        own = [each for each in status.get("containerStatuses", ()) if each["name"] == container]
        inits = {each["name"]: each for each in status.get("initContainerStatuses", ())}
        ours = [each for name, each in inits.items() if name.startswith("moetune-")]
        has_crashed = any(
            each.get("restartCount") or each.get("state", {}).get("terminated", {}).get("exitCode")
            for each in (*own, *ours)
        )
        times = [pod["metadata"]["creationTimestamp"]]
        times += [
            c.get("lastTransitionTime")
            for c in status.get("conditions", ())
            if c["type"] == "Ready"
        ]
        running = [each["state"]["running"] for each in own if "running" in each.get("state", ())]
        times += [each.get("startedAt") for each in running]
        waiting = inits.get(PLUGIN_CONTAINER, {}).get("state", {}).get("waiting", {})
        since = max(filter(None, times), default=None) if running or has_crashed else None
        return cls(since, has_crashed, waiting.get("reason") in _CANNOT_PULL)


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
    is_ready: bool = False
    is_replaced: bool = False  # whether a controller would make another in its place
    address: str = ""
    health: Health = field(default_factory=Health)
    given_by: str | None = None  # the job whose files it mounts
    log: LogFacts | None = None
    is_log_pending: bool = False
    leader: ContainerFacts | None = None
    # `facts` has what the webhook sees. These two add what only the controller does.
    configured: ContainerFacts | None = None  # the container that serves, with its ConfigMaps
    workload_annotations: Mapping[str, str] = field(default_factory=dict)

    @staticmethod
    def may_serve(pod: Manifest) -> bool:
        labels = pod["metadata"].get("labels", {})
        is_leader = (group := group_of(labels)) is not None and group.is_leader
        has_gpus = any(map(has_gpu, pod["spec"]["containers"]))
        return OWNER_LABEL not in labels and (JOB_LABEL in labels or is_leader or has_gpus)

    @classmethod
    def of(cls, pod: Manifest, config_maps: ConfigMaps = lambda name: None) -> "ServingPod | None":
        """Read a pod. Return None if it has ended, is being deleted, or is to be ignored."""
        metadata, spec, status = pod["metadata"], pod["spec"], pod.get("status", {})
        if "deletionTimestamp" in metadata or status.get("phase") in ("Succeeded", "Failed"):
            return None
        if is_ignored(annotations_of(pod)):
            return None
        read, wanted = partial(PodFacts.of, spec_of(pod), annotations_of(pod)), list[str]()
        facts = read(wanted.append)
        conditions = {each["type"]: each["status"] for each in status.get("conditions", ())}
        states = {each["name"]: each for each in status.get("containerStatuses", ())}
        own = [(each, states.get(each.name, {})) for each in facts.containers]
        labels, workload = metadata.get("labels", {}), owner_of(pod)
        kept = sorted(labels, key=lambda key: key != JOB_LABEL)[:_MAX_LABELS]
        sources = (each.get("configMap", {}).get("name", "") for each in spec.get("volumes", ()))
        return cls(
            facts,
            annotated_files(pod),
            spec.get("nodeName", ""),
            metadata["creationTimestamp"],
            workload,
            {each.image: found for each, state in own if (found := digest_of(state))},
            metadata.get("name", ""),
            metadata.get("uid", ""),
            owner_name(pod),
            {key: labels[key] for key in kept},
            {each.name: state["restartCount"] for each, state in own if state.get("ready")},
            conditions.get("Ready") == "True",
            is_replaced(pod),
            status.get("podIP", ""),
            Health.of(pod, facts.serving.name),
            next((n.rpartition("-")[0] for n in sources if n.endswith(FILES_SUFFIX)), None),
            configured=read(config_maps).serving if wanted else None,
        )

    @property
    def job(self) -> str | None:
        return self.labels.get(JOB_LABEL)

    @property
    def group(self) -> Group | None:
        return group_of(self.labels)

    @property
    def replica(self) -> object:
        """Equal for pods that serve only together. Without a group, all ranks count as one."""
        return self.group.name if self.group else self.owner if self.facts.spans_nodes else self.uid

    @property
    def parts(self) -> set[str]:
        """The entries of its files annotation."""
        return set(map("=".join, self.files.items()))

    @cached_property
    def server_id(self) -> str:
        return self.facts.server_id(self.owner, self.group)

    @property
    def has_gpu(self) -> bool:
        return any(each.has_gpu for each in self.facts.containers)

    @property
    def logged_args(self) -> ServerArgs | None:
        """The arguments in its log, without a flag that moetune added."""
        args, own = self.log and self.log.args, self.facts.serving.server.args
        if args and own and own.is_complete:  # The webhook goes by the spec's spelling of these.
            args = args.without(Role.STEP)
        is_ours = args and BACKEND_KEY in self.files
        return args.with_values({Role.MOE_BACKEND: "auto"}) if args and is_ours else args or None

    @cached_property
    def serving(self) -> ContainerFacts:
        """The container that serves, with what the other sources add to its own spec."""
        own = self.configured or self.facts.serving
        server = own.server
        if (logged := self.logged_args) and self.configured and server.args:
            # A ConfigMap may have changed since the server started.
            seen = self.facts.serving.server.filled_from(logged).args or server.args
            server = replace(server, args=replace(seen, variables=server.args.variables))
        own = replace(own, server=server.filled_from(logged)).under(self.workload_annotations)
        server = own.server
        if self.leader is None or (server.args and server.args.model):
            return own
        server = server.filled_from(self.leader.server.args)
        return replace(self.leader, name=own.name, image=own.image, server=server)

    def led_by(self, leader: "ServingPod") -> "ServingPod":
        is_pending = self.is_log_pending or leader.is_log_pending
        return replace(self, leader=leader.serving, is_log_pending=is_pending)

    def belongs_to(self, job: str, selector: Selector | None) -> bool:
        """Return whether its label names the job, or it has no label and the job selects it."""
        if self.job is not None or selector is None:
            return self.job == job
        is_other = selector.server is not None and selector.server != self.server_id
        return self.has_gpu and not is_other and selector.matches(self.labels, self.workload)

    def runs(self, image: str) -> bool:
        return any(same_image(image, each.image) for each in self.facts.containers)

    def mounts(self, status: Status) -> list[Mount]:
        """Return the mounts for its containers' images."""
        return [mount for c in self.facts.containers if (mount := mount_for(c.image, status))]


def running_digests(serving_pods: Iterable[ServingPod], image: str, since: str) -> list[str]:
    """Return the digests that pods created after `since` run under an image's tag, oldest first."""
    seen = sorted(
        (pod.created, found)
        for pod in serving_pods
        for name, found in pod.digests.items()
        if pod.created > since and same_image(name, image)
    )
    return list(dict.fromkeys(found for _, found in reversed(seen)))[:_WATCHED_DIGESTS][::-1]
