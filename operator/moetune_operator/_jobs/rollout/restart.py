"""Takes one workload's restart a step further.

A restart ends only when the workload has its replicas again, and each new pod has soaked. It fails
only by a pod that has run: one that crashes, or is not ready within the deadline. A pod that never
ran says nothing about its set-up.

Each step follows from the status and the cluster alone, so a new controller goes on where the last
one ended.
"""

from dataclasses import dataclass

from moetune_operator._injection.inject import annotations_of, files_annotation, parse_files
from moetune_operator._jobs.observe.serving_pods import ServingPod
from moetune_operator._jobs.rollout import orphans, template
from moetune_operator._jobs.rollout.checks import GONE, Checks, Subject
from moetune_operator._kube import progress
from moetune_operator._resource.names import HELD_ANNOTATION, Manifest
from moetune_operator._resource.status import Restart, timestamp

_MAX_OLD = 256


@dataclass(frozen=True)
class Step:
    entry: Restart | None = None  # None once it is over
    is_done: bool = False  # It is not to be repeated for the same files.
    needs_room: bool = False  # It is to be repeated once there is a spare GPU.
    waits_for: str | None = None
    failure: str = ""
    withdraws: frozenset[str] = frozenset()


def begin(subject: Subject, body: Manifest | None, checks: Checks) -> Restart:
    had, now = set.intersection(*(pod.parts for pod in subject.stale)), timestamp(checks.now)
    entry = Restart(
        workload=subject.name,
        method=checks.rollout.method,
        started=now,
        progressed=now,
        files=files_annotation(subject.files),
        changes=tuple(sorted(set(map("=".join, subject.files.items())) - had)),
        pods=len(subject.pods),
        generation=body and body["metadata"]["generation"],
        template=body and template.template_digest(body),
        old=tuple(sorted(p.uid[:8] for p in subject.pods if p.created >= now))[:_MAX_OLD],
    )
    if body is None or entry.method == "Evict":
        return entry
    pace = progress.pace_for(body, checks.rollout.soak_seconds) or {}
    fields = {
        "mark": f"{template.mark_of(subject.files)}.{entry.generation}",
        "previous": template.our_annotations(body) or None,
        "pace": pace or None,
        "own_pace": {key: body["spec"].get(key, 0) for key in pace} or None,
    }
    return entry.model_copy(update=fields)


