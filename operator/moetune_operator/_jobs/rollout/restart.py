"""Takes one workload's restart a step further. It has no side effects.

Each step follows from the status and the cluster alone, so a new controller goes on where the last
one ended.
"""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from moetune_operator._injection.inject import files_annotation, parse_files
from moetune_operator._jobs.actions import DeletePod, Evict, PatchTemplate
from moetune_operator._jobs.rollout import template
from moetune_operator._jobs.rollout.checks import Checks, Subject
from moetune_operator._kube import progress
from moetune_operator._resource.names import Manifest
from moetune_operator._resource.status import Restart, timestamp

_MAX_OLD = 256


@dataclass(frozen=True)
class Step:
    entry: Restart | None = None  # None once it is over
    is_done: bool = False  # It is not to be repeated for the same files.
    waits_for: str | None = None  # why it was given up for now
    failure: str | None = None


def begin(subject: Subject, body: Manifest | None, method: Any, now: datetime) -> Restart:
    had = set.intersection(*(set(pod.files.items()) for pod in subject.stale))
    return Restart(
        workload=subject.name,
        method=method,
        started=timestamp(now),
        progressed=timestamp(now),
        files=files_annotation(subject.files),
        changes=tuple(sorted(map("=".join, subject.files.items() - had))),
        pods=len(subject.pods),
        generation=body and body["metadata"]["generation"],
        template=body and template.template_digest(body),
        previous=(body and template.our_annotations(body)) or None,
        old=tuple(sorted(p.uid[:8] for p in subject.pods if p.created >= timestamp(now)))[
            :_MAX_OLD
        ],
    )


class Progress:
    def __init__(
        self, entry: Restart, subject: Subject, checks: Checks, now: datetime, deadline: int
    ) -> None:
        self._entry, self._subject, self._checks, self._now = entry, subject, checks, now
        self._deadline, self._files = deadline, parse_files(entry.files)
        self._body: Manifest | None = None

    def step(self, *, may_act: bool) -> Step:
        """With `may_act` false, it replaces no further pod, but still watches over the new ones."""
        entry, body = self._entry, self._checks.body(self._subject)
        if isinstance(body, str):
            return Step() if body == "does not exist" else Step(entry)
        self._body = body
        if body and template.template_digest(body) != entry.template:
            return Step(is_done=not entry.is_recovering)  # Its owner has taken over.
        if entry.is_recovering:
            return self._recover()
        new = sum(pod.is_ready for pod in self._subject.pods if self._is_new(pod.uid, pod.created))
        if new > entry.ready:
            self._update(ready=new, progressed=timestamp(self._now))
        may_act &= self._subject.files == self._files
        return (
            self._by_template(may_act) if entry.method == "Template" else self._by_eviction(may_act)
        )

    def _by_template(self, may_act: bool) -> Step:
        entry, subject, body = self._entry, self._subject, self._body
        assert body is not None
        assert subject.workload is not None
        if template.has_mark(body, self._files):
            # A LeaderWorkerSet's status does not say which template it is about.
            is_over = progress.is_available(body) and (entry.ready or not subject.pods)
            return Step(is_done=True) if is_over else self._in_time()
        changes = body["metadata"]["generation"] - (entry.generation or 0)
        if changes or not (may_act and subject.stale):
            # Our patch and an undo of it make two changes.
            return Step(is_done=changes > 1)
        if why := self._checks.why_not_now(subject, "Template"):
            return Step(waits_for=why)
        if (patch := template.restart_patch(body, self._files, subject.stale)) is None:
            return Step()
        error = self._checks.do(PatchTemplate(f"restart {subject.name}", subject.workload, patch))
        return Step(waits_for=f"It cannot be patched: {error}")

    def _by_eviction(self, may_act: bool) -> Step:
        subject = self._subject
        self._update(pods=max(self._entry.pods, len(subject.pods)))
        old = [pod for pod in subject.stale if not self._is_new(pod.uid, pod.created)]
        if not self._is_whole() and not (old and not old[0].is_ready and not self._files):
            return self._in_time()
        if len(old) < len(subject.stale) or not old:  # Replacing them again would not help.
            return Step(is_done=self._subject.files in ({}, self._files))
        if not may_act:
            return Step()
        pod = old[0]
        if why := self._checks.why_not_now(subject, "Evict"):
            return Step(waits_for=why)
        # A budget may refuse to evict a pod that is not ready, though it serves nobody.
        action = Evict if pod.is_ready else DeletePod
        if error := self._checks.do(action(f"replace {pod.name}", pod.name, pod.uid)):
            return Step(waits_for=f"Its pod {pod.name} cannot be evicted: {error}")
        self._update(progressed=timestamp(self._now))
        return Step(self._entry)

    def _in_time(self) -> Step:
        if not self._is_overdue():
            return Step(self._entry)
        self._update(is_recovering=True, progressed=timestamp(self._now))
        return Step(self._entry, failure=f"{self._subject.name} did not come back in time")

    def _recover(self) -> Step:
        """Put the template back, and replace the pods that are stuck with what was withdrawn."""
        entry, subject, body = self._entry, self._subject, self._body
        if self._is_overdue():
            return Step(failure=f"{subject.name} has not recovered either, and needs you")
        if (
            body
            and subject.workload
            and entry.method == "Template"
            and template.has_mark(body, self._files)
        ):
            patch = template.undo_patch(body, entry.previous or {})
            self._checks.do(
                PatchTemplate(f"undo the restart of {subject.name}", subject.workload, patch)
            )
            return Step(entry)
        for pod in subject.pods:
            has_change = not set(entry.changes).isdisjoint(map("=".join, pod.files.items()))
            is_from_restart = self._is_new(pod.uid, pod.created) and pod.created < entry.progressed
            if not pod.is_ready and (has_change or is_from_restart):
                self._checks.do(DeletePod(f"delete {pod.name}", pod.name, pod.uid))
        return Step(None if self._is_whole() else entry)

    def _is_whole(self) -> bool:
        pods, body = self._subject.pods, self._body
        wanted = min(self._entry.pods, progress.wanted_pods(body)) if body else self._entry.pods
        is_available = body is None or progress.is_available(body)
        return is_available and len(pods) >= wanted and all(pod.is_ready for pod in pods)

    def _is_new(self, uid: str, created: str) -> bool:
        # Times have whole seconds, so they alone cannot tell.
        return created >= self._entry.started and uid[:8] not in self._entry.old

    def _is_overdue(self) -> bool:
        since = datetime.fromisoformat(self._entry.progressed)
        return (self._now - since).total_seconds() > self._deadline

    def _update(self, **fields: object) -> None:
        self._entry = self._entry.model_copy(update=fields)
