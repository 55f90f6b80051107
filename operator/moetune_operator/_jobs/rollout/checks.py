"""Decides whether restarting a workload now would be safe, and would give it what it lacks."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import get_args

from moetune_operator._injection.inject import Files, annotated_files
from moetune_operator._jobs.client import TRIAL
from moetune_operator._jobs.draft import Draft
from moetune_operator._jobs.observe.probe import files_of_a_new_pod
from moetune_operator._jobs.observe.serving_pods import ServingPod
from moetune_operator._jobs.observe.withdrawals import Withdrawal
from moetune_operator._jobs.publish.pod_files import PodFiles
from moetune_operator._jobs.rollout.template import is_patched_by_hand
from moetune_operator._kube import progress
from moetune_operator._kube.workloads import templates
from moetune_operator._resource.names import BACKEND_KEY, Manifest, WorkloadKind, is_plugin_key
from moetune_operator._servers.gpu_room import Room

GONE = "does not exist"
_TRY_EVICT = "Set rollout.method to Evict."
_ALLOW_DOWNTIME = "Set rollout.allowDowntime to accept that."
_PATCH_AGAIN = "Its template mounts the files by itself. Run moetune-operator patch again."
_MAX_RESCUED = 2  # pods of one workload in one reconcile


class UndecidedError(Exception):
    """A write has been planned, whose outcome the decision needs."""


@dataclass(frozen=True)
class Subject:
    """A workload with the job's pods in it."""

    name: str  # as Kind/name
    pods: Sequence[ServingPod]
    stale: Sequence[ServingPod]  # those to replace, the next one first
    files: Files  # what a new pod is to get

    @property
    def workload(self) -> tuple[str, str] | None:
        """Its kind and name, if it is of a kind that moetune can read."""
        kind, _, name = self.name.partition("/")
        return (kind, name) if kind in get_args(WorkloadKind) else None

    @property
    def replicas(self) -> int:
        return len({pod.replica for pod in self.pods})

    @property
    def has_loose_ranks(self) -> bool:
        """Whether its server spans several pods, which no controller restarts together."""
        return any(pod.facts.spans_nodes and not pod.group for pod in self.pods)