class Progress:
    def __init__(self, entry: Restart, subject: Subject, checks: Checks) -> None:
        self._entry, self._subject, self._checks = entry, subject, checks
        self._files = parse_files(entry.files)
        self._mark = entry.mark or template.mark_of(self._files)
        self._body: Manifest | None = None
        # Times have whole seconds, so they alone cannot tell.
        recent = (pod for pod in subject.pods if pod.created >= entry.started)
        self._new = [pod for pod in recent if pod.uid[:8] not in entry.old]
        self._old = [pod for pod in subject.stale if pod not in self._new]

    def step(self, *, may_act: bool) -> Step:
        """With `may_act` false, it replaces no further pod, but still watches over the new ones."""
        if isinstance(body := self._checks.body(self._subject), str):
            return Step() if body == GONE else Step(self._entry)
        self._body = body
        step = self._step(may_act and self._subject.files == self._files)
        if step.entry is None and self._own_pace() and (why := self._patch("reset the pace of")):
            return Step(self._entry, waits_for=why)
        return step

    def _step(self, may_act: bool) -> Step:
        entry, body = self._entry, self._body
        is_taken_over = bool(body and template.template_digest(body) != entry.template)
        if (held := self._hold(may_hold=not is_taken_over)) and (
            is_taken_over or entry.is_recovering
        ):
            return Step(self._entry, waits_for=held)
        if is_taken_over:  # by its owner
            return Step(is_done=not entry.is_recovering)
        if entry.is_recovering:  # `Checks.rescue` replaces the pods that are stuck.
            self._undo()
            return Step() if self._is_whole() else self._wait()
        for pod in self._on_trial():
            if failure := self._failure_of(pod):
                self._update(is_recovering=True, progressed=timestamp(self._checks.now))
                blamed = frozenset(pod.parts.intersection(entry.changes))
                return Step(self._entry, is_done=not blamed, failure=failure, withdraws=blamed)
        if held:
            return Step(self._entry, waits_for=held)
        ready = sum(pod.is_ready for pod in self._new)
        if ready > entry.ready or self._checks.has_done(f"resume {self._subject.name}"):
            self._update(ready=ready, progressed=timestamp(self._checks.now))
        return (
            self._by_template(may_act) if entry.method == "Template" else self._by_eviction(may_act)
        )

    def _hold(self, *, may_hold: bool) -> str | None:
        """Pause the workload's controller while a pod that it stops may get no GPU back."""
        body, checks, subject = self._body, self._checks, self._subject
        if body is None or self._entry.method == "Evict":
            return None
        is_held = HELD_ANNOTATION in annotations_of(body)
        is_due = may_hold and template.has_mark(body, self._mark)
        why = checks.why_no_room(subject, self._old) if is_due else None
        if bool(why) == is_held or not (fields := progress.pause_for(body, not is_held)):
            return why if is_held else None
        patch = template.with_spec(body, None, fields)
        patch["metadata"]["annotations"] = {HELD_ANNOTATION: why}
        return self._send("hold" if why else "resume", patch) or why

    def _on_trial(self) -> list[ServingPod]:
        """Return the new pods that have run, as have all others of their replica."""
        held_up = {pod.replica for pod in self._subject.pods if pod.health.since is None}
        return [pod for pod in self._new if pod.replica not in held_up]

    def _failure_of(self, pod: ServingPod) -> str | None:
        start = f"{self._subject.name} did not come back: its new pod {pod.name}"
        rollout, waited = self._checks.rollout, self._checks.age(pod.health.since or pod.created)
        if pod.health.has_crashed:
            return f"{start} crashed"
        is_late = not pod.is_ready and waited > rollout.deadline_seconds
        return f"{start} was not ready within {rollout.deadline}" if is_late else None

    def _by_template(self, may_act: bool) -> Step:
        entry, subject, body = self._entry, self._subject, self._body
        assert body is not None
        if template.has_mark(body, self._mark):
            # A LeaderWorkerSet's status does not say which template it is about.
            is_over = self._new and not self._old and self._is_whole()
            return Step(is_done=True) if is_over else self._wait()
        changes = body["metadata"]["generation"] - (entry.generation or 0)
        if changes or not (may_act and subject.stale):
            # Our patch and an undo of it make two changes.
            return self._given_up() if changes > 1 else Step()
        if why := self._checks.why_not_now(subject, "Template"):
            return Step(waits_for=why)
        patch = template.restart_patch(body, self._files, self._mark, subject.stale)
        return Step(waits_for=self._patch("restart", patch, entry.pace)) if patch else Step()

    def _by_eviction(self, may_act: bool) -> Step:
        subject, checks = self._subject, self._checks
        ranks = [pod for pod in subject.pods if pod not in self._new] * subject.has_loose_ranks
        if 0 < len(ranks) < self._entry.pods and checks.rollout.allow_downtime:
            # One rank is gone, so the server is down until the others have started anew too.
            checks.delete(*ranks)
        if not self._is_whole():
            return self._wait()
        if len(self._old) < len(subject.stale) or not self._old:  # To go on would not help.
            return Step(is_done=subject.files in ({}, self._files))
        if not may_act:
            return Step()
        if why := checks.why_not_now(subject, "Evict") or checks.evict(self._old[0]):
            return Step(waits_for=why)
        self._update(progressed=timestamp(checks.now), pods=len(subject.pods))
        return Step(self._entry)

    def _wait(self) -> Step:
        """Wait for the new pods. Give up in the end, unless the workload is short of replicas."""
        entry, rollout, pods = self._entry, self._checks.rollout, self._subject.pods
        is_open = not all(map(self._checks.has_soaked, self._on_trial()))
        limit = rollout.soak_seconds + rollout.deadline_seconds * (2 if is_open else 1)
        if self._checks.age(entry.progressed) <= limit:
            return Step(entry)
        wanted = progress.wanted_pods(self._body) if self._body else len(pods)
        if sum(pod.is_ready for pod in pods) < min(entry.pods, wanted):
            return Step(entry, waits_for="It has not come back from its restart, and needs you.")
        if entry.method == "Evict" or entry.is_recovering:
            return Step()
        if (is_open or not entry.ready) and (why := self._undo()):
            return Step(entry, waits_for=why)
        return self._given_up()

    def _given_up(self) -> Step:
        """End a restart that was undone by its owner, or has run out of time."""
        is_late = self._checks.age(self._entry.progressed) > self._checks.rollout.deadline_seconds
        needs_room = is_late and self._checks.lacks_spare(self._subject)
        return Step(is_done=bool(self._subject.pods), needs_room=needs_room)

    def _undo(self) -> str | None:
        """Put the template back, or return why that failed."""
        body = self._body
        if body is None or self._entry.method == "Evict" or not template.has_mark(body, self._mark):
            return None
        # A StatefulSet may replace its ready new pods at once, however many others are down.
        is_risky = body["kind"] == "StatefulSet" and any(pod.is_ready for pod in self._new)
        if is_risky and not template.is_patched_by_hand(body):
            return None
        patch = template.undo_patch(body, self._entry.previous or {})
        return self._patch("undo the restart of", patch)

    def _patch(
        self, verb: str, patch: Manifest | None = None, pace: dict[str, int] | None = None
    ) -> str | None:
        """Patch the workload, with this pace or else its own again, or return why that failed."""
        assert self._body is not None
        return self._send(verb, template.with_spec(self._body, patch, pace or self._own_pace()))

    def _send(self, verb: str, patch: Manifest) -> str | None:
        assert self._body is not None
        patch = orphans.noted(patch, self._body, self._entry, self._checks.job.uid)
        return self._checks.patch(verb, self._subject, patch)

    def _own_pace(self) -> dict[str, int]:
        """Return the fields to put back. If someone else has set one since, that is none."""
        is_ours = self._body and (self._entry.pace or {}).items() <= self._body["spec"].items()
        return (self._entry.own_pace or {}) if is_ours else {}

    def _is_whole(self) -> bool:
        pods, body = self._subject.pods, self._body
        wanted = min(self._entry.pods, progress.wanted_pods(body)) if body else self._entry.pods
        is_available = body is None or progress.is_available(body)
        has_soaked = self._entry.is_recovering or all(map(self._checks.has_soaked, self._new))
        is_up = len(pods) >= max(wanted, 1) and all(pod.is_ready for pod in pods)
        return is_available and is_up and has_soaked

    def _update(self, **fields: object) -> None:
        self._entry = self._entry.model_copy(update=fields)
