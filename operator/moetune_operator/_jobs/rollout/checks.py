"""Decides whether restarting a workload now would be safe, and would give it what it lacks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

from moetune_operator._injection.inject import Files
from moetune_operator._jobs.actions import TRIAL, Evict, JobAction, Observation, Probe, workload_of
from moetune_operator._jobs.observe.serving_pods import ServingPod
from moetune_operator._jobs.publish.pod_files import PodFiles
from moetune_operator._jobs.rollout.template import is_patched_by_hand
from moetune_operator._kube import progress
from moetune_operator._resource.names import BACKEND_KEY, Manifest, WorkloadKind, is_plugin_key
from moetune_operator._resource.spec import Apply
from moetune_operator._runtime.actions import ActionPlan

_TRY_EVICT = "Set rollout.method to Evict."


class UndecidedError(Exception):
    """An action has been planned, whose outcome the decision needs."""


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


class Checks:
    def __init__(
        self, seen: Observation, plan: ActionPlan[JobAction], files: PodFiles, apply: Apply
    ) -> None:
        self._seen, self._plan, self._files, self._apply = seen, plan, files, apply

    def subject(self, name: str, pods: Sequence[ServingPod]) -> Subject:
        stale = [pod for pod in pods if (pod.node or pod.files) and self._is_stale(pod)]
        # A leader's restart takes its workers along.
        stale.sort(
            key=lambda p: (p.is_ready, not (p.group and p.group.is_leader), p.created, p.name)
        )
        files = {k: v for pod in stale for k, v in self._files.choice(pod).files.items()}
        return Subject(name, pods, stale, files)

    def body(self, subject: Subject) -> Manifest | str | None:
        """Return the workload, or what is wrong with it, or None if it is of another kind."""
        if subject.workload is None:
            return None
        if (body := workload_of(self._seen, self._plan, subject.workload)) is None:
            raise UndecidedError
        return body

    def do(self, action: JobAction) -> str | None:
        """Have an action applied once in this reconcile. Return its error, if it failed."""
        if action.key in self._seen.applied:
            return None
        if (error := self._plan.add(action)) is None:
            raise UndecidedError
        return error

    def why_never(self, subject: Subject, method: str) -> str | None:
        """Return why this method cannot restart it, as far as its pods tell."""
        if not all(pod.is_replaced for pod in subject.stale):
            return "No controller would replace its pods."
        if method == "Template" and subject.workload is None:
            return f"moetune cannot change the template of this kind. {_TRY_EVICT}"
        replicas = {pod.group.name if pod.group else pod.name for pod in subject.pods}
        if method == "Evict" and subject.stale[0].is_ready and len(replicas) < 2:
            return "It has only one ready replica, which is never evicted."
        # The off switch must also work on pods that fail because of what they were given.
        excused = [] if subject.files else subject.stale
        if any(not pod.is_ready and pod not in excused for pod in subject.pods):
            return "Not all its pods are ready."
        return None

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
            if error := self.do(Probe(f"{TRIAL}a new pod like {pod.name}", pod.name)):
                return f"A new pod like {pod.name} would be refused: {error}"
            wanted, real = self._files.choice(pod).files, self._seen.probes[pod.name]
            if self._files.own(pod, real) != self._files.own(pod, wanted):
                return "A new pod would not get the current files, as when the webhook is down."
        if method == "Evict" and pod.is_ready:
            error = self.do(Evict(f"{TRIAL}to evict {pod.name}", pod.name, pod.uid, dry_run=True))
            return error and f"Its pod {pod.name} cannot be evicted: {error}"
        return None

    def _why_not_by_spec(self, subject: Subject, body: Manifest, method: str) -> str | None:
        if body["spec"].get("paused"):
            return "It is paused."
        if progress.is_rolling(body):
            return "It is in a rollout of its own."
        if is_patched_by_hand(body) and not (subject.files and method == "Template"):
            return "Its template mounts the files by itself. Run moetune-operator patch again."
        if method == "Template":
            return (why := progress.why_template_is_unused(body)) and f"{why} {_TRY_EVICT}"
        is_short = subject.stale[0].is_ready and not progress.is_available(body)
        return "Not all its replicas are available." if is_short else None

    def _is_stale(self, pod: ServingPod) -> bool:
        """Return whether a new pod would gain something, or lose what the job has switched off."""
        if not self._apply.files:
            return bool(pod.files)
        if BACKEND_KEY in pod.files and not self._apply.backend:
            return True
        if any(map(is_plugin_key, pod.files)) and not self._apply.plugin:
            return True
        if not self._files.lacks_files(pod):
            return False
        return bool(self._files.own(pod, self._files.choice(pod).files).items() - pod.files.items())