class Checks:
    def __init__(self, draft: Draft, files: PodFiles, withdrawals: Iterable[Withdrawal]) -> None:
        seen, self._plan, self._files = draft.seen, draft.plan, files
        self.rollout, self.now = draft.spec.rollout, seen.now
        self.job, self._client, self._api = draft.job, draft.client, draft.client.api
        self._apply = draft.settings.consented(draft.spec.apply)
        self._withdrawn = {part for each in withdrawals for part in each.parts}
        self._room = Room(seen.gpus, seen.nodes)

    def subject(self, name: str, pods: Sequence[ServingPod]) -> Subject:
        stale = [pod for pod in pods if (pod.node or pod.files) and self._is_stale(pod)]
        # A leader's restart takes its workers along.
        stale.sort(key=lambda p: (not (p.group and p.group.is_leader), p.created, p.name))
        files = {k: v for pod in stale for k, v in self._files.choice(pod).files.items()}
        return Subject(name, pods, stale, files)

    def age(self, time: str) -> float:
        return (self.now - datetime.fromisoformat(time)).total_seconds()

    def has_soaked(self, pod: ServingPod) -> bool:
        soak = self.rollout.soak_seconds
        return pod.is_ready and (not soak or self.age(pod.health.since or pod.created) >= soak)

    def lacks_spare(self, subject: Subject) -> bool:
        return not all(self._room.has_spare(p.uid, p.facts.placement) for p in subject.stale)

    def body(self, subject: Subject) -> Manifest | str | None:
        """Return the workload, or what is wrong with it, or None if it is of another kind."""
        return subject.workload and (self._client.read(*subject.workload) or GONE)

    def patch(self, verb: str, subject: Subject, patch: Manifest) -> str | None:
        assert subject.workload is not None
        write = partial(self._client.patch, *subject.workload, patch)
        error = self._once({f"{verb} {subject.name}": write})
        return error and f"It cannot be patched: {error}"

    def evict(self, pod: ServingPod, *, dry_run: bool = False) -> str | None:
        call = partial(self._api.evict, self.job.namespace, pod.name, pod.uid, dry_run=dry_run)
        if dry_run:
            error = self._plan.ask(f"{TRIAL}to evict {pod.name}", call)
        else:
            error = self._once({f"replace {pod.name}": call})
        return error and f"Its pod {pod.name} cannot be evicted: {error}"

    def delete(self, *pods: ServingPod) -> str | None:
        delete = partial(self._api.delete, "Pod", self.job.namespace)
        return self._once({f"delete Pod {p.name}": partial(delete, p.name, p.uid) for p in pods})

    def _once(self, writes: Mapping[str, Callable[[], object]]) -> str | None:
        """Have writes applied once in this reconcile. Return the first error, if any failed."""
        errors = [self._plan.add(k, write) for k, write in writes.items() if not self.has_done(k)]
        if None in errors:
            raise UndecidedError
        return next(iter(errors), None)

    def has_done(self, key: str) -> bool:
        return key in self._plan.results

    def why_never(self, subject: Subject, method: str) -> str | None:
        """Return why this method cannot restart it, as far as its pods and the nodes tell."""
        if not all(pod.is_replaced for pod in subject.stale):
            return "No controller would replace its pods."
        if method == "Template" and subject.workload is None:
            return f"moetune cannot change the template of this kind. {_TRY_EVICT}"
        goes_down = subject.has_loose_ranks or (method == "Evict" and subject.replicas < 2)
        if goes_down and not self.rollout.allow_downtime:
            return f"It has only one replica, and would be down meanwhile. {_ALLOW_DOWNTIME}"
        if method == "Template" and subject.has_loose_ranks:
            return f"Its pods are ranks of one server, and must restart together. {_TRY_EVICT}"
        if not all(pod.is_ready for pod in subject.pods):
            return "Not all its pods are ready."
        if not all(self.has_soaked(pod) for pod in subject.pods if pod not in subject.stale):
            return "A pod that has the change has not yet been ready for rollout.soak."
        return self.why_no_room(subject, subject.stale)

    def why_not_now(self, subject: Subject, method: str) -> str | None:
        """Return what stands in the way. That takes API calls, which change nothing."""
        if why := self.why_never(subject, method):
            return why
        if isinstance(body := self.body(subject), str):
            return f"It {body}."
        if body and (why := self._why_not_by_spec(subject, body, method)):
            return why
        pod = subject.stale[0]
        if not (body and is_patched_by_hand(body)):
            if isinstance(real := self._probe(pod), str):
                return real
            if self._files.own(pod, real) != self._files.own(pod, self._files.choice(pod).files):
                return "A new pod would not get the current files, as when the webhook is down."
        return self.evict(pod, dry_run=True) if method == "Evict" else None

    def rescue(self, name: str, pods: Sequence[ServingPod]) -> str | None:
        """Delete pods that may be kept down by something that a new pod would not get.

        A StatefulSet would wait for them for ever. They serve nobody, so this needs no turn and no
        disruption budget. Return what stands in the way.
        """
        stuck = [(pod, own) for pod in pods if pod.is_replaced and (own := self._suspects(pod))]
        subject, why = Subject(name, pods, (), {}), None
        if not stuck or isinstance(body := self.body(subject), str):
            return None
        patched = (annotated_files(each).items() for each in templates(body or {}).values())
        if any(own.items() & each for each in patched for _, own in stuck):
            return _PATCH_AGAIN
        for pod, own in stuck[:_MAX_RESCUED]:
            if isinstance(real := self.why_no_room(subject, [pod]) or self._probe(pod), str):
                why = real
            elif own.items() - real.items():  # Otherwise another job gives it the same again.
                why = self.delete(pod) or why
        return why

    def _suspects(self, pod: ServingPod) -> Files:
        """Return what a pod that is not ready has to lose. One that is only starting keeps most."""
        if pod.is_ready or not pod.files:
            return {}
        is_down = pod.health.has_crashed or pod.health.lacks_plugin
        return {
            key: value
            for key, value in pod.files.items() - self._files.choice(pod).files.items()
            if is_down or self.is_off({key: value}) or f"{key}={value}" in self._withdrawn
        }

    def _probe(self, pod: ServingPod) -> Files | str:
        """Return what a new pod in its place would really get, or why it would be refused."""
        key = f"{TRIAL}a new pod like {pod.name}"
        real = self._plan.ask(key, files_of_a_new_pod, self._api, self.job.namespace, pod.name)
        if isinstance(real, str):
            return f"A new pod like {pod.name} would be refused: {real}"
        return real

    def why_no_room(self, subject: Subject, pods: Sequence[ServingPod]) -> str | None:
        """Return why the pods that replace these might find no GPUs."""
        room, owner = self._room, (self.job.namespace, subject.name)
        for pod in pods:
            placement = pod.facts.placement
            if room.is_contested(pod.node, [p.uid for p in pods if p.node == pod.node], owner):
                return f"It waits while a pending pod could take the GPUs of its pod {pod.name}."
            if not (room.takes(pod.node, placement) or room.has_spare(pod.uid, placement)):
                return f"The node of its pod {pod.name} takes no new one, and no other has room."
        return None

    def _why_not_by_spec(self, subject: Subject, body: Manifest, method: str) -> str | None:
        if body["spec"].get("paused"):
            return "It is paused."
        if progress.is_rolling(body):
            return "It is in a rollout of its own."
        if is_patched_by_hand(body) and not (subject.files and method == "Template"):
            return _PATCH_AGAIN
        if method == "Template" and (why := progress.why_template_is_unused(body)):
            return f"{why} {_TRY_EVICT}"
        if method == "Template" and not self.rollout.allow_downtime:
            if progress.may_lose_all(body):
                cure = _TRY_EVICT if subject.replicas > 1 else _ALLOW_DOWNTIME
                return f"Its update strategy would take down all its replicas. {cure}"
            if subject.replicas > 1 and progress.pace_for(body, self.rollout.soak_seconds) is None:
                return f"Its controller cannot wait for rollout.soak. {_TRY_EVICT}"
        return None if progress.is_available(body) else "Not all its replicas are available."

    def is_off(self, files: Files) -> bool:
        return (
            (bool(files) and not self._apply.files)
            or (BACKEND_KEY in files and not self._apply.backend)
            or (any(map(is_plugin_key, files)) and not self._apply.plugin)
        )

    def _is_stale(self, pod: ServingPod) -> bool:
        """Return whether a new pod would gain something, or lose what the job has switched off."""
        if self.is_off(pod.files):
            return True
        if not (self._apply.files and self._files.lacks_files(pod)):
            return False
        return bool(self._files.own(pod, self._files.choice(pod).files).items() - pod.files.items())
